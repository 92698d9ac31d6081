"""Source lines from a trace's Python stacks, and the names, sizes and counts of its operators."""

import gzip
import io
import json

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.traces import DATA, by_name, imported, kernel, launch, needs_data, span, step

JOBS = DATA / "jobs"
FILES = json.loads((JOBS / "manifest.json").read_text())["files"] if JOBS.exists() else []


def sine(x):
    return x.sin()


def cosine(x):
    return x.cos()


def tangent(x):
    return x.tan()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), nn.Sequential(nn.Sigmoid())

    def forward(self, x):
        x = sine(self.linear(x))
        x = checkpoint(cosine, x, use_reentrant=False)
        x = checkpoint(tangent, x, use_reentrant=True)
        return checkpoint(self.activation, x, use_reentrant=True)


def train(model):
    model(torch.ones(2, 4)).sum().backward()


def recorded(tmp_path, work, **options):
    with torch.profiler.profile(**options) as profiler:
        work()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    return wb.import_trace(tmp_path / "trace.json")


def frame(text, ts, dur, **more):
    return span(text, ts, dur, "python_function", **more)


def node(name, ts, sequence, tid=2):
    name = f"autograd::engine::evaluate_function: {name}"
    return span(name, ts, 8, tid=tid, **{"Sequence number": sequence})


def places(run):
    return {row.name: (row.file, row.line) for row in run.events.dropna(subset="line").itertuples()}


def test_forward_and_backward_operators_get_the_function_that_ran_the_forward(tmp_path):
    model = Net()
    train(model)
    run = recorded(tmp_path, lambda: train(model), with_stack=True)
    expected = {
        Net.forward: ["aten::addmm", "AddmmBackward0", "aten::mm", "aten::sigmoid", "aten::sigmoid_backward"],
        sine: ["SinBackward0"],
        cosine: ["CosBackward0"],
        tangent: ["aten::tan", "TanBackward0"],
        train: ["SumBackward0", "torch::autograd::AccumulateGrad"],
    }
    for function, names in expected.items():
        for name in names:
            events = run.events[run.events.name == name]
            if "AccumulateGrad" in name:  # The others belong to the inputs of the reentrant checkpoints.
                events = events.tail(1)
            assert set(events.line) == {function.__code__.co_firstlineno}, name
            assert all(__file__.endswith(file) for file in events.file)
    assert by_name(run.events, "module")["aten::sigmoid_backward"] == "Net_0.Sequential_0.Sigmoid_0"
    assert "only the first line" in run.findings.set_index("code").message["function-lines"]


@pytest.mark.parametrize(
    ("inner", "is_model"),
    [
        ("torch/nn/functional.py", False),
        ("/opt/env/lib/python3.12/site-packages/torch/_tensor.py", False),
        (r"C:\env\Lib\site-packages\torch\optim\sgd.py", False),
        ("/usr/lib/python3.12/contextlib.py", False),
        ("logging/__init__.py", False),
        ("triton/runtime/jit.py", False),
        ("<eval_with_key>.3", False),
        ("/scratch/torchinductor_me/ab/cabc.py", False),
        ("torchvision/models/resnet.py", True),
        ("/home/me/torch/layers (new).py", True),
        ("<ipython-input-3-0a1b>", True),
    ],
)
def test_the_nearest_frame_of_model_code_counts(tmp_path, inner, is_model):
    events = [frame("train.py(3): main", 0, 9), frame(f"{inner}(5): call", 1, 7), span("aten::mm", 2, 5)]
    run = imported(tmp_path, [*events, launch(3, 1), kernel("gemm", 20, 5, 1)])
    assert places(run)["gemm"] == ((inner, 5) if is_model else ("train.py", 3))


def test_without_model_code_generated_code_comes_before_torchs(tmp_path):
    events = [frame("<eval_with_key>.3(4): forward", 0, 9), frame("torch/_ops.py(5): __call__", 1, 7)]
    run = imported(tmp_path, [*events, span("aten::mm", 2, 5)])
    assert places(run)["aten::mm"] == ("<eval_with_key>.3", 4)


