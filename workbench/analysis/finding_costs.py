"""Gives findings the costs that a run's tables hold, and ranks findings by their costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import pandas as pd

from workbench import units
from workbench.analysis import observed
from workbench.diagnostics.graph_breaks import NOT_COMPILED
from workbench.record.run import StoredRun
from workbench.record.schema import Severity, make_table, records

Row = Mapping[str, Any]
JOB_STEPS = 1000
"""The length of the job over which a cost that is paid once is compared with one that each step pays."""
NOTABLE_SHARE = 0.01
_COSTS = ("cost_us", "cost_once_s", "cost_bytes")


def with_costs(findings: pd.DataFrame, read: Callable[[str], pd.DataFrame]) -> pd.DataFrame:
    """Adds the costs of graph breaks, and those of recompiles in a run that is older than its cost columns.

    `read` returns a table of the same process by its name.
    """
    rows = records(findings)
    if at_breaks := [row for row in rows if row["code"] == "graph-break"]:
        breaks = records(read("breaks"))
        step_count = len(read("observed")) or 1  # A watched job's replay covers all its recorded steps.
        for row in at_breaks:
            cost_us = _break_cost_us(row, breaks)
            row["cost_us"] = None if cost_us is None else cost_us / step_count
    if unknown := [row for row in rows if row["code"] == "recompile" and row["cost_once_s"] is None]:
        recompiles = records(read("recompiles"))
        for row in unknown:
            row["cost_once_s"] = _recompile_cost_s(row, recompiles)
    return make_table("findings", rows)


def _is_at(row: Row, finding: Row) -> bool:
    return bool((row["file"], row["line"]) == (finding["file"], finding["line"]))


def _break_cost_us(finding: Row, breaks: list[dict[str, Any]]) -> float | None:
    """A line may break for several causes, and each has a finding that names it."""
    if NOT_COMPILED in finding["message"]:
        return None
    costs_us = [
        row["cost_us"]
        for row in breaks
        if _is_at(row, finding) and row["cost_us"] is not None and _cause_in_words(row) in finding["message"]
    ]
    return sum(costs_us) if costs_us else None


def _cause_in_words(row: Row) -> str:
    return str(row["reason"].rstrip(".") if row["cause"] in ("other", None) else row["summary"])


def _recompile_cost_s(finding: Row, recompiles: list[dict[str, Any]]) -> float | None:
    """The table doesn't link rows to findings, so the line's rows count only if they give the stated time."""
    rows = [row for row in recompiles if _is_at(row, finding) and row["observed"] is not False]
    lost_s: float = sum(row["compile_s"] or 0 for row in rows)
    return lost_s if lost_s and f": {units.seconds(lost_s)}" in finding["message"] else None


@dataclass(frozen=True)
class Scale:
    """The time and the peak of a step. As shares of these, costs in different units can be compared."""

    step_us: float | None
    peak_bytes: float | None

    @classmethod
    def of(cls, run: StoredRun) -> Scale:
        totals, steps = records(run.totals), records(run.observed)
        typical = observed.typical_step(steps)
        times_us = [
            typical.wall_us if typical else None,
            *(row["step_us"] or row["parts_us"] for row in totals),
        ]
        peaks_bytes = [observed.peak_bytes(steps), *(row["peak_bytes"] for row in totals)]
        return cls(next(filter(None, times_us), None), next(filter(None, peaks_bytes), None))

    def share(self, finding: Row) -> float | None:
        if finding["cost_us"] is not None and self.step_us:
            return float(finding["cost_us"] / self.step_us)
        if finding["cost_once_s"] is not None and self.step_us:
            return float(finding["cost_once_s"] * 1e6 / (JOB_STEPS * self.step_us))
        if finding["cost_bytes"] is not None and self.peak_bytes:
            steps = JOB_STEPS if finding["code"] == "memory-growth" else 1
            return float(finding["cost_bytes"] * steps / self.peak_bytes)
        return None


def ranked(findings: pd.DataFrame, run: StoredRun) -> pd.DataFrame:
    """Sorts by severity, with wrong results first, and then by cost.

    An unknown cost isn't zero: it comes after the costs of at least 1%, and before the smaller ones.
    """
    rows = records(findings)
    has_costs = any(row[name] is not None for row in rows for name in _COSTS)
    scale = Scale.of(run) if has_costs else Scale(None, None)

    def rank(row: Row) -> tuple[float, ...]:
        share = scale.share(row)
        return (
            get_args(Severity).index(row["severity"]),
            row["code"] != "backend-mismatch",
            -(NOTABLE_SHARE if share is None else share),
            *(-(row[name] or 0) for name in _COSTS),  # Without a step to compare with, like costs still rank.
        )

    return make_table("findings", sorted(rows, key=rank))


def describe_cost(finding: Row) -> str:
    """Returns an empty text if the cost is unknown."""
    if finding.get("cost_us") is not None:
        return f"{units.duration(finding['cost_us'])} per step"
    if finding.get("cost_once_s") is not None:
        return f"{units.seconds(finding['cost_once_s'])} in all"
    if finding.get("cost_bytes") is not None:
        return units.size(finding["cost_bytes"]) + (" per step" if finding["code"] == "memory-growth" else "")
    return ""
