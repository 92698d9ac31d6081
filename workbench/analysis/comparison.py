"""Several runs side by side."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from workbench.analysis.totals import time_column
from workbench.errors import OptionError
from workbench.record.run import Run
from workbench.record.schema import records

if TYPE_CHECKING:
    from workbench.views.widget import Workbench

_FIGURES = ["items_per_s", "peak_bytes", "compile_s", "ratio", "ratio_low", "ratio_high", "verdict"]


class Comparison:
    """`table` has a row for each run and backend. Of a distributed run, it has one rank's.

    >>> wb.compare(["bert", "gpt2"]).table.pivot(index="run", columns="backend", values="time_us")
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        if not runs:
            raise OptionError("A comparison needs at least one run.")
        self.runs = list({run.path: run for run in runs}.values())
        names = Counter(run.name for run in self.runs)
        self.labels = [run.name if names[run.name] == 1 else _full_name(run) for run in self.runs]
        self.table = pd.concat(map(_rows, self.runs, self.labels), ignore_index=True)

    def show(self) -> Workbench:
        from workbench.views.widget import widget_of

        return widget_of(self)

    def to_html(self, path: str | os.PathLike[str], source: bool = True) -> Path:
        """Writes a report that works offline, and holds each run's own."""
        from workbench.views.report import write_report

        return write_report(self, Path(path), source=source)

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(map(repr, self.labels))}>"

    def _repr_html_(self) -> str:
        from workbench.views.summary import summary_html

        return summary_html(self)

    def _ipython_display_(self) -> None:
        self.show()._ipython_display_()


def _full_name(run: Run) -> str:
    """The ranks of a run share its name and its id."""
    rank = f", rank {run.meta['rank_id']}" if "rank_id" in run.meta else ""
    return f"{run.name} ({run.id}{rank})"


def _rows(run: Run, label: str) -> pd.DataFrame:
    totals = run.rank().totals.drop_duplicates("backend")
    # Fast and wrong is not faster.
    times_us = [row[time_column(row)] if row["status"] == "ok" else None for row in records(totals)]
    time_us = pd.Series(times_us, totals.index, "float64")
    rows = totals.assign(run=label, id=run.id, device=run.meta.get("device"), time_us=time_us)
    return rows[["run", "id", "device", "backend", "status", "error", "basis", "time_us", *_FIGURES]]
