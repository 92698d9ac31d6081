"""Checks a benchmark at each point of its sweep, and a tuned run by its winner."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from workbench.analysis.gate import costs
from workbench.analysis.gate.check import BAD_STATUSES, Check, Limits, Row
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.regions import point_name
from workbench.analysis.variants.results import Point, VariantResults


def against_baseline(baseline: AnalyzedRun, run: AnalyzedRun, limits: Limits) -> Iterator[Check]:
    before, after = VariantResults.of(baseline), VariantResults.of(run)
    found = list(
        _of_winners(baseline, run, limits) if after.tune else _of_points(baseline, run, before, after, limits)
    )
    yield from found
    if not after.tune and all(check.code != "status" for check in found):
        yield Check("status", "passed", "No new mismatch or failure.")


def _of_winners(baseline: AnalyzedRun, run: AnalyzedRun, limits: Limits) -> Iterator[Check]:
    """Which other candidates a search gets to depends on its budget, so they aren't compared."""
    before, after = (VariantResults.of(each).winner for each in (baseline, run))
    if before is None:
        yield Check("missing", "unchecked", "The baseline's search has no winner.")
    elif after is None:
        yield Check("missing", "failed", "The search has no winner any more.")
    else:
        yield from costs.more_memory(baseline, run, before, after, limits, name="the winner")
        if limits.absolute_time or (before["verdict"], after["verdict"]) != ("baseline", "baseline"):
            yield from costs.more_time(baseline, run, before, after, limits, name="the winner")


def _of_points(
    baseline: AnalyzedRun, run: AnalyzedRun, before: VariantResults, after: VariantResults, limits: Limits
) -> Iterator[Check]:
    new_points = after.points or [Point({}, after.totals)]
    for old in before.points or [Point({}, before.totals)]:
        new = next((point for point in new_points if point.values == old.values), None)
        where = f"At {point_name(old.values)}: " if old.values else ""
        if new is None:
            yield Check("missing", "failed", f"{where}The run doesn't measure this size any more.")
            continue
        has_timelines = all((each.benchmark["point"] or {}) == old.values for each in (before, after))
        for check in _of_rows(baseline, run, old.rows, new.rows, limits, has_timelines=has_timelines):
            yield dataclasses.replace(check, message=where + check.message)


def _of_rows(
    baseline: AnalyzedRun,
    run: AnalyzedRun,
    old: Mapping[str, Row],
    new: Mapping[str, Row],
    limits: Limits,
    *,
    has_timelines: bool,
) -> Iterator[Check]:
    for label in {**old, **new}:
        before, after = old.get(label), new.get(label)
        if after and (status := after["status"]) in BAD_STATUSES:
            if not before or before["status"] != status:
                yield Check(
                    "status", "failed", f"{label} has a new status, {status}: {after['error']}", label
                )
        elif before and before["status"] == "ok":
            if not after or after["status"] != "ok":
                yield Check("missing", "failed", f"{label} isn't measured any more.", label)
                continue
            memory = costs.more_memory(baseline, run, before, after, limits, has_timelines=has_timelines)
            found = [*memory, *costs.more_time(baseline, run, before, after, limits)]
            yield from (dataclasses.replace(check, backend=label) for check in found)
