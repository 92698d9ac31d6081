"""Builds a table that shows several runs side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import time_column
from workbench.errors import OptionError
from workbench.record.schema import records

_METRICS = ["items_per_s", "peak_bytes", "compile_s", "ratio", "ratio_low", "ratio_high", "verdict"]


class ComparisonTable:
    """`table` has a row for each run and backend. For a distributed run, it has the rows of one rank."""

    def __init__(self, runs: Sequence[AnalyzedRun]) -> None:
        if not runs:
            raise OptionError("A comparison needs at least one run.")
        self.runs = list({run.path: run for run in runs}.values())
        names = Counter(run.name for run in self.runs)
        self.labels = [run.name if names[run.name] == 1 else _full_name(run) for run in self.runs]
        self.table = pd.concat(map(_rows, self.runs, self.labels), ignore_index=True)

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(map(repr, self.labels))}>"


def _full_name(run: AnalyzedRun) -> str:
    """Adds the id and the rank, because the ranks of a run share their name and id."""
    rank = f", rank {run.meta['rank_id']}" if "rank_id" in run.meta else ""
    return f"{run.name} ({run.id}{rank})"


def _rows(run: AnalyzedRun, label: str) -> pd.DataFrame:
    totals = run.rank().totals.drop_duplicates("backend")
    # A backend gets a time only if its results were correct.
    times_us = [row[time_column(row)] if row["status"] == "ok" else None for row in records(totals)]
    time_us = pd.Series(times_us, totals.index, "float64")
    rows = totals.assign(run=label, id=run.id, device=run.meta.get("device"), time_us=time_us)
    return rows[["run", "id", "device", "backend", "status", "error", "basis", "time_us", *_METRICS]]
