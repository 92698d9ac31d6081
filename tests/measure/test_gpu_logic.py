"""The logic around the calls to a GPU. Those calls are imitated here; test_cuda.py makes the real ones."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._inductor.cudagraph_trees import MarkStepBox

import workbench as wb
from tests.models import Spy, Tower, assert_all_ok, finding, profile
from workbench.compat.runtime import profiling
from workbench.measure import clock, gpu_allocator, kernel_time, profiled_passes, trace_excerpts
from workbench.measure.candidate import Candidate
from workbench.measure.gpu_work import GpuWork, gpu_work
from workbench.session import environment, session
from workbench.state import randomness, step_counters
from workbench.state.ambient import Ambient, is_cudnn_work
from workbench.state.mutations import MutationTracker
from workbench.state.tensor_store import TensorStore
from workbench.views import sheets
from workbench.watch.phase_clock import PhaseClock

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("count", [0, -7])
@pytest.mark.parametrize("marks_itself", [False, True])
def test_each_run_is_a_cuda_graph_step_and_torchs_count_is_put_back(monkeypatch, count, marks_itself):
    def step(x):
        if marks_itself:
            torch.compiler.cudagraph_mark_step_begin()
        return x.sin()

    monkeypatch.setattr(MarkStepBox, "mark_step_counter", count)
    spy = Spy(lambda x: MarkStepBox.mark_step_counter)
    profile(step, torch.ones(4), backends={"eager": None, "spy": spy})
    assert MarkStepBox.mark_step_counter == count
    assert len(set(spy.seen)) == len(spy.seen) > 5
    assert all(number < -(10**9) for number in spy.seen)


def test_on_a_gpu_nothing_is_timed_after_the_first_trace_and_the_run_is_as_complete(monkeypatch):
    model, x, order = Tower(), torch.randn(8, 4), []
    options = {"trace": True, "memory": True, "split": "module"}
    at_once = profile(model, x, **options)
    time_once, run_traced = Candidate.time_once, profiled_passes.run_traced
    monkeypatch.setattr(session, "profiles_last", lambda device: True)
    monkeypatch.setattr(Candidate, "time_once", lambda self: (order.append("time"), time_once(self))[1])
    monkeypatch.setattr(profiled_passes, "run_traced", lambda *a: (order.append("trace"), run_traced(*a))[1])
    later = profile(model, x, **options)
    assert order == sorted(order) and order.count("trace") == 3
    assert_all_ok(later)
    for name, columns in (
        ("ops", ["backend", "name", "calls"]),
        ("memory", ["backend", "source", "size_bytes"]),
    ):
        tables = (getattr(run, name)[columns].itertuples(index=False, name=None) for run in (at_once, later))
        assert sorted(next(tables)) == sorted(next(tables)) != []
    assert later.totals.predicted_peak_bytes[0] == at_once.totals.predicted_peak_bytes[0]
    assert "profiler-attached" not in set(later.findings.code)
    monkeypatch.setattr(profiling, "_has_profiled_gpu", True)
    assert "profiler-attached" in set(profile(model, x).findings.code)


def call(name, correlation):
    return {"cat": "cuda_runtime", "name": name, "args": {"correlation": correlation}}


def kernel(start_us, length_us, category="kernel"):
    return {"cat": category, "ts": start_us, "dur": length_us}


def test_kernel_time_counts_overlapping_streams_once_and_leaves_out_gaps():
    calls = [call("cudaLaunchKernel", 1), call("cudaGraphLaunch", 2), call("cudaMemcpyAsync", 3)]
    launched = {
        1: [kernel(0, 10), {"cat": "ac2g"}],
        2: [kernel(2, 3), kernel(8, 7)],
        3: [kernel(100, 5, "gpu_memcpy")],
        4: [kernel(200, 50)],
    }
    assert gpu_work([*calls, call("cudaDeviceSynchronize", 5)], launched) == GpuWork(20, True)
    assert gpu_work([], launched) == GpuWork(0, True)


@pytest.mark.parametrize(
    "name", ["cudaLaunchKernel", "cudaLaunchKernelExC", "cuLaunchKernel", "cudaGraphLaunch"]
)
def test_a_launch_without_its_kernel_is_noticed(name):
    assert not gpu_work([call(name, 1)], {1: [{"cat": "ac2g"}], 2: [kernel(0, 1)]}).is_complete


def test_a_trace_of_a_gpu_without_any_kernel_gives_a_finding_and_no_times_of_nodes(monkeypatch):
    init = trace_excerpts.ProfilerTrace.__init__
    monkeypatch.setattr(
        trace_excerpts.ProfilerTrace,
        "__init__",
        lambda self, *args, is_of_gpu: init(self, *args, is_of_gpu=True),
    )
    run = profile(Tower(), torch.randn(8, 4), trace=True, memory=True)
    assert_all_ok(run)
    assert "eager" in finding(run, "missing-kernels").message
    assert run.nodes[["fwd_us", "bwd_us"]].isna().all(axis=None)


def test_kernel_times_stand_beside_wall_times_and_add_up_over_a_step(monkeypatch):
    monkeypatch.setattr(session, "profiles_last", lambda device: True)
    monkeypatch.setattr(profiled_passes, "has_kernels", lambda device: True)
    monkeypatch.setattr(
        trace_excerpts.ProfilerTrace, "gpu_work", lambda self, ranges: GpuWork(len(ranges), True)
    )
    run = profile(Tower(), torch.randn(8, 4), trace=True, split="module")
    assert set(run.timings.kernel_us) == {1}
    assert set(run.totals.kernel_us) == {2}, "one range for the forward pass, and one for the backward pass"
    assert "verdicts use wall time" in run.findings.set_index("code").message["launch-bound"].iloc[0]
    assert "Kernels" in [column.title for column in sheets.run.timings(run).columns]
    parts = profile(Tower(), torch.randn(8, 4), trace=True, split="module", end_to_end=False)
    assert set(parts.totals.kernel_us) == {2 * len(parts.subgraphs)}


def test_rounds_that_lost_kernels_do_not_count():
    assert kernel_time._median_us([GpuWork(1, False), GpuWork(9, True), GpuWork(2, False)]) == 9
    assert kernel_time._median_us([GpuWork(1, False)]) is None


@pytest.mark.parametrize("flushes", [False, True])
def test_the_cache_is_flushed_before_each_phase_and_outside_its_time(monkeypatch, flushes):
    calls = []
    event = SimpleNamespace(record=lambda stream: calls.append("record"))
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append("wait"))
    monkeypatch.setattr(clock, "flush_cache", lambda device: calls.append("flush"))
    stopwatch = clock.stopwatch([GPU], flushes_cache=flushes)
    for phase in ("forward", "backward"):
        with stopwatch(phase):
            calls.append("work")
    assert calls == 2 * ["flush", "wait", "record", "work", "record"][0 if flushes else 1 :]


def test_work_on_several_gpus_is_timed_with_all_of_them_and_has_no_peak(monkeypatch):
    waited = set()
    monkeypatch.setattr(
        MutationTracker, "devices", lambda self: [torch.device("cpu"), GPU, torch.device("cuda", 1)]
    )
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: waited.add(str(device)))
    run = profile(Tower(), torch.randn(8, 4), memory=True)
    assert_all_ok(run)
    assert waited == {"cuda:0", "cuda:1"}
    assert run.totals.peak_bytes.isna().all() and run.timings.peak_bytes.isna().all()
    assert "cuda:0, cuda:1" in finding(run, "several-devices").message
    assert "several devices" in finding(run, "no-peak").message


@pytest.mark.parametrize(
    ("requested", "allocated", "expected"),
    [(1, 512, "requested_bytes"), (0, 512, "allocated_bytes"), (0, 0, None), (None, None, None)],
    ids=["native", "cudaMallocAsync", "no caching", "pluggable"],
)
def test_the_peak_comes_from_a_statistic_that_the_allocator_keeps(
    monkeypatch, requested, allocated, expected
):
    def memory_stats(device):
        if requested is None:
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
        return {"requested_bytes.all.current": requested, "allocated_bytes.all.current": allocated}

    monkeypatch.setattr(torch.cuda, "memory_stats", memory_stats)
    assert gpu_allocator.byte_counter(torch.device("cpu")) == expected


@pytest.mark.parametrize("is_sticky", [True, False])
def test_a_device_assert_ends_the_run_with_its_cause_and_other_errors_do_not(monkeypatch, is_sticky):
    errors = []

    def synchronize(device=None):
        if errors:
            raise errors[0] if is_sticky else errors.pop()

    def asserting(gm, example_inputs):
        errors.append(RuntimeError("CUDA error: device-side assert triggered"))
        raise errors[0]

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(errors))
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    backends = {"eager": None, "faulty": asserting, "later": (later := Spy())}
    if not is_sticky:
        assert profile(torch.sin, torch.ones(4), backends=backends).totals.status.tolist() == [
            "ok",
            "failed",
            "ok",
        ]
        return
    with pytest.raises(wb.WorkbenchError, match=r"under faulty.*device-side assert.*Restart"):
        profile(torch.sin, torch.ones(4), backends=backends)
    run = wb.load("sin")
    assert run.meta["status"] != "complete" and not later.graphs
    assert "under faulty" in finding(run, "device-lost").message


def test_tf32_counts_only_where_cudnn_has_work():
    assert not Ambient.current().uses_tf32(with_cudnn=False)
    assert Ambient.current().uses_tf32(with_cudnn=True) == torch.backends.cudnn.allow_tf32
    names = ["convolution", "convolution_backward", "conv2d", "conv_transpose1d", "_cudnn_rnn"]
    assert all(is_cudnn_work(name, [GPU]) for name in names)
    assert not any(is_cudnn_work(name, [GPU]) for name in ("mm", "convert_element_type", "native_layer_norm"))
    assert not is_cudnn_work("convolution", [torch.device("cpu")])


def test_the_generators_of_other_accelerators_are_restored(monkeypatch):
    generator = torch.Generator()
    mps = type("Mps", (), {})()
    vars(mps).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_rng_state=lambda index: generator.get_state(),
        set_rng_state=lambda state, index: generator.set_state(state),
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: mps)
    state, first = randomness.RandomState(), torch.rand(3, generator=generator)
    assert state.has_advanced()
    state.restore()
    assert torch.equal(torch.rand(3, generator=generator), first)


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_the_autocast_of_other_accelerators_is_replayed(device):
    torch.set_autocast_enabled(device, True)
    ambient = Ambient.current()
    torch.set_autocast_enabled(device, False)
    with ambient.applied():
        assert torch.is_autocast_enabled(device)
    assert not torch.is_autocast_enabled(device)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("570.86.15, 1755, 1980, 2619, 700.00\n", ["570.86.15", 1755, 1980, 2619, 700]),
        ("550.54, 1500, [N/A], 8000, [N/A]\n", ["550.54", 1500, None, 8000, None]),
        ("", [None] * 5),
    ],
)
def test_the_driver_clocks_and_power_limit_are_read_from_nvidia_smi(monkeypatch, output, expected):
    def run(command, **options):
        assert "--id=GPU-1234" in command
        return SimpleNamespace(stdout=output, returncode=0 if output else 9)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="1234"))
    monkeypatch.setattr(subprocess, "run", run)
    assert list(environment.describe_gpu(GPU).values()) == expected


def test_a_mode_that_reuses_another_modes_kernel_says_that_it_was_cached():
    with torch._inductor.config.patch(fx_graph_cache=False), torch.no_grad():
        backends = ("inductor", "inductor-max-autotune-no-cudagraphs")
        run = profile(nn.Hardshrink(0.3217), torch.randn(19), backends=backends)
    assert run.totals.compile_cached.tolist() == [False, True]


def test_eager_keeps_its_own_step_counters_when_dynamo_moves_them(monkeypatch):
    """A change of dtype stands in for the move to a GPU."""

    def move(self):
        for state in self.value.state.values():
            state["step"] = state["step"].double()

    monkeypatch.setattr("torch._dynamo.variables.optimizer.OptimizerVariable.move_step_if_cpu", move)
    monkeypatch.setattr(step_counters, "_is_moved", lambda now, own: now.dtype != own.dtype)
    model, x, in_eager = nn.Linear(4, 4), torch.randn(2, 4), set()
    optimizer, get_value = (
        torch.optim.AdamW(model.parameters(), lr=0.01),
        sys.modules["torch.optim.adam"]._get_value,
    )

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(x)
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"],
        "_get_value",
        lambda n: (in_eager.add((n.dtype, n.item())), get_value(n))[1],
    )
    run = profile(step, x, backends=("eager", "dynamo-eager"))
    assert run.totals.check.tolist() == ["reference", "elementwise"]
    assert in_eager == {(torch.float32, 2)}
    assert optimizer.state[model.weight]["step"] == 1


def test_a_triton_kernel_in_a_graph_may_write_to_a_large_weight(monkeypatch):
    def launch(*, kwargs, **settings):
        kwargs["pointer"].numpy()[0] += 1

    kernel, weight = triton_kernel_wrapper_mutation, torch.zeros(2**23)
    monkeypatch.setitem(kernel.py_kernels, torch._C.DispatchKey.CompositeExplicitAutograd, launch)
    monkeypatch.setattr(kernel, "_dispatch_cache", {})
    with contextlib.closing(TensorStore()) as store:
        tracker = MutationTracker(store)
        with tracker.dry_running():
            kernel(
                kernel_idx=0,
                constant_args_idx=0,
                grid=[(1,)],
                tma_descriptor_metadata={},
                kwargs={"pointer": weight},
            )
        assert weight[0] == 1
        tracker.restore()
    assert weight[0] == 0


def test_a_jobs_clock_keeps_its_earlier_readings_after_a_device_assert():
    errors = []

    def answer(value):
        if errors:
            raise errors[0]
        return value

    event = SimpleNamespace(
        query=lambda: answer(True), synchronize=lambda: answer(None), elapsed_time=lambda end: answer(2.0)
    )
    phases = PhaseClock()
    phases.follow_device(lambda: answer(event))
    phases.switch("forward")
    earlier = phases.read()
    errors.append(RuntimeError("CUDA error: device-side assert triggered"))
    later = phases.read()
    phases.finish()
    assert (earlier["forward"], later) == (2000, {})
