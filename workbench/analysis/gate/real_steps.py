"""Checks the real steps of a watched job: their peak and their typical time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from workbench import units
from workbench.analysis import memory
from workbench.analysis.gate.check import Check, Limits, Outcome, Row
from workbench.analysis.observed import peak_bytes, typical_step
from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import OBSERVED, STEP_PHASES, records

_JITTER_US = 500
"""Two processes differ by about this much in a step, however short it is."""


def against_baseline(baseline: AnalyzedRun, run: AnalyzedRun, limits: Limits) -> Iterator[Check]:
    if len(baseline.observed) and len(run.observed):
        yield _more_memory(baseline, run, limits)
        yield _more_time(baseline, run, limits)
    elif len(baseline.observed):
        yield Check("missing", "failed", "No real step is recorded any more.", OBSERVED)
    elif len(run.observed):
        for code in ("memory", "time"):
            yield Check(
                code, "unchecked", f"The baseline has no real steps, so their {code} isn't checked.", OBSERVED
            )


def within_peak(run: AnalyzedRun, most_bytes: int) -> Check:
    """A watched job goes by its real peak, a tuned run by its winner's, and any other run by its highest."""
    rows = records(run.observed if "job" in run.meta else run.sweep if len(run.sweep) else run.totals)
    if "tune" in run.meta:
        rows = [row for row in rows if row["backend"] == run.meta["tune"]["winner"]]
    limit = units.size(most_bytes)
    if (peak := peak_bytes(rows)) is None:
        return Check("max-peak", "failed", f"The peak wasn't measured, so it may be above {limit}.")
    name = next(row.get("backend", OBSERVED) for row in rows if row["peak_bytes"] == peak)
    whose = "the real steps" if "job" in run.meta else name
    message = f"Peak memory of {whose}: {units.size(peak)}, and the limit is {limit}."
    return Check("max-peak", "passed" if peak <= most_bytes else "failed", message, name, most_bytes, peak)


def _more_memory(baseline: AnalyzedRun, run: AnalyzedRun, limits: Limits) -> Check:
    old, new = (peak_bytes(records(each.observed)) for each in (baseline, run))
    if not old or new is None:
        message = "The peak memory of the real steps wasn't measured."
        return Check("memory", "failed" if old else "unchecked", message, OBSERVED)
    growth = units.signed_percent(new / old - 1)
    message = f"Peak memory of the real steps: {units.size(old)} → {units.size(new)} ({growth})."
    if new <= old * (1 + limits.memory):
        return Check("memory", "passed", message, OBSERVED, old, new)
    if top := _most_grown(baseline, run):
        owner = " of ".join(filter(None, [top["category"], top["module"]]))
        message += f" Most growth: {units.size(top['growth_bytes'])} for {owner}."
    return Check("memory", "failed", message, OBSERVED, old, new, top.get("file"), top.get("line"))


def _most_grown(baseline: AnalyzedRun, run: AnalyzedRun) -> Row:
    """Owners are matched by category and module, since an edit moves lines."""
    if not all((each.memory["backend"] == OBSERVED).any() for each in (baseline, run)):
        return {}
    keys = ["category", "module"]
    old, new = (
        memory.alive(memory.timeline(each.memory, OBSERVED)).fillna({"module": ""})
        for each in (baseline, run)
    )
    before, after = (table.groupby(keys)["size_bytes"].sum() for table in (old, new))
    growth = after.sub(before, fill_value=0).nlargest(1).rename("growth_bytes").reset_index()
    return next(iter(records(growth.merge(new, on=keys))), {})


def _more_time(baseline: AnalyzedRun, run: AnalyzedRun, limits: Limits) -> Check:
    before, after = (typical_step(records(each.observed)) for each in (baseline, run))
    assert before is not None and after is not None
    old, new = before.wall_us, after.wall_us
    growth = units.signed_percent(new / old - 1)
    message = f"Time of the real step: {units.duration(old)} → {units.duration(new)} ({growth})."

    def result(outcome: Outcome, remark: str = "") -> Check:
        return Check("time", outcome, f"{message} {remark}".rstrip(), OBSERVED, old, new)

    machines = {(each.meta["device_name"], each.meta["threads"]) for each in (baseline, run)}
    if caveat := before.caveat or after.caveat:
        return result("unchecked", f"One run has no typical step: {caveat}. Record more steps.")
    if len(machines) > 1 and not limits.absolute_time:
        return result(
            "unchecked", "The devices or thread counts differ. Pass --absolute-time to compare anyway."
        )
    if new <= old * (1 + limits.time):
        return result("passed")
    # The spread of a few steps says little, so the margin is wider the fewer there are.
    margin = 1 + 1 / min(len(before.rows), len(after.rows))
    slow_before = np.quantile([row["wall_us"] for row in before.rows], 0.75)
    fast_after = np.quantile([row["wall_us"] for row in after.rows], 0.25)
    if fast_after <= slow_before * (1 + limits.time) * margin + _JITTER_US:
        return result("unchecked", "This is an increase, but the steps are too few or too noisy to be sure.")
    phase = max(STEP_PHASES, key=lambda name: after.phases_us[name] - before.phases_us[name])
    return result(
        "failed", f"Most growth: {phase}, {units.change(after.phases_us[phase] - before.phases_us[phase])}."
    )