def test_autograds_thread_finds_its_forward_although_it_counts_the_same_sequence_numbers(tmp_path):
    main = [
        frame("a.py(1): main", 0, 100),
        frame("a.py(10): first", 1, 5),
        span("aten::sin", 2, 1, **{"Sequence number": 7}),
        frame("<built-in method run_backward of torch._C._EngineBase object at 0x1>", 20, 70),
    ]
    again = [
        frame("a.py(20): second", 31, 5, tid=2),
        span("aten::cos", 32, 1, tid=2, **{"Sequence number": 7}),
    ]
    nodes = [node("CosBackward0", 30, 8), node("SinBackward0", 40, 7), node("AccumulateGrad", 50, -1)]
    found = {
        name.rpartition(" ")[2]: at for name, at in places(imported(tmp_path, main + again + nodes)).items()
    }
    assert [found[name][1] for name in ("aten::cos", "SinBackward0", "AccumulateGrad")] == [20, 10, 1]


@pytest.mark.parametrize(("earlier", "line"), [("second", 20), ("another", None)])
def test_a_kernel_from_before_the_recording_gets_a_line_only_if_it_matches_the_step(tmp_path, earlier, line):
    host = [frame("a.py(10): f", 1, 3), launch(2, 5), frame("a.py(20): g", 5, 3), launch(6, 6)]
    kernels = [kernel(earlier, 1, 5, 4), kernel("first", 10, 5, 5), kernel("second", 20, 5, 6)]
    run = imported(tmp_path, [step(0, 0, 50), *host, *kernels])
    assert run.events.query("kind == 'kernel'").line.to_numpy(object, na_value=None).tolist() == [
        line,
        10,
        20,
    ]


def test_an_old_traces_stacks_give_exact_lines(tmp_path):
    stack = (
        "/env/site-packages/torch/nn/modules/linear.py(96): forward;net.py(14): forward;run.py(3): <module>"
    )
    forward = span("aten::addmm", 0, 5, "Operator", **{"Call stack": stack, "Sequence number": 4})
    backward = span("AddmmBackward", 10, 5, "Operator", tid=2, **{"Sequence number": 4})
    run = imported(tmp_path, [forward, backward, span("aten::mm", 11, 2, "Operator", tid=2)])
    assert places(run)["aten::mm"] == ("net.py", 14)
    assert "function-lines" not in set(run.findings.code)


def test_a_local_file_that_a_trace_names_is_never_read(tmp_path, monkeypatch):
    (local := tmp_path / "local.py").write_text("PASSWORD = 'not for reports'\n")
    opened, real_open = [], io.open

    def listed_open(file, *args, **kwargs):
        opened.append(str(file))
        return real_open(file, *args, **kwargs)

    for name in ("builtins.open", "io.open", "tokenize._builtin_open"):
        monkeypatch.setattr(name, listed_open)
    run = imported(tmp_path, [frame(f"{local}(1): <module>", 0, 9), span("aten::mm", 2, 5)])
    run.to_html(tmp_path / "report.html")
    assert places(run)["aten::mm"] == (str(local), 1)
    assert str(tmp_path / "trace.json") in opened
    assert str(local) not in opened
    assert run.sources.empty


