"""What a sentence of the summary consists of, and the facts about a run that several sentences need."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.analysis.ranks import joint_totals
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import weighted_timings
from workbench.record.run import is_distributed, is_profiled, stored_ranks
from workbench.record.schema import CHECKS, records

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Evidence:
    tab: str
    target: Row = field(default_factory=dict)
    """What to select there: any of `subgraph`, `backend`, `op`, `file` and `line`."""
    heading: str | None = None
    """The start of the heading under which it is."""


@dataclass(frozen=True)
class Conclusion:
    topic: str
    text: str
    evidence: Sequence[Evidence] = ()


class Facts:
    def __init__(self, whole: AnalyzedRun, rank: AnalyzedRun) -> None:
        self.whole, self.rank = whole, rank
        self.is_unfinished = is_profiled(whole) and whole.meta["status"] != "complete"
        self.may_go_on = self.is_unfinished and "stopped_by" not in whole.meta
        """Whether the run is still being measured. A run that was killed looks the same."""

    @functools.cached_property
    def totals(self) -> list[dict[str, Any]]:
        """One row for each backend that was to be timed, with the baseline first."""
        if not is_profiled(self.whole):
            return []
        return joint_totals(self.whole) if is_distributed(self.whole) else records(self.whole.totals)

    @functools.cached_property
    def timings(self) -> list[dict[str, Any]]:
        """The timings of `rank`, with their subgraphs' labels and calls."""
        return _timings(self.rank)

    @functools.cached_property
    def all_timings(self) -> list[dict[str, Any]]:
        ranks = stored_ranks(self.whole).values()
        return [row for rank in ranks for row in _timings(rank)] if ranks else self.timings

    @functools.cached_property
    def mismatches(self) -> dict[str, list[Row]]:
        """The rows with wrong results by backend, subgraphs first. One on any rank makes a backend wrong."""
        found: dict[str, list[Row]] = {}
        for row in (*self.all_timings, *records(self.whole.totals)):
            if row["status"] == "mismatch":
                found.setdefault(row["backend"], []).append(row)
        return found

    def checked_rows(self, backend: str) -> list[Row]:
        """The backend's rows that passed a check or went without one, on all ranks."""
        rows = (*self.all_timings, *records(self.whole.totals))
        return [row for row in rows if row["backend"] == backend and row["status"] == "ok"]

    def weakest_check(self, backend: str) -> str:
        return min(
            (row["check"] or "unchecked" for row in self.checked_rows(backend)),
            key=CHECKS.index,
            default="unchecked",
        )

    def finished(self, backend: str) -> list[Row]:
        """The backend's timings of those subgraphs in which every phase is `ok`."""
        rows = [row for row in self.timings if row["backend"] == backend]
        lacking = {row["subgraph"] for row in rows if row["status"] != "ok"}
        return [row for row in rows if row["subgraph"] not in lacking]

    def coverage(self, rows: Iterable[Row]) -> str:
        """Says which share of the subgraphs the rows cover, as in "3 of 14 subgraphs"."""
        count, whole = len({row["subgraph"] for row in rows}), len(self.rank.subgraphs)
        if count == whole:
            return "the one subgraph" if whole == 1 else f"all {whole:,} subgraphs"
        return f"{count:,} of {whole:,} subgraphs"


def _timings(run: AnalyzedRun) -> list[dict[str, Any]]:
    return records(weighted_timings(run.timings, run.subgraphs)) if len(run.timings) else []


def percent(share: float) -> str:
    """Never rounds a part to nothing or to the whole."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def line_of(row: Row) -> dict[str, Any]:
    return {"file": row["file"], "line": row["line"]} if row["file"] and row["line"] else {}
