import contextlib
import subprocess
import sys

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Tower, assert_all_ok, profile
from workbench.measure import clock
from workbench.state import tensor_store
from workbench.state.mutations import MutationTracker

pytestmark = pytest.mark.cuda
MIB = 2**20


def test_the_stopwatch_waits_for_the_device():
    stopwatch = clock.stopwatch([torch.device("cuda", 0)])
    with stopwatch("forward"):
        torch.cuda._sleep(10**8)
        done = torch.cuda.Event()
        done.record()
    assert list(stopwatch.read_us()) == ["forward"]
    assert done.query()


def test_peaks_are_the_allocators_requested_bytes():
    run = profile(
        lambda x: x.sin().cos().exp(), torch.ones(MIB // 4, device="cuda"), backends=("eager", "inductor")
    )
    assert run.meta["device"] == "cuda:0"
    assert run.timings.peak_bytes.tolist() == [2 * MIB, MIB]
    assert run.totals.peak_bytes.tolist() == [3 * MIB, 2 * MIB]


def test_a_training_step_with_dropout_and_autocast_leaves_the_gpus_generator_alone():
    model, x = nn.Sequential(Tower(width=64), nn.Dropout()).cuda(), torch.randn(256, 4, device="cuda")
    state = torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16):
        assert_all_ok(profile(model, x, backends=("eager", "inductor")))
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_cuda_graphs_are_used_and_have_no_peak():
    run = profile(
        Tower().cuda(), torch.randn(8, 4, device="cuda"), backends=("eager", "inductor-reduce-overhead")
    )
    assert_all_ok(run)
    assert "no-cuda-graphs" not in set(run.findings.code)
    assert run.totals.peak_bytes.isna().tolist() == [False, True]


def test_running_out_of_device_memory_marks_the_backends_rows():
    def greedy(gm, example_inputs):
        return lambda *inputs: torch.empty(2**44, device="cuda")

    run = profile(torch.sin, torch.ones(4, device="cuda"), backends={"eager": None, "greedy": greedy})
    assert run.totals.status.tolist() == ["ok", "oom"]


def test_every_row_has_a_kernel_time_within_its_wall_time():
    run = profile(Tower(width=64).cuda(), torch.randn(256, 4, device="cuda"), trace=True, memory=True)
    assert_all_ok(run)
    assert run.timings.kernel_us.between(0, run.timings.median_us, inclusive="right").all()
    assert run.totals.kernel_us.between(0, run.totals.step_us, inclusive="right").all()
    assert set(run.memory.backend) == set(run.events.backend) == set(run.meta["backends"])
    assert run.meta["versions"]["cudnn"] == torch.backends.cudnn.version()
    assert run.meta["gpu"]["sm_clock_mhz"] <= run.meta["gpu"]["max_sm_clock_mhz"]


def test_large_state_is_restored_from_the_gpu_and_never_touches_the_disk():
    x, before = torch.ones(32 * MIB, device="cuda"), tensor_store.traffic["disk_read"]
    with contextlib.closing(tensor_store.TensorStore()) as store:
        tracker = MutationTracker(store)
        with tracker.dry_running():
            x.mul_(2)
        allocated_bytes = torch.cuda.memory_allocated()
        with tracker.copies.on_device(0):
            assert torch.cuda.memory_allocated() == allocated_bytes + x.nbytes
            tracker.restore()
        assert torch.cuda.memory_allocated() == allocated_bytes
    assert x.max() == 1
    assert tensor_store.traffic["disk_read"] == before


@pytest.mark.parametrize("layer", [nn.Linear(8, 8), nn.Conv1d(8, 8, 1)], ids=["linear", "convolution"])
def test_only_a_convolution_gets_the_tolerance_of_tf32(layer):
    run = profile(layer.cuda(), torch.randn(8, 8, device="cuda"), backends=("eager",))
    assert run.meta["output_summary"]["tolerance"] == 2 * (4e-3 if isinstance(layer, nn.Conv1d) else 1e-4)


def test_a_model_on_two_gpus_has_times_and_no_peak():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run = profile(lambda x: x.sin().to("cuda:1").cos(), torch.ones(4, device="cuda:0"))
    assert_all_ok(run)
    assert run.totals.peak_bytes.isna().all()
    assert "several-devices" in set(run.findings.code)


def test_a_device_assert_is_reported_as_the_end_of_the_context():
    script = """
import torch, workbench as wb
def faulty(gm, inputs):
    return lambda x: [x[torch.full((4,), 9, device="cuda")]]
wb.profile(torch.sin, (torch.ones(4, device="cuda"),), backends={"eager": None, "faulty": faulty})
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert "DeviceLostError: The GPU failed while the workbench was compiling" in ended.stderr
    assert "device-lost" in set(wb.load("sin").findings.code)
