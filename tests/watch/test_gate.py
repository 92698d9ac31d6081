"""`workbench check` on the real steps of watched jobs."""

import pytest
import torch

import workbench as wb
from tests.watch.job import train
from workbench.analysis.gate import checks
from workbench.analysis.gate.check import Limits
from workbench.views import gate_text


def outcomes(baseline, run, **limits):
    found = checks(baseline, run, Limits(0.1, 0.02, **limits))
    return {check.code: check for check in found if check.backend == "observed"}


def of_width(width):
    model = torch.nn.Linear(width, width)
    optimizer = torch.optim.AdamW(model.parameters())
    with wb.capture(backends=()) as recording:
        for _ in range(4):
            torch.nn.MSELoss()(model(torch.ones(2, width)), torch.ones(2, width)).backward()
            optimizer.step()
    return recording.run


def with_data(clock, times_ms):
    with wb.capture(backends=(), trace=False, memory=False) as recording:
        train(clock, times_ms)
    return recording.run


def test_a_wider_model_fails_on_its_real_peak():
    narrow, wide = of_width(64), of_width(256)
    assert outcomes(narrow, of_width(64))["memory"].outcome == "passed"
    failure = outcomes(narrow, wide)["memory"]
    assert failure.outcome == "failed" and "Most growth" in failure.message
    assert failure.after > 4 * 4 * 256**2  # The weights, their gradients and AdamW's two moments.


def test_an_absolute_limit_needs_no_baseline():
    run = of_width(64)
    peak_bytes = run.observed.peak_bytes.max()
    assert outcomes(None, run, most_peak_bytes=peak_bytes)["max-peak"].outcome == "passed"
    assert outcomes(None, run, most_peak_bytes=peak_bytes - 1)["max-peak"].outcome == "failed"


@pytest.mark.parametrize(
    ("data_ms", "outcome"),
    [([5] * 9, "passed"), ([40] * 9, "failed"), ([0, 0, 0, 0] + [40] * 5, "unchecked")],
)
def test_a_slower_real_step_fails_unless_it_is_noisy(clock, data_ms, outcome):
    check = outcomes(with_data(clock, [0] * 9), with_data(clock, data_ms))["time"]
    assert check.outcome == outcome
    assert ("Most growth: data, +40.0 ms" in check.message) == (outcome == "failed")


def test_a_pass_names_what_it_did_not_check_and_require_makes_that_fail(clock):
    runs = with_data(clock, [0]), with_data(clock, [0])  # Step 0 is never typical.
    first_line = gate_text.as_text(*runs, checks(*runs, Limits(0.1, 0.02))).splitlines()[0]
    assert first_line.startswith("Passed, without checking time of the real steps")
    assert gate_text.has_passed(checks(*runs, Limits(0.1, 0.02, required=["memory"])))
    assert outcomes(*runs, required=["memory", "time"])["time"].outcome == "failed"
