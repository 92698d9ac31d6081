"""Imports files that other tools wrote."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

from workbench import units
from workbench.api.run import Run
from workbench.errors import OptionError, WorkbenchError
from workbench.importers import archives, kinds
from workbench.importers.kinds import Group, Kind
from workbench.options import Options
from workbench.record.store import StorePath

_SUFFIXES = re.compile(
    r"(\.pt)?(\.trace)?(\.(json|log|sqlite3?|pickle|pkl))?(\.tar)?(\.(gz|tgz|zstd?|bz2|xz|zip))?$",
    re.IGNORECASE,
)


def import_trace(path: str | os.PathLike[str], *, name: str | None = None, store: StorePath = None) -> Run:
    """Stores a PyTorch profiler trace, or an SQLite export of Nsight Systems, as a run.

    A folder holds one file for each rank. Files may be compressed, and a folder may be an archive.

    >>> run = import_trace("worker0.pt.trace.json.gz")
    >>> run.ops.head()
    """
    return _import_as("import_trace", ("trace", "nsight", "nsys-rep"), path, name, store)


def import_compile_log(path: str | os.PathLike[str], name: str | None = None, store: StorePath = None) -> Run:
    """Stores the log that torch wrote under ``TORCH_TRACE`` as a run. A folder holds one log for each rank.

    >>> run = import_compile_log("logs/")
    >>> run.recompiles[["function", "summary", "compile_s"]]
    """
    return _import_as("import_compile_log", ("compile-log",), path, name, store)


def import_snapshot(path: str | os.PathLike[str], *, name: str | None = None, store: StorePath = None) -> Run:
    """Stores a snapshot of CUDA's caching allocator as a run. Nothing in the pickle is executed.

    >>> import_snapshot("oom.pickle").alive_at_peak()
    """
    return _import_as("import_snapshot", ("snapshot", "pickle"), path, name, store)


def import_file(path: Path, *, name: str | None = None, store: StorePath = None) -> Run:
    """Imports what makes one run, of any known kind."""
    return _import_as("This", get_args(Kind), path, name, store)


def import_all(path: Path, name: str | None, store: StorePath) -> Iterator[Run | WorkbenchError | str]:
    """Imports each group of files in a job's folder. An error in one doesn't stop the others.

    Yields each run or error, and then a note about the files that were left out, if there are any.
    """
    with _groups(path, name, store, "trace") as (groups, others, root):
        if len(groups) == 1:
            yield _stored(groups[0], name or _name_of(path), store)
        for group in groups if len(groups) > 1 else ():
            place = group.origin.relative_to(root).parts
            parts = [name or _name_of(path), *place[:-1], *(_name_of(Path(part)) for part in place[-1:])]
            is_shared = not place or sum(other.origin == group.origin for other in groups) > 1
            try:
                yield _stored(
                    group, units.printable("-".join([*parts, *([group.kind] if is_shared else [])])), store
                )
            except WorkbenchError as error:
                yield WorkbenchError(str(error).replace(str(root), str(path)))
        if others:
            names = [units.printable(file.relative_to(root)) for file in others]
            yield f"Left out, as of no known kind: {units.listed(names, 300)}"


def _import_as(
    function: str, wanted: tuple[Kind, ...], path: str | os.PathLike[str], name: str | None, store: StorePath
) -> Run:
    """A file of no known kind goes to the importer of the first kind, which says what is wrong with it."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"{function} needs the path of a file or folder, not {type(path).__name__}.")
    path = Path(path).expanduser()
    with _groups(path, name, store, wanted[0]) as (groups, _, root):
        fitting = [group for group in groups if group.kind in wanted]
        if len(fitting) > 1 and all(group.kind == "nsys-rep" for group in fitting):
            fitting = [Group("nsys-rep", [group.origin for group in fitting], root)]
        at_the_top = [group for group in fitting if group.origin == root]
        if len(chosen := at_the_top or fitting) == 1:
            return _stored(chosen[0], name or _name_of(path), store)
        if chosen:
            raise WorkbenchError(
                f"Can't import {path} as one run: it holds the files of {len(chosen)}. Name one file or "
                "subfolder, or use `workbench import`, which stores them all."
            )
        what, other = kinds.DESCRIPTIONS[groups[0].kind]
        raise WorkbenchError(f"Can't import {path} with {function}: it holds {what}. Use {other}.")


@contextlib.contextmanager
def _groups(
    path: Path, name: str | None, store: StorePath, default: Kind
) -> Iterator[tuple[list[Group], list[Path], Path]]:
    """Also gives the files that are in no group, and the path under which all of them are."""
    Options(name=name, store=store)
    with archives.unpacked(path) as root:
        if not root.is_dir():
            yield [Group(kinds.kind_of(root) or default, [root], root)], [], root
            return
        groups, others = kinds.groups_in(root)
        yield (groups, others, root) if groups else ([Group(default, others, root)], [], root)


def _stored(group: Group, name: str, store: StorePath) -> Run:
    return Run(_importer_of(group.kind)(group.files, group.origin, name=name, store=store))


def _importer_of(kind: Kind) -> Callable[..., Path]:
    """Loads only the importer that is needed, because loading them all takes a tenth of a second."""
    if kind == "trace":
        from workbench.importers.chrome_trace import importer as chrome_trace

        return chrome_trace.import_files
    if kind == "compile-log":
        from workbench.importers.compile_log import importer as compile_log

        return compile_log.import_files
    if kind == "nsight":
        from workbench.importers.nsight import importer as nsight

        return nsight.import_files
    if kind == "nsys-rep":
        from workbench.importers.nsight import reports

        return reports.refuse
    from workbench.importers.memory_snapshot import importer as memory_snapshot

    return memory_snapshot.import_files


def _name_of(path: Path) -> str:
    return units.printable(_SUFFIXES.sub("", path.resolve().name)).strip() or "imported"
