"""``diff`` and ``compare``, from whatever names their runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from workbench.analysis.comparison import Comparison
from workbench.analysis.diff import Diff, between, within
from workbench.errors import OptionError
from workbench.importers.snapshot import import_snapshot, is_pickle
from workbench.importers.trace_run import import_trace
from workbench.record.files import as_path
from workbench.record.run import Run
from workbench.record.store import StorePath, load

RunLike = Run | str | os.PathLike[str]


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
        return between(find(a, store), find(b, store), names)
    if len(names) not in (0, 2):
        raise OptionError(f"A diff within one run takes two backends, not {len(names)}.")
    return within(find(a, store), *(names or (None, None)))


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


def import_file(path: Path, *, name: str | None = None, store: StorePath = None) -> Run:
    """A trace or a memory snapshot, told by content."""
    return (import_snapshot if is_pickle(path) else import_trace)(path, name=name, store=store)
