import gzip
import json
import re

import pytest
import torch
import transformers
from torch_tb_profiler.profiler.data import RunProfileData

import workbench as wb
from tests.models import Block, Checkpointed, Tower, assert_all_ok, finding, line_of, needs_thunder, profile
from tests.traces import by_name, kernel, launch, span
from workbench.measure.trace_excerpts import ProfilerTrace
from workbench.transforms.ranges import TOKEN, Note


def traced(fn, *args, **options):
    run = profile(fn, *args, trace=True, end_to_end=False, **options)
    assert_all_ok(run)
    assert "trace-failed" not in set(run.findings.code)
    return run


def attributed(run, backend, name):
    events = run.events[(run.events.backend == backend) & (run.events.name == name)]
    return events[["phase", "nodes", "module"]].fillna("").values.tolist()


def test_a_trace_holds_every_block_under_its_own_names_in_the_order_of_a_step():
    run = traced(Tower(), torch.randn(2, 4))
    for backend in ("eager", "aot_eager"):
        assert attributed(run, backend, "aten::native_layer_norm_backward") == [
            ["backward", name, f"blocks.{n}.norm"]
            for n, name in ((2, "layer_norm_2"), (1, "layer_norm_1"), (0, "layer_norm"))
        ]
        assert by_name(run.ops[run.ops.backend == backend], "calls")["aten::addmm"] == 5
    relu = run.events[run.events.name == "aten::relu"]
    assert set(relu.line) == {line_of(Block.forward, "relu")}
    assert relu.subgraph.tolist() == ["g0.s1", "g0.s2", "g0.s3"] * 2


def test_a_subgraph_that_is_called_often_is_traced_once_and_counted_each_time():
    compiled = torch.compile(lambda x: x.cos(), backend="eager")
    with wb.capture(backends=("eager",)) as recording:
        for _ in range(4):
            compiled(torch.ones(3))
    (event,) = recording.run.events.query("name == 'aten::cos' and backend == 'eager'").itertuples()
    (op,) = recording.run.ops.query("name == 'aten::cos' and backend == 'eager'").itertuples()
    assert (event.calls, op.calls, op.total_us) == (4, 4, pytest.approx(4 * event.duration_us))


def test_a_checkpoints_work_and_recomputation_belong_to_its_region():
    run = traced(Checkpointed(layers=1), torch.randn(2, 16))
    for backend in ("eager", "aot_eager"):
        found = {(phase, nodes) for phase, nodes, _ in attributed(run, backend, "aten::addmm")}
        assert found == {("forward", "tag_activation_checkpoint"), ("backward", "tag_activation_checkpoint")}


@needs_thunder
@pytest.mark.parametrize("backend", ["thunder", "thunderfx"])
def test_thunders_symbols_are_tied_to_nodes_forward_and_backward(backend):
    run = traced(Tower(layers=1), torch.randn(2, 4), backends=(backend,), split="graph")
    assert [module for _, _, module in attributed(run, backend, "aten::linear")] == [
        "stem",
        "blocks.0.linear",
        "head",
    ]
    assert {(phase, module) for phase, _, module in attributed(run, backend, "aten::matmul")} == {
        ("backward", module) for module in ("stem", "blocks.0.linear", "head")
    }


@pytest.mark.slow
def test_a_gpt2_block_is_attributed_to_nodes_and_the_node_diff_adds_up():
    config = transformers.GPT2Config(
        n_embd=64, n_head=4, resid_pdrop=0, attn_pdrop=0, attn_implementation="sdpa"
    )
    block = transformers.models.gpt2.modeling_gpt2.GPT2Block(config, 0)
    run = traced(block, torch.randn(2, 16, 64, requires_grad=True), backends=("eager", "inductor"))

    work = run.events[run.events.kind.isin(["op", "kernel"])]
    # What has no node is the wrappers' own work, whose share of the time is in docs/benchmarks.md.
    unattributed = work[work.nodes.isna() & ((work.kind == "kernel") | work.name.str.startswith("aten::"))]
    assert unattributed.name.tolist() == []
    diff, times = run.diff("eager", "inductor"), work.groupby("backend").self_us.sum()
    for table in (diff.nodes, diff.modules):
        assert table.delta_us.sum() == pytest.approx(times["inductor"] - times["eager"], abs=0.1)
    (gelu,) = diff.nodes[(diff.nodes.module == "mlp.act") & (diff.nodes.phase == "forward")].itertuples()
    assert (gelu.calls_a, gelu.calls_b) == (8, 1)
    assert "aten::tanh" in gelu.ops_a and gelu.ops_b.startswith("cpp_fused")
    assert gelu.file.endswith("activations.py")
    products = diff.nodes[(diff.nodes.ops_a == "aten::mm ×2") & (diff.nodes.ops_b == "aten::mm ×2")]
    assert set(products.module) >= {"mlp.c_fc", "mlp.c_proj"}
    assert diff.paired and "paired rounds" in finding(diff, "step-time").message