@pytest.mark.parametrize(
    ("outer", "record", "inputs", "name", "size_bytes"),
    [
        ("c10d::allreduce_", {"In msg nelems": 10, "dtype": "BFloat16"}, {}, "c10d::allreduce_", 20),
        ("c10d::allreduce_", {}, {"Input Dims": [[3, 5]], "Input type": ["float"]}, "c10d::allreduce_", 60),
        ("c10d::allreduce_", {}, {"Input Dims": [[0]], "Input type": ["int"]}, "c10d::allreduce_", 0),
        ("c10d::allreduce_", {"In msg nelems": "?", "dtype": 3}, {"Input Dims": 1}, "c10d::allreduce_", -1),
        ("AccumulateGrad", {}, {}, "nccl:all_reduce", -1),
    ],
)
def test_a_collectives_kernel_has_its_name_and_size(tmp_path, outer, record, inputs, name, size_bytes):
    host = [span(outer, 0, 9), span("record_param_comms", 1, 7, **record)]
    host += [span("nccl:all_reduce", 2, 5, "user_annotation", **inputs), launch(3, 1)]
    run = imported(tmp_path, [*host, kernel("ncclKernel", 20, 5, 1)])
    assert by_name(run.events, "op")["ncclKernel"] == name
    assert by_name(run.ops, "device_us")[outer] == 5
    for table, row in ((run.events, "ncclKernel"), (run.ops, outer)):
        assert by_name(table.fillna({"size_bytes": -1}), "size_bytes")[row] == size_bytes


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("with_stack", [False, True])
def test_dispatch_modes_add_no_calls_and_no_time(tmp_path, with_stack):
    def work(x=torch.ones(4, 4)):  # noqa: B008
        with Passing():
            torch.mm(x, x)
            with Passing():
                torch.mm(x, x)

    run = recorded(tmp_path, work, with_stack=with_stack)
    first, _, second, _, _ = run.events.query("name == 'aten::mm'").duration_us
    row = run.ops.set_index("name").loc["aten::mm"]
    assert (row.calls, row.total_us) == (2, pytest.approx(first + second, abs=0.01))


@pytest.mark.parametrize(
    "entry", [e for e in FILES if e["kind"] == "kineto"], ids=lambda entry: entry["name"]
)
def test_a_real_trace_with_stacks_gives_its_manifests_figures_and_lines(entry):
    run, facts = wb.import_trace(JOBS / entry["name"]), entry["facts"]
    events, by_category = run.events, facts["x_events_by_category"]
    kinds = {"cpu_op": "op", "user_annotation": "annotation", "python_function": "python", "kernel": "kernel"}
    kinds |= {"cuda_runtime": "runtime", "gpu_memcpy": "memcpy", "gpu_memset": "memset"}
    assert events.kind.value_counts().to_dict() == {kinds[c]: n for c, n in by_category.items() if c in kinds}
    kernels = events[events.kind == "kernel"]
    assert kernels.duration_us.sum() == pytest.approx(facts["kernel_total_us"], abs=0.01)
    assert kernels.name.str.startswith("triton_").sum() == facts["triton_kernel_count"]
    assert events.name.str.startswith("nn.Module: ").sum() == facts["module_frames"]
    assert (run.meta["device_name"] or "") == facts["gpu"][0]
    stored = json.loads(gzip.decompress(run.trace_path().read_bytes()))["traceEvents"]
    assert len(stored) == facts["total_events"]
    assert sum("Input Dims" in event.get("args", ()) for event in stored) == facts["events_with_shapes"]
    assert kernels.line.notna().mean() >= 0.9
    assert not kernels.file.str.match("torch/|triton/|<").any()
    assert run.idle.idle_us.sum() == pytest.approx(run.steps.idle_us.sum(), abs=0.1)


@needs_data
def test_the_backward_kernels_of_a_checkpointed_resnet_lie_in_its_blocks():
    events = wb.import_trace(JOBS / "kineto/mi300_resnet_checkpoint_stacks.json.gz").events
    backward = events.query("kind == 'op' and name == 'aten::convolution_backward'")
    # In each of 3 steps, ResNet-18 has 19 convolutions in BasicBlock.forward and one in _forward_impl.
    assert backward.line.value_counts().to_dict() == {89: 3 * 19, 266: 3}
    kernels = events.query("kind == 'kernel' and op == 'aten::convolution_backward'")
    assert set(kernels.file) == {"torchvision/models/resnet.py"}


@pytest.mark.parametrize("entry", [e for e in FILES if e["kind"] == "snapshots"], ids=lambda e: e["name"])
def test_a_jobs_snapshot_gives_its_manifests_figures(entry):
    run, facts = wb.import_snapshot(JOBS / entry["name"]), entry["facts"]["devices"]["0"]
    assert len(run.segments) == facts["segments"]
    for column in ("reserved_bytes", "allocated_bytes", "requested_bytes"):
        assert run.segments[column].sum() == facts[column]
    assert run.memory.allocated_bytes.max() == facts["peak_allocated_bytes"]
    assert (run.memory.size_bytes < 0).sum() == facts["actions"]["free_completed"]
