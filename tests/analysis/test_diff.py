import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from tests.models import Block, Tower, broken, finding, profile, raising
from tests.traces import by_name, imported, kernel, span, step
from workbench.analysis.diff import sides
from workbench.analysis.diff.names import canonical


def steps_of(count, *work):
    return [
        event
        for n in range(count)
        for event in (step(n, 100 * n, 100), *({**each, "ts": each["ts"] + 100 * n} for each in work))
    ]


def test_operators_are_added_removed_or_changed_and_compared_per_step(tmp_path):
    a = imported(tmp_path, steps_of(2, span("kept", 0, 10), span("slower", 20, 10), span("gone", 40, 5)))
    b = imported(tmp_path, steps_of(4, span("kept", 0, 10), span("slower", 20, 30), span("new", 60, 1)))
    diff = wb.diff(a, b)
    assert diff.ops[
        ["name", "change", "calls_a", "calls_b", "delta_us", "delta_per_step_us"]
    ].values.tolist() == [
        ["slower", "changed", 2, 4, 100, 20],
        ["gone", "removed", 2, 0, -10, -5],
        ["new", "added", 0, 4, 4, 1],
        ["kept", "same", 2, 4, 20, 0],
    ]
    assert "2 against 4" in finding(diff, "per-step").message
    assert not diff.paired and finding(diff, "unpaired")


def test_work_outside_the_steps_is_in_raw_totals_alone(tmp_path):
    frame = span("nn.Module: A_0", 0, 30, "python_function")
    steps = steps_of(2, frame, span("aten::mm", 1, 10))
    saving = [{**frame, "ts": 300}, span("aten::mm", 301, 20), span("aten::copy_", 330, 400)]
    diff = wb.diff(imported(tmp_path, steps), imported(tmp_path, [*steps, *saving]))
    assert by_name(diff.ops, "delta_us")["aten::mm"] == 20
    assert by_name(diff.ops, "change") == {"aten::mm": "same", "aten::copy_": "added", frame["name"]: "same"}
    for table in (diff.ops, diff.calls, diff.modules):
        assert table.delta_us.any() and not table.delta_per_step_us.any()
    assert not diff.summary.delta.any() and "op-changed" not in set(diff.findings.code)
    assert "420" in finding(diff, "outside-steps").message


def test_without_steps_a_change_per_step_is_unknown(tmp_path):
    diff = wb.diff(imported(tmp_path, [span("f", 0, 3)]), imported(tmp_path, steps_of(2, span("f", 0, 3))))
    assert diff.ops.delta_us.tolist() == [3]
    assert diff.ops.delta_per_step_us.isna().all() and diff.summary.delta.isna().all()
    assert finding(diff, "no-steps")


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ("triton_poi_fused_add_0", "triton_poi_fused_add_17", True),
        ("triton__0d1d2de", "triton__0d1d2d3de", True),
        ("graph_0_cpp_fused_mul_1", "cpp_fused_mul_4", True),
        ("nvfuser_pointwise_f0_c1_r0_g2", "nvfuser_pointwise_f3_c1_r0_g0", True),
        ("## Call CompiledFxGraph fabc ##", "## Call CompiledFxGraph fxyz ##", True),
        ("Torch-Compiled Region: 0/0", "Torch-Compiled Region: 2/1_1", True),
        ("model.py(12): forward", "model.py(14): forward", True),
        ("triton_poi_fused_add_0", "triton_poi_fused_mul_0", False),
        ("ampere_sgemm_128x64_nn", "ampere_sgemm_128x32_nn", False),
        ("reduce_kernel_128", "reduce_kernel_256", False),
    ],
)
def test_only_generated_parts_of_a_name_are_ignored(first, second, equal):
    assert (canonical(first) == canonical(second)) == equal


def test_renumbered_kernels_are_no_difference(tmp_path):
    a, b = (imported(tmp_path, steps_of(1, kernel(f"triton_red_fused_sum_{n}", 5, 9))) for n in (2, 31))
    assert wb.diff(a, b).ops[["name", "change"]].values.tolist() == [["triton_red_fused_sum_*", "same"]]


def test_the_call_tree_tells_one_operator_apart_by_its_caller(tmp_path):
    def run(time_us):
        work = span("load", 0, 20), span("copy", 1, 5), span("model", 30, 60), span("copy", 31, time_us)
        return imported(tmp_path, steps_of(1, *work))

    calls = wb.diff(run(5), run(25)).calls
    assert dict(zip(calls.path, calls.delta_us, strict=True)) == {
        "load": 0,
        "load > copy": 0,
        "model": 0,
        "model > copy": 20,
    }


def test_imported_traces_with_stacks_are_compared_by_module(tmp_path):
    def run(time_us):
        frames = [
            span(f"nn.Module: {name}", ts, 40, "python_function") for name, ts in (("A_0", 0), ("B_0", 50))
        ]
        return imported(tmp_path, steps_of(1, *frames, span("aten::mm", 1, 5), span("aten::mm", 51, time_us)))

    assert wb.diff(run(5), run(8)).modules[["module", "delta_us"]].values.tolist() == [["B_0", 3], ["A_0", 0]]


def test_two_runs_differ_in_nodes_code_and_options():
    class Edited(Block):
        def forward(self, x):
            return x + self.norm(self.linear(x.exp())).relu()

    before = profile(Block(), torch.randn(2, 8), name="before", trace=True)
    profile(Edited(), torch.randn(2, 8), name="after", trace=True, end_to_end=False)
    diff = wb.diff(before, "after", backends="eager")
    assert diff.nodes[diff.nodes.change == "added"].nodes.tolist() == ["exp"]
    assert "removed" not in set(diff.nodes.change)
    assert by_name(diff.ops, "change")["aten::exp"] == "added"
    (text,) = diff.code.text
    assert any(line.startswith("+") and ".exp()" in line for line in text.splitlines())
    assert diff.environment.values.tolist() == [["options.end_to_end", True, False]]
    assert wb.diff("before", "after").b == "after (aot_eager)"