def test_inductors_kernels_have_their_own_graphs_nodes_with_a_warm_cache_and_fuse_as_ever():
    def first(x):
        one = x.sin()
        return one.exp()

    def second(x):
        two = x.sin()
        return two.exp()

    def run(fn, **options):
        return profile(
            fn, torch.ones(37, requires_grad=True), backends=("inductor",), end_to_end=False, **options
        )

    def kernels(run):
        return run.events[run.events.kind == "kernel"][["phase", "nodes"]].values.tolist()

    def statements(run):
        return [line for line in run.code("g0.s0", "inductor").splitlines() if not re.match(r"\s*#", line)]

    plain, cold, other, warm = (
        run(first),
        run(first, trace=True),
        run(second, trace=True),
        run(first, trace=True),
    )
    assert warm.timings.compile_cached.all()
    assert kernels(cold) == kernels(warm) == [["forward", "one,exp"], ["backward", "one,exp"]]
    assert kernels(other) == [["forward", "two,exp"], ["backward", "two,exp"]]
    assert statements(plain) == statements(cold)


def test_stored_traces_are_valid_json_for_any_label_and_open_in_tensorboard(tmp_path):
    label = 'a "b" \\ </script> ядро'
    run = traced(Block(), torch.randn(2, 8), backends={label: None, "aot_eager": "aot_eager"})
    names = {
        event["name"]
        for event in json.loads(gzip.decompress(run.trace_path(label).read_bytes()))["traceEvents"]
    }
    assert {f"backend {label}", "node relu", "aten::relu"} <= names
    assert attributed(wb.import_trace(run.trace_path(label)), "imported", "aten::relu") == [
        ["forward", "relu", ""]
    ]

    logs = sorted(run.to_tensorboard(tmp_path / "logs").glob("*/rank0.pt.trace.json.gz"))
    assert len(logs) == 2
    for log in logs:
        ops = RunProfileData.parse("rank0", None, str(log), str(tmp_path)).op_list_groupby_name
        assert next(op for op in ops if op.name == "aten::addmm").calls == 1


def test_inside_another_profiler_no_trace_is_stored_and_a_finding_says_so():
    with torch.profiler.profile():
        run = traced(torch.sin, torch.ones(2))
    assert run.events.empty and "another torch profiler" in finding(run, "no-trace").message
    with pytest.raises(wb.WorkbenchError, match="holds no trace"):
        run.trace_path()


def test_an_excerpt_has_the_gpu_work_that_its_phase_launched():
    class FakeSubgraph:
        id, calls, nodes = "g0.s0", 1, ()
        fx = property(lambda self: self)

    events = [
        span(f"{TOKEN}0", 10, 10),
        launch(11, 1),
        launch(25, 2),
        kernel("own", 30, 1, 1),
        kernel("other", 12, 1, 2),
    ]
    recording = ProfilerTrace({"traceEvents": events}, [Note("phase forward", [], False, False)])
    excerpt = recording.excerpt(0, FakeSubgraph(), "forward")
    assert [(event["name"], event["ts"]) for event in excerpt.events] == [
        ("phase forward", 0),
        ("cudaLaunchKernel", 1000),
        ("own", 20_000),
    ]


@pytest.mark.cuda
def test_gpu_kernels_are_tied_to_nodes():
    run = traced(Block(64).cuda(), torch.randn(32, 64, device="cuda"), backends=("eager", "inductor"))
    kernels = run.events[run.events.kind == "kernel"]
    assert set(kernels.backend) == {"eager", "inductor"} and set(kernels.phase) == {"forward", "backward"}
    assert kernels.nodes.notna().all() and kernels.stream.notna().all()
    times = run.events[run.events.device != "cpu"].groupby("backend").self_us.sum()
    assert run.diff().nodes.delta_us.sum() == pytest.approx(times["inductor"] - times["eager"], abs=0.1)
