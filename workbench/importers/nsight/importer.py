"""Stores exports of Nsight Systems as a run, in which each process that used a GPU is a rank.

Each such process is first written as a Chrome trace. The importer of profiler traces does the rest.
"""

from __future__ import annotations

import dataclasses
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.importers import limits, rank_names
from workbench.importers.chrome_trace import importer as chrome_trace
from workbench.importers.chrome_trace.parser import NotATraceError, Trace, read_trace
from workbench.importers.files import plain_file
from workbench.importers.limits import UnreadableError
from workbench.importers.nsight import database
from workbench.importers.nsight.columns import with_nsight_columns
from workbench.importers.nsight.conversion import Conversion
from workbench.importers.nsight.export import Export
from workbench.importers.nsight.findings import Recording
from workbench.record.files import compressing
from workbench.record.store import StorePath, locate, require_writable


@dataclass(frozen=True)
class _Part:
    """One process of an export, or an export that can't be read."""

    export: Path
    trace: Path
    error: str | None = None
    pid: int = 0
    step_names: frozenset[str] = frozenset()
    unclosed: int = 0
    host_only: int = 0
    """The export's processes that used no GPU. Only its first part counts them."""


def import_files(files: Sequence[Path], origin: Path, *, name: str, store: StorePath) -> Path:
    """Returns the run's folder. `origin` is the only file, or the folder that holds the files."""
    require_writable(locate(store))
    with tempfile.TemporaryDirectory() as scratch:
        parts = [part for n, file in enumerate(files) for part in _parts(file, Path(scratch, str(n)))]
        if all(part.error for part in parts):
            raise WorkbenchError(parts[0].error)
        reader = _Reader(parts)
        traces = [part.trace for part in parts]
        is_alone = len(parts) == 1 and files[0] == origin
        return chrome_trace.import_files(
            traces,
            traces[0] if is_alone else origin,
            name=name,
            store=store,
            read=reader.read,
            revise=reader.recording.revise,
            names=_names_of(parts),
        )


def _names_of(parts: Sequence[_Part]) -> dict[Path, str]:
    """A trace is named after its export, and after its process if the export has several."""
    counts = Counter(part.export for part in parts)
    names = rank_names.names_of(list(counts))
    return {
        part.trace: names[part.export] + (f" (process {part.pid})" if counts[part.export] > 1 else "")
        for part in parts
    }


def _parts(file: Path, folder: Path) -> list[_Part]:
    try:
        folder.mkdir()
        with plain_file(file) as plain, database.opened(plain) as opened:
            return list(_converted(Export(opened), file, folder))
    except OSError as error:
        raise WorkbenchError(f"Can't import {file}: {error.strerror or error}.") from error
    except UnreadableError as error:
        (empty := folder / file.name).write_bytes(b"")
        return [_Part(file, empty, error=f"Can't import {file}: {error}")]


def _converted(export: Export, file: Path, folder: Path) -> Iterator[_Part]:
    size_bytes = 0
    for number, process in enumerate(export.processes):
        trace, conversion = folder / f"{number}.json.gz", Conversion(export, process)
        with compressing(trace) as out:
            for chunk in conversion.chunks():
                limits.check_size(size_bytes := size_bytes + len(chunk), stored_bytes=0)
                out.write(chunk)
        yield _Part(
            file,
            trace,
            pid=process.pid,
            step_names=frozenset(step.name for step in conversion.ranges.steps),
            unclosed=conversion.ranges.unclosed,
            host_only=0 if number else export.host_only,
        )


class _Reader:
    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts = {part.trace: part for part in parts}
        whole = [part for part in parts if part.error is None]
        numbered = whole if len({part.export for part in whole}) < len(whole) else []
        self._ranks = {part.trace: rank_id for rank_id, part in enumerate(numbered)}
        self.recording = Recording(
            pids=[part.pid for part in numbered],
            host_only=sum(part.host_only for part in whole),
            unclosed=sum(part.unclosed for part in whole),
        )

    def read(self, path: Path, keep: Callable[[bytes], object]) -> Trace:
        part = self._parts[path]
        if part.error is not None:
            raise NotATraceError(part.error)
        try:
            trace = read_trace(path, keep)
        except NotATraceError as error:
            raise WorkbenchError(str(error).replace(str(path), str(part.export))) from None
        if path in self._ranks:
            trace.metadata["distributedInfo"] = {"rank": self._ranks[path]}
        self.recording.add(events := with_nsight_columns(trace.events, part.step_names))
        return dataclasses.replace(trace, events=events)
