import pytest
import torch

import workbench as wb
from tests.models import Tower, distorting, line_of, profile
from tests.traces import imported, span, step
from workbench.analysis.gate import checks
from workbench.analysis.gate.check import Limits

LIMITS = Limits(time=0.1, memory=0.02)
NO_TIME = Limits(time=float("inf"), memory=0.02)


def failures(baseline, run, limits=NO_TIME):
    return [check for check in checks(baseline, run, limits) if check.outcome == "failed"]


def captured(fn, *lengths):
    torch.compiler.reset()
    compiled = torch.compile(fn, backend="eager", dynamic=False)
    with wb.capture(backends=()) as recording:
        for length in lengths:
            compiled(torch.ones(length))
    return recording.run


def test_only_a_new_break_fails_and_not_one_that_moved_and_was_reworded():
    def before(x):
        print(end="")
        return x.sin()

    def moved(x):
        y = x.cos()
        print("", end="")
        return y.sin()

    def worse(x):
        print(end="")
        return x * x.sum().item()

    baseline = captured(before, 2)
    assert failures(baseline, captured(moved, 2)) == []
    (failure,) = failures(baseline, captured(worse, 2))
    assert (failure.code, failure.line) == ("graph-break", line_of(worse, "item()"))


def test_more_recompiles_fail_and_other_sizes_dont():
    def double(x):
        return x * 2

    baseline = captured(double, 2, 3)
    assert failures(baseline, captured(double, 5, 7)) == failures(baseline, captured(double, 2)) == []
    (failure,) = failures(baseline, captured(double, 2, 3, 4, 5))
    assert "double has 2 new recompiles: the shape of `x` changed" in failure.message
    assert [check.code for check in failures(baseline, captured(double))] == ["graphs", "missing"]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    backends = {"eager": None, "mine": distorting(torch.clone)}
    return profile(
        Tower(), torch.ones(8, 4), backends=backends, memory=True, store=tmp_path_factory.mktemp("s")
    )


def test_a_new_mismatch_or_a_lost_backend_fails_and_a_known_mismatch_doesnt(baseline):
    wrong = profile(Tower(), torch.ones(8, 4), backends={"eager": None, "mine": distorting(torch.neg)})
    (failure,) = failures(baseline, wrong)
    assert (failure.backend, failure.line) == ("mine", line_of(Tower.forward, "stem"))
    assert "mismatch, in stem and 5 more" in failure.message
    assert failures(wrong, wrong) == []
    alone = profile(Tower(), torch.ones(8, 4), backends=("eager",))
    assert [check.code for check in failures(baseline, alone)] == ["missing"]


def test_more_memory_fails_and_its_owner_is_named(baseline):
    larger = profile(Tower(), torch.ones(800, 4), backends={"eager": None, "mine": "eager"}, memory=True)
    failure = failures(baseline, larger)[0]
    assert (failure.code, failure.after) == ("memory", larger.totals.peak_bytes[0])
    assert "Most growth" in failure.message and failure.file.endswith("models.py")
    assert failures(baseline, larger, Limits(time=float("inf"), memory=1000)) == []


def timed(run, eager_us, ratio, spread):
    """Returns the run as if its step and its head's forward had this ratio."""
    run = wb.Run(run.path)
    run.totals = run.totals.assign(
        step_us=[eager_us, eager_us * ratio],
        ratio=[1, ratio],
        ratio_low=[1, ratio - spread],
        ratio_high=[1, ratio + spread],
    )
    is_head = (run.timings.subgraph == run.subgraphs.subgraph.iloc[-1]) & (run.timings.phase == "forward")
    run.timings = run.timings.assign(ratio=is_head.map({True: ratio, False: 1.0}))
    return run


@pytest.mark.parametrize(
    ("after", "by_ratio", "by_time"),
    [
        ((300, 0.5, 0.01), "passed", "failed"),  # a slower machine
        ((100, 0.54, 0.01), "passed", "passed"),
        ((50, 0.6, 0.01), "failed", "passed"),
        ((100, 0.6, 0.2), "unchecked", "failed"),
    ],
)
def test_time_is_judged_by_each_runs_own_ratio_unless_told_otherwise(baseline, after, by_ratio, by_time):
    runs = timed(baseline, 100, 0.5, 0.01), timed(baseline, *after)
    worst = checks(*runs, LIMITS)[0]
    assert (worst.outcome, "Most growth: head, forward" in worst.message) == (by_ratio, by_ratio == "failed")
    assert checks(*runs, Limits(0.1, 0.02, absolute_time=True))[0].outcome == by_time


def test_runs_that_cant_be_compared_are_refused_and_an_incomplete_one_fails(baseline, tmp_path):
    trace = imported(tmp_path, [step(1, 0, 100), span("aten::mm", 1, 5)])
    with pytest.raises(wb.WorkbenchError, match="is a profile, and the run is a trace"):
        checks(baseline, trace, LIMITS)
    with pytest.raises(wb.WorkbenchError, match=r"Nothing .* --absolute-time"):
        checks(trace, trace, LIMITS)
    killed = wb.Run(baseline.path)
    killed.meta = {**killed.meta, "status": "incomplete"}
    assert [check.code for check in failures(baseline, killed)] == ["incomplete"]
    with pytest.raises(wb.WorkbenchError, match=r"baseline .* is incomplete"):
        checks(killed, baseline, LIMITS)


def test_each_rank_is_checked(request):
    run = wb.load("two ranks", request.config.rootpath / "tests" / "record" / "format_2")
    found = checks(run, run, LIMITS)
    assert [(check.rank_id, check.outcome) for check in found if check.code == "time"] == [
        (0, "passed"),
        (1, "passed"),
    ]
