"""A run as a whole: its totals, its budget, and the ways in which it can end."""

import logging
import subprocess
import sys
import time
import warnings

import pytest
import torch
from torch import nn

import workbench as wb
from tests.exact_clock import Costed, use_exact_clock
from tests.models import Spy, Tower, assert_all_ok, finding, profile, statuses
from tests.processes import on_one_worker, run_python


def test_the_whole_step_stands_beside_the_sum_of_its_parts():
    run = profile(Tower(), torch.randn(3, 4), items_per_step=3)
    assert_all_ok(run)
    assert set(run.totals.basis) == {"step"}
    sums = run.timings.groupby("backend", sort=False).median_us.sum()
    assert run.totals.parts_us.tolist() == pytest.approx(sums.tolist())
    assert run.totals.items_per_s.tolist() == pytest.approx((3e6 / run.totals.step_us).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [1, 3, 24])
def test_a_graph_that_ran_at_many_shapes_counts_once_for_each_call(shapes, monkeypatch):
    use_exact_clock(monkeypatch)
    model, backends = Tower(layers=3), {"costed": Costed(block_us=10, rest_us=50)}
    with torch.no_grad(), wb.capture(backends=backends, trace=False, memory=False) as recording:
        for rows in range(2, 2 + shapes):
            model(torch.ones(rows, 4))
    (total,) = recording.run.totals.itertuples()
    assert total.step_us == total.parts_us == shapes * (3 * 10 + 2 * 50)


def test_without_end_to_end_the_verdict_is_called_an_estimate():
    run = profile(Tower(), torch.randn(3, 4), end_to_end=False)
    assert run.totals[["step_us", "peak_bytes"]].isna().all(axis=None)
    assert run.totals[["parts_us", "ratio"]].notna().all(axis=None)
    assert "estimate" in run.meta["headline"]


def test_under_a_budget_the_costliest_piece_goes_first_and_the_rest_is_skipped(monkeypatch):
    real_clock, late = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: real_clock() + 1000 * len(late))
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 1))
    backends = {"eager": None, "slow": lambda gm: late.append(True) or gm}
    run = profile(model, torch.randn(256, 2), split="module", backends=backends, budget_s=500, backward=False)

    assert run.timings[run.timings.status == "ok"].subgraph.tolist() == ["g0.s2", "g0.s2"]
    assert set(run.timings[run.timings.subgraph != "g0.s2"].status) == set(run.totals.status) == {"skipped"}
    assert "500 s" in finding(run, "budget-spent").message
    assert run.meta["status"] == "complete"


def test_an_interrupt_keeps_what_was_measured(capsys):
    spy, model = Spy(), nn.Sequential(Tower(), nn.BatchNorm1d(2))

    def interrupted(gm, example_inputs):
        if len(spy.graphs) == 2:
            raise KeyboardInterrupt
        return spy(gm, example_inputs)

    with pytest.raises(KeyboardInterrupt):
        profile(model, torch.randn(3, 4), backends={"eager": None, "spy": interrupted}, name="cut short")

    run = wb.load("cut short")
    assert run.meta["status"] == "incomplete"
    assert run.totals.step_us.notna().tolist() == [True, False]
    assert statuses(run, "spy") == {"ok", "skipped"}
    assert "interrupted" in finding(run, "incomplete").message
    assert run.id in capsys.readouterr().err
    assert model[1].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_an_interrupt_that_a_backend_wraps_in_its_own_error_still_stops_the_run():
    def wrapping(gm):
        raise RuntimeError("while tracing") from KeyboardInterrupt()

    with pytest.raises(KeyboardInterrupt):
        profile(torch.sin, torch.ones(2), backends={"wrapping": wrapping})


@on_one_worker
def test_a_backend_that_kills_the_process_is_named():
    script = """
import os, torch, workbench as wb
backends = {"eager": None, "assassin": lambda gm: os._exit(9)}
wb.profile(torch.sin, (torch.ones(3),), name="killed", backends=backends)
"""
    assert run_python(script).returncode == 9
    run = wb.load("killed")
    assert (run.meta["status"], len(run.graphs)) == ("incomplete", 1)
    assert "under assassin" in finding(run, "incomplete").message


def test_the_user_is_heard_once_and_library_chatter_goes_to_the_log(capsys):
    logger = logging.getLogger("a_chatty_library")
    logger.addHandler(handler := logging.StreamHandler())

    def chatty(gm):
        print("printed")
        warnings.warn("warned", stacklevel=1)
        logger.warning("logged")
        return gm

    def talkative(x):
        print("hello")
        return x.sin()

    run = profile(talkative, torch.ones(2), backends={"chatty": chatty})
    logger.warning("afterwards")
    logger.removeHandler(handler)

    out, err = capsys.readouterr()
    assert out == "hello\n"
    assert [line for line in err.splitlines() if not line.startswith("workbench")] == ["afterwards"]
    assert all(word in (run.path / "log.txt").read_text() for word in ("printed", "warned", "logged"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.ones(2),), r"Pass model, not model\(x\)"),
        ((torch.sin, {"input": 1}), "args must be a tuple"),
        ((torch.add, torch.ones(2), torch.ones(2)), "kwargs must be a dict"),
    ],
)
def test_misplaced_arguments_are_explained(arguments, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.profile(*arguments)


def test_importing_and_opening_a_run_need_no_torch():
    profile(torch.sin, torch.ones(2), name="light")
    script = """
import sys, workbench as wb
assert not {"torch", "pandas", "plotly"} & set(sys.modules)
sys.modules["torch"] = None
run = wb.load("light")
assert len(wb.runs()) == len(run.graphs) == 1 and run.to_html(run.path / "report.html").exists()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