def test_nodes_stay_matched_across_a_new_graph_break():
    class Broken(Block):
        def forward(self, x):
            y = self.linear(x)
            torch._dynamo.graph_break()
            return x + self.norm(y).relu()

    runs = (
        profile(model, torch.randn(2, 8), backends=("eager",), trace=True) for model in (Block(), Broken())
    )
    nodes = wb.diff(*runs).nodes.dropna(subset="nodes").query("phase == 'forward'")
    assert len(nodes) == 4 and nodes.ops_a.equals(nodes.ops_b)


def test_work_without_nodes_is_not_reported_as_a_saving():
    def opaque(gm, inputs):
        return make_fx(gm)(*inputs).forward

    diff = profile(Block(), torch.randn(2, 8), backends={"eager": None, "own": opaque}, trace=True).diff()
    assert "own" in finding(diff, "no-nodes").message
    assert not diff.findings.code.str.startswith("nodes-").any()


def test_a_line_that_an_edit_moved_holds_no_more_memory():
    def before(x):
        return x.exp()

    moved = wb.diff(wb.estimate(before, torch.randn(64)), wb.estimate(lambda x: x.exp(), torch.randn(64)))
    assert moved.memory.size_bytes_a.tolist() == moved.memory.size_bytes_b.tolist() == [256, 256]


def test_breaks_and_recompiles_that_appear_are_listed():
    def captured(fn, sizes):
        with wb.capture(backends=()) as recording:
            compiled = torch.compile(fn, backend="eager", dynamic=False)
            for size in sizes:
                compiled(torch.ones(size))
        return recording.run

    diff = wb.diff(captured(lambda x: x.sin(), [2]), captured(broken, [2, 3]))
    assert diff.breaks[["code", "hits_b", "change"]].values.tolist() == [
        ["torch._dynamo.graph_break()", 2, "added"]
    ]
    assert set(diff.recompiles.function) == {"broken"}
    assert diff.recompiles.guard.str.contains("expected 2, actual 3").all()
    assert {"break-added", "recompiles-changed", "no-trace"} <= set(diff.findings.code)
    assert diff.ops.empty and diff.calls.empty and diff.nodes.empty


def test_a_subgraph_on_which_a_backend_failed_is_no_saving():
    def picky(gm, inputs):
        return raising(ValueError())(gm, inputs) if "layer_norm" in gm.code else gm.forward

    run = profile(
        Tower(), torch.randn(2, 4), backends={"eager": None, "picky": picky}, trace=True, end_to_end=False
    )
    diff = run.diff()
    assert "g0.s1, g0.s2, g0.s3" in finding(diff, "left-out").message
    assert diff.ops.set_index("name").loc["aten::addmm", ["calls_a", "calls_b"]].tolist() == [2, 2]
    assert "aten::layer_norm" not in set(diff.ops.name)
    assert set(sides(diff)[0].repeats.subgraph.dropna()) <= {"g0.s0", "g0.s4"}


def test_wrong_sides_are_refused_with_the_nearest_name(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'aot_eager'"):
        profile(torch.sin, torch.ones(2)).diff("eager", "aot-eager")
    with pytest.raises(wb.WorkbenchError, match="no two backends or ranks"):
        imported(tmp_path, [span("f", 0, 1)]).diff()
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'trace'"):
        wb.diff("trace", "trase")


@pytest.fixture
def two_ranks(request):
    return wb.load("two ranks", request.config.rootpath / "tests" / "record" / "format_2")


def test_two_ranks_are_unpaired_however_they_are_picked(two_ranks):
    diff = wb.diff(two_ranks.rank(0), two_ranks.rank(1), backends="eager,aot_eager")
    assert (diff.a, diff.b, diff.paired) == ("rank 0 (eager)", "rank 1 (aot_eager)", False)
    assert "paired rounds" not in finding(diff, "step-time").message


def test_one_rank_is_compared_with_another_by_default(two_ranks):
    diff = two_ranks.diff(1)
    assert (diff.a, diff.b) == ("rank 1", "rank 0")


def test_a_comparison_tells_the_ranks_of_a_run_apart(two_ranks):
    times = wb.compare([two_ranks.rank(0), two_ranks.rank(1)]).table.set_index("run").time_us
    assert times[f"two ranks ({two_ranks.id}, rank 1)"].tolist() == two_ranks.rank(1).totals.step_us.tolist()


def test_the_time_of_unsplit_graphs_is_labelled_and_not_compared_with_a_whole_step(two_ranks):
    def as_captured(run):
        run = wb.Run(run.path)
        run.totals = run.totals.assign(basis="graphs")
        return run

    first, second = two_ranks.rank(0), two_ranks.rank(1)
    for diff in (as_captured(first).diff(), wb.diff(as_captured(first), as_captured(second))):
        assert finding(diff, "step-time").message.startswith("Time of the unsplit graphs")
    assert "<td>unsplit graphs</td>" in diff._repr_html_()
    mixed = wb.diff(first, as_captured(second))
    assert mixed.summary.set_index("measure").delta.isna()["step time"]
    assert "step-time" not in set(mixed.findings.code) and "rank 1" in finding(mixed, "basis-differs").message
