import pytest
import torch
from torch import nn

from tests.models import Tower, assert_all_ok, profile
from workbench.measure import clock

pytestmark = pytest.mark.cuda
MIB = 2**20


def test_the_stopwatch_waits_for_the_device():
    stopwatch = clock.stopwatch(torch.device("cuda", 0))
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
