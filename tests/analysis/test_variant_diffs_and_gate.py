"""Diffs, comparisons and ``workbench check`` on benchmarks, sweeps and tuned runs."""

import pytest

import workbench as wb
from tests.made_up_variants import (
    AS_IT_STANDS,
    FAST_TRACE,
    FROZEN,
    MIB,
    SLOW_TRACE,
    benchmarked,
    crossing,
    row,
    swept,
    tuned,
    without_time,
)
from workbench.analysis.gate import checks
from workbench.analysis.gate.check import Limits

LIMITS = Limits(time=0.1, memory=0.1)


def messages(diff):
    return dict(zip(diff.findings.code, diff.findings.message, strict=True))


def failures(before, after, limits=LIMITS):
    return [check.message for check in checks(before, after, limits) if check.outcome == "failed"]


def test_two_variants_are_diffed_by_operator_and_judged_by_their_paired_rounds(store):
    rows = {"plain": row(), "fused": row(0.5, peak_bytes=60 * MIB)}
    diff = benchmarked(store, rows, traces={"plain": SLOW_TRACE, "fused": FAST_TRACE}).diff()
    ranked = diff.causes.dropna(subset="rank")
    assert diff.paired and list(ranked.name) == ["aten::gelu"]
    assert ranked.delta_us.iloc[0] == pytest.approx(-451, abs=1)
    summary = diff.summary.set_index("measure")
    assert summary.delta["step time"] == -500 and summary.delta["peak memory"] == -40 * MIB
    assert "graphs" not in summary.index and diff.memory.delta_bytes.sum() == -40 * MIB
    assert "500 µs under fused and 1.00 ms under plain" in messages(diff)["step-time"]
    assert "no-nodes" not in messages(diff)


def test_two_benchmarks_are_diffed_unpaired_and_their_points_are_told_apart(store):
    a, b = (
        swept(store, {"batch": [batch]}, crossing, traces={"fused": trace})
        for batch, trace in ((32, SLOW_TRACE), (64, FAST_TRACE))
    )
    diff = wb.diff(a, b)
    assert not diff.paired and diff.causes.name.iloc[0] == "aten::gelu"
    assert diff.environment.to_numpy().tolist() == [["sweep.batch", 32, 64]]


def test_a_tuned_run_is_diffed_by_its_winner_and_never_by_times_from_other_rounds(store):
    run, other = (tuned(store, traces={AS_IT_STANDS: SLOW_TRACE, FROZEN: FAST_TRACE}) for _ in range(2))
    assert (run.diff().a, run.diff().b) == (AS_IT_STANDS, FROZEN)
    assert wb.diff(run, other).b.endswith(f"({FROZEN})")
    lucky = run.diff(AS_IT_STANDS, "lucky")
    assert lucky.paired and lucky.summary.set_index("measure").delta.isna()["step time"]
    assert "a ratio of 0.40" in (verdict := messages(lucky)["step-time"]) and " ms" not in verdict
    assert not run.diff(FROZEN, "lucky").paired


def test_the_gate_checks_every_point_of_a_sweep(store):
    def slower(batch):
        rows = crossing(batch)
        return rows | ({"fused": row(2.0, peak_bytes=1.5 * MIB)} if batch == 1 else {})

    def crashing(batch):
        return crossing(batch) | ({"fused": without_time("oom")} if batch == 4 else {})

    values = {"batch": [1, 4, 64]}
    before = swept(store, values, crossing)
    assert failures(before, swept(store, values, crossing)) == []
    assert failures(before, swept(store, values, slower)) == [
        "At batch 1: Time of fused relative to plain: 1.25 (1.24–1.26) → 2.00 (1.98–2.02)."
    ]
    assert failures(before, swept(store, values, crashing)) == [
        "At batch 4: fused has a new status, oom: an error"
    ]
    assert failures(before, swept(store, {"batch": [1, 4]}, crossing)) == [
        "At batch 64: The run doesn't measure this size any more."
    ]
    assert "graph-break" not in {check.code for check in checks(before, before, LIMITS)}


def test_the_gate_checks_only_the_winners_of_tuned_runs(store):
    before = tuned(store)
    other = {AS_IT_STANDS: row(), "another": row(0.5, peak_bytes=80 * MIB)}
    assert failures(before, tuned(store, other, winner="another")) == []
    assert len(failures(before, tuned(store, other, winner=AS_IT_STANDS))) == 2
    assert failures(before, tuned(store, winner=None)) == ["The search has no winner any more."]
    assert failures(None, before, Limits(0.1, 0.1, most_peak_bytes=85 * MIB)) == []
    with pytest.raises(wb.WorkbenchError, match="is a tuned run, and the run is a benchmark"):
        checks(before, benchmarked(store, other), LIMITS)
