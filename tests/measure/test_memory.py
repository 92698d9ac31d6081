"""Compares measured peaks with sums of known tensor sizes."""

import pytest
import torch

import workbench as wb
from tests.models import profile

MIB = 2**20


def one_mib(**options):
    return torch.ones(MIB // 4, **options)


def test_a_phase_counts_what_it_adds_and_the_step_also_what_it_reads():
    def chain(x):
        return x.sin().cos().exp()

    run = profile(chain, one_mib(), backends=("eager", "inductor"))
    assert run.timings.peak_bytes.tolist() == [2 * MIB, MIB], "Inductor fuses the temporaries away"
    assert run.totals.peak_bytes.tolist() == [3 * MIB, 2 * MIB]


def test_backward_counts_from_what_forward_left_alive():
    run = profile(lambda x: x.exp().sum(), one_mib(requires_grad=True), backends=("eager",))
    assert run.timings.peak_bytes.tolist() == pytest.approx([MIB, MIB], abs=16)
    assert run.totals.peak_bytes[0] == pytest.approx(3 * MIB, abs=16)


def test_an_operators_scratch_counts():
    run = profile(lambda x: x.median(), one_mib(), backends=("eager",))
    assert run.timings.peak_bytes[0] >= MIB


def test_shared_memory_counts_once_and_a_batch_of_a_data_set_as_the_batch():
    data = torch.ones(8, MIB // 4)
    run = profile(lambda a, b: a + b, data[3], data[3].view(1, -1), backends=("eager",))
    assert run.totals.peak_bytes[0] == 2 * MIB


def test_capture_has_a_peak_for_one_graph_and_none_for_several():
    peaks = []
    for layers in ([torch.nn.Tanh()], [torch.nn.Tanh(), torch.nn.ReLU()]):
        with wb.capture(backends=("eager",)) as recording:
            for layer in layers:
                layer(one_mib())
        peaks.append(recording.run.totals.peak_bytes)
    assert peaks[0][0] == 2 * MIB
    assert peaks[1].isna().all()


def test_the_peak_is_missing_while_the_users_own_profiler_runs():
    with torch.profiler.profile():
        run = profile(torch.sin, one_mib(), backends=("eager",))
    assert run.totals.status[0] == "ok"
    assert run.totals.peak_bytes.isna().all()
