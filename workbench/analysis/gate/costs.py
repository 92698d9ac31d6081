"""Checks whether a run takes more memory or time than an earlier one, and finds where it grew."""

from __future__ import annotations

from collections.abc import Iterator

from workbench import units
from workbench.analysis.diff import DiffTables, sides_between
from workbench.analysis.gate.check import Check, Limits, Row
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import time_column, weighted_timings
from workbench.record.run import is_profiled
from workbench.record.schema import records


def _growth(before: float, after: float) -> str:
    return units.signed_percent(after / before - 1)


def more_memory(
    baseline: AnalyzedRun,
    run: AnalyzedRun,
    before: Row,
    after: Row,
    limits: Limits,
    *,
    name: str | None = None,
    has_timelines: bool = True,
) -> Iterator[Check]:
    """Without `has_timelines`, the runs' timelines are of another size than these rows."""
    name, old, new = name or before["backend"], before["peak_bytes"], after["peak_bytes"]
    if not old or new is None:
        if old or is_profiled(run):
            yield Check(
                "memory", "failed" if old else "unchecked", f"The peak memory of {name} wasn't measured."
            )
        return
    message = f"Peak memory of {name}: {units.size(old)} → {units.size(new)} ({_growth(old, new)})."
    if new <= old * (1 + limits.memory):
        yield Check("memory", "passed", message, name, old, new)
        return
    owners = DiffTables(*sides_between(baseline, run, (before["backend"], after["backend"]))).memory
    top = next(iter(records(owners[owners["delta_bytes"] > 0])), {}) if has_timelines else {}
    if top:
        owner = " of ".join(filter(None, [top["category"], top["module"]])) or "this line"
        message += f" Most growth: {units.size(top['delta_bytes'])} for {owner}."
    yield Check("memory", "failed", message, name, old, new, top.get("file"), top.get("line"))


def more_time(
    baseline: AnalyzedRun,
    run: AnalyzedRun,
    before: Row,
    after: Row,
    limits: Limits,
    *,
    name: str | None = None,
) -> Iterator[Check]:
    name, column = name or before["backend"], time_column(before)
    if before[column] is None:
        return
    first = run.meta["backends"][0]
    if after[column] is None:
        yield Check("time", "failed", f"The time of {name} wasn't measured.")
        return
    if limits.absolute_time:
        old, new = before[column], after[column]
        message = f"Time of {name}: {units.duration(old)} → {units.duration(new)} ({_growth(old, new)})."
        is_worse = new > old * (1 + limits.time)
    elif name == first and len(run.meta["backends"]) > 1:
        return
    elif name == first or first != baseline.meta["backends"][0] or None in (before["ratio"], after["ratio"]):
        why = (
            "the runs have no ratios to a common baseline backend. Pass --absolute-time to compare the "
            "times themselves"
        )
        yield Check("time", "unchecked", f"The time of {name} isn't checked: {why}.")
        return
    else:
        old, new = before["ratio"], after["ratio"]
        ends = (units.ratio(row["ratio"], row["ratio_low"], row["ratio_high"]) for row in (before, after))
        message = f"Time of {name} relative to {first}: {' → '.join(ends)}."
        is_worse = after["ratio_low"] > before["ratio_high"] * (1 + limits.time)
        if not is_worse and new > old * (1 + limits.time):
            yield Check(
                "time",
                "unchecked",
                f"{message} This is an increase, but the timings are too noisy to be sure.",
                name,
                old,
                new,
            )
            return
    subgraph = _most_slowed(baseline, run, name, limits) if is_worse else {}
    message += f" Most growth: {subgraph['label']}, {subgraph['phase']}." if subgraph else ""
    yield Check(
        "time",
        "failed" if is_worse else "passed",
        message,
        name,
        old,
        new,
        subgraph.get("file"),
        subgraph.get("line"),
    )


def _most_slowed(baseline: AnalyzedRun, run: AnalyzedRun, backend: str, limits: Limits) -> Row:
    """Returns the subgraph that lost the most time, judged by its earlier time or its earlier ratio."""
    measure, keys = "median_us" if limits.absolute_time else "ratio", ["label", "phase"]
    old, new = (
        weighted_timings(r.timings[r.timings["backend"] == backend], r.subgraphs) for r in (baseline, run)
    )
    rows = new.merge(old.groupby(keys)[measure].mean().rename("earlier").reset_index(), on=keys)
    excess_us = rows["median_us"] * rows["calls"].astype(float) * (1 - rows["earlier"] / rows[measure])
    return next(iter(records(rows.loc[excess_us[excess_us > 0].nlargest(1).index])), {})
