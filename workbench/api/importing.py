"""Imports files that other tools wrote."""

from __future__ import annotations

import os
from pathlib import Path

from workbench.api.run import Run
from workbench.importers.chrome_trace import importer as chrome_trace
from workbench.importers.memory_snapshot import importer as memory_snapshot
from workbench.record.store import StorePath


def import_trace(path: str | os.PathLike[str], *, name: str | None = None, store: StorePath = None) -> Run:
    """Stores a PyTorch profiler trace, plain or gzip, as a run. A folder holds one trace for each rank.

    >>> run = import_trace("worker0.pt.trace.json.gz")
    >>> run.ops.head()
    """
    return Run(chrome_trace.import_trace(path, name=name, store=store))


def import_snapshot(path: str | os.PathLike[str], *, name: str | None = None, store: StorePath = None) -> Run:
    """Stores a snapshot of CUDA's caching allocator as a run. Nothing in the pickle is executed.

    >>> import_snapshot("oom.pickle").alive_at_peak()
    """
    return Run(memory_snapshot.import_snapshot(path, name=name, store=store))


def import_file(path: Path, *, name: str | None = None, store: StorePath = None) -> Run:
    """Imports a file of any known format, which is recognised by its content."""
    return (import_snapshot if memory_snapshot.is_pickle(path) else import_trace)(
        path, name=name, store=store
    )
