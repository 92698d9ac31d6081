"""Diffs of two runs or backends, and comparisons of several runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import pandas as pd

from workbench.analysis.comparison import ComparisonTable
from workbench.analysis.diff import DiffTables, sides_between, sides_within
from workbench.api.display import Displayed
from workbench.api.importing import import_file
from workbench.api.run import Run
from workbench.api.store import load
from workbench.errors import OptionError
from workbench.record.files import as_path
from workbench.record.store import StorePath

if TYPE_CHECKING:
    from workbench.views.subjects import Subject
    from workbench.views.widget import Workbench

RunLike = Run | str | os.PathLike[str]


class _Reported(Displayed):
    def show(self) -> Workbench:
        """The views, as a widget. It is the same one that displaying this object shows."""
        from workbench.views.widget import widget_of

        return widget_of(cast("Subject", self))

    def to_html(self, path: str | os.PathLike[str], source: bool = True) -> Path:
        """Writes a report that works offline. With `source=False` it holds no code and no paths."""
        from workbench.views.report import write_report

        return write_report(cast("Subject", self), Path(path), source=source)


class Diff(DiffTables, _Reported):
    """What changed from side `a` to side `b`. Its tables are DataFrames, with the largest change first.

    >>> diff = run.diff("eager", "inductor")
    >>> diff.nodes[["ops_a", "ops_b", "line", "delta_us"]]
    >>> diff.to_html("diff.html")
    """


class Comparison(ComparisonTable, _Reported):
    """Several runs side by side. `table` has a row for each run and backend.

    >>> wb.compare(["bert", "gpt2"]).table.pivot(index="run", columns="backend", values="time_us")
    """


def diff(
    a: RunLike, b: RunLike | None = None, *, backends: str | Sequence[str] = (), store: StorePath = None
) -> Diff:
    """What changed from `a` to `b`: each a run, a run's name or id, or a file, which is then imported.

    `backends` names one for both runs, or one for each; the default is the last that they share. Without
    `b`, it names two backends or ranks of `a`.

    >>> diff("before", "after").ops
    """
    names = (
        tuple(name.strip() for name in backends.split(",")) if isinstance(backends, str) else tuple(backends)
    )
    if b is not None:
        return Diff(*sides_between(find(a, store), find(b, store), names))
    if len(names) not in (0, 2):
        raise OptionError(f"A diff within one run takes two backends, not {len(names)}.")
    return Diff(*sides_within(find(a, store), *(names or (None, None))))


def compare(runs: Iterable[RunLike], *, store: StorePath = None) -> Comparison:
    """Several runs side by side: each a run, a run's name or id, or a file, which is then imported.

    >>> compare(["bert", "gpt2"]).to_html("models.html")
    """
    if isinstance(runs, Run | str | os.PathLike) or not isinstance(runs, Iterable):
        raise OptionError(f"compare takes a list of runs, not {type(runs).__name__}.")
    # A frame is some rows of wb.runs().
    return Comparison([find(run, store) for run in (runs["id"] if isinstance(runs, pd.DataFrame) else runs)])


def find(run: RunLike, store: StorePath) -> Run:
    if isinstance(run, Run):
        return run
    if not isinstance(run, str | os.PathLike):
        raise OptionError(f"Expected a run, a run's name or a trace's path, not {type(run).__name__}.")
    try:
        return load(run, store)
    except OptionError:
        if not os.path.exists(as_path(run)):  # noqa: PTH110
            raise
    return import_file(as_path(run), store=store)
