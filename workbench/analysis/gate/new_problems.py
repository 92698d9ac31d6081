"""Checks for graph breaks, recompiles and failures that an earlier run didn't have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PurePath

from workbench import units
from workbench.analysis.gate.check import BAD_STATUSES, Check, Row
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import weighted_timings
from workbench.record import cells
from workbench.record.schema import records


def unmatched(old: Sequence[Row], new: Sequence[Row], *keys: Callable[[Row], Hashable]) -> Sequence[Row]:
    """Pairs each old row with one new row, trying the keys in order, and returns the unpaired new rows."""
    for key in keys:
        old, new = _beyond(old, Counter(map(key, new)), key), _beyond(new, Counter(map(key, old)), key)
    return new


def _beyond(rows: Sequence[Row], taken: Counter[Hashable], key: Callable[[Row], Hashable]) -> list[Row]:
    left = []
    for row in rows:
        taken[key(row)] -= 1
        if taken[key(row)] < 0:
            left.append(row)
    return left


def new_breaks(baseline: AnalyzedRun, run: AnalyzedRun) -> Iterator[Check]:
    """A break doesn't count as new if an edit only moved or reworded it, or if it is in another checkout."""
    old, now = records(baseline.breaks), records(run.breaks)
    new = unmatched(
        old,
        now,
        lambda row: (row["reason"], row["code"]),
        lambda row: (row["reason"], cells.unnumbered(PurePath(row["file"] or "").name)),
    )
    for row in new:
        message = f"A graph break is new: {(row['summary'] or row['reason']).rstrip('.')}."
        yield Check("graph-break", "failed", message, None, len(old), len(now), row["file"], row["line"])
    if not new:
        yield Check(
            "graph-break", "passed", f"No new graph break: {len(old)} → {len(now)}.", None, len(old), len(now)
        )


def new_recompiles(baseline: AnalyzedRun, run: AnalyzedRun) -> Iterator[Check]:
    """Guards hold addresses and sizes that vary between runs, so the last resort is to match by function."""
    old, now = records(baseline.recompiles), records(run.recompiles)
    new = unmatched(
        old,
        now,
        lambda row: (row["function"], row["limit_hit"], row["guard"]),
        lambda row: (row["function"], row["limit_hit"], row["cause"]),
        lambda row: (row["function"], row["limit_hit"]),
    )
    alike = Counter(
        (r["function"], r["limit_hit"], r["summary"] or r["guard"], r["file"], r["line"]) for r in new
    )
    for (function, is_limit, why, file, line), count in alike.items():
        what = "now hits the recompile limit" if is_limit else f"has {units.counted(count, 'new recompile')}"
        yield Check("recompile", "failed", f"{function} {what}: {why}.", None, len(old), len(now), file, line)
    if not new:
        yield Check(
            "recompile", "passed", f"No new recompile: {len(old)} → {len(now)}.", None, len(old), len(now)
        )


def new_statuses(baseline: AnalyzedRun, run: AnalyzedRun) -> Iterator[Check]:
    def bad_rows(each: AnalyzedRun) -> list[Row]:
        subgraphs = weighted_timings(each.timings, each.subgraphs).drop_duplicates(
            ["subgraph", "backend", "status"]
        )
        whole = [
            {**row, "label": "the whole step"} for row in records(each.totals) if row["basis"] != "parts"
        ]
        return [row for row in (*records(subgraphs), *whole) if row["status"] in BAD_STATUSES]

    def problem(row: Row) -> Hashable:
        return row["backend"], row["status"]

    new = unmatched(bad_rows(baseline), bad_rows(run), lambda row: (problem(row), row["label"]), problem)
    for key, count in Counter(map(problem, new)).items():
        row = next(row for row in new if problem(row) == key)
        where = f"{row['label']} and {count - 1} more" if count > 1 else row["label"]
        message = f"{row['backend']} has a new status, {row['status']}, in {where}: {row['error']}"
        yield Check("status", "failed", message, row["backend"], file=row.get("file"), line=row.get("line"))
    if not new and run.meta["backends"]:
        yield Check("status", "passed", "No new mismatch or failure.")
