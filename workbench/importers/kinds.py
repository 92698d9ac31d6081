"""Tells a file's kind by its content, and sorts the files of a job's folder into the runs that they make."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from workbench.errors import WorkbenchError
from workbench.importers import files, limits
from workbench.record import folder as layout

Kind = Literal["trace", "nsight", "nsys-rep", "compile-log", "snapshot", "pickle"]
_KINDS: dict[Kind, re.Pattern[bytes]] = {
    "nsight": re.compile(rb"\ASQLite format 3\0"),
    "nsys-rep": re.compile(rb"\ANVIDIA Tegra Profiler Report"),
    "snapshot": re.compile(rb"\A\x80.{0,4096}?(?:segments|device_traces|total_size)", re.DOTALL),
    "pickle": re.compile(rb"\A\x80"),
    "compile-log": re.compile(rb"[VIWEC]\d{4} [\d:.]{8,18} +\d{1,20} [^\s\]]{1,500}:\d{1,9}\] \{\""),
    "trace": re.compile(rb'\A\s*[\[{].*?"(?:traceEvents"|ph"\s*:)', re.DOTALL),
}
DESCRIPTIONS: dict[Kind, tuple[str, str]] = {
    "trace": ("a profiler trace", "wb.import_trace"),
    "nsight": ("an SQLite database", "wb.import_trace if it is an export of Nsight Systems"),
    "nsys-rep": ("a report of Nsight Systems", "wb.import_trace, which says how to export it"),
    "compile-log": ("a compile log", "wb.import_compile_log"),
    "snapshot": ("a memory snapshot", "wb.import_snapshot"),
    "pickle": ("a pickle", "wb.import_snapshot if it is a memory snapshot"),
}
"""What each kind is called, and what reads it."""
REPORT_SUFFIXES = (".nsys-rep", ".qdrep")
_HEAD_CHUNKS = 2**20 // files.CHUNK_BYTES
_OF_ONE_RANK = re.compile(r"(?:(?:local_?)?rank|node|worker|host)[-_ ]?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Group:
    """The files that make one run. `origin` is their folder, or the only file."""

    kind: Kind
    files: list[Path]
    origin: Path


def kind_of(path: Path) -> Kind | None:
    """It is None for a file of another kind, and for one that can't be read."""
    if path.suffix in REPORT_SUFFIXES:
        return "nsys-rep"
    try:
        head = b"".join(itertools.islice(files.utf8_chunks(path, lambda why: None), _HEAD_CHUNKS))
    except (OSError, limits.UnreadableError):
        return None
    # An export that is empty or has lost its header is still for Nsight's importer to refuse.
    by_name: Kind | None = "nsight" if path.suffix == ".sqlite" else None
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(head)), by_name)


def files_in(folder: Path) -> list[Path]:
    """In natural order. Hidden files and the workbench's own runs are left out."""

    def refuse(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise WorkbenchError(f"Can't import {folder}: {error.strerror}.") from error

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [
            name for name in folders if not (files.is_hidden(name) or _is_a_run(Path(parent, name)))
        ]
        found += (
            path for name in names if not files.is_hidden(name) if (path := Path(parent, name)).is_file()
        )
        if len(found) > limits.FILES:
            too_many = limits.exceeded(f"it holds more than {limits.FILES:,} files")
            raise WorkbenchError(f"Can't import {folder}: {too_many}")
    if not found:
        raise WorkbenchError(f"Can't import {folder}: the folder holds no files.")
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _is_a_run(folder: Path) -> bool:
    has_tables = any(os.path.isdir(folder / name) for name in ("tables", "ranks"))  # noqa: PTH112
    return has_tables and (folder / layout.MANIFEST).is_file()


def groups_in(folder: Path) -> tuple[list[Group], list[Path]]:
    """Gives the groups, and the files that are in none.

    Files of one kind in one folder are the ranks of one run, as are those in folders such as ``rank0`` and
    ``rank1``. Each snapshot is a run of its own.
    """
    by_place: dict[tuple[Kind, Path], list[Path]] = defaultdict(list)
    kinds = {file: kind_of(file) for file in files_in(folder)}
    others = []
    for file, kind in kinds.items():
        if kind is None or kind == "pickle":
            others.append(file)
        elif kind in ("snapshot", "nsys-rep"):
            # A report needs no error of its own if its export is beside it.
            if kind == "snapshot" or kinds.get(file.with_suffix(".sqlite")) != "nsight":
                by_place[kind, file].append(file)
        else:
            inner = (
                part for part in file.parent.relative_to(folder).parts if not _OF_ONE_RANK.fullmatch(part)
            )
            by_place[kind, folder.joinpath(*inner)].append(file)
    # An empty or unreadable file beside traces may be a rank's, so the run's findings must name it.
    for file in list(others):
        if (beside := by_place.get(("trace", file.parent))) and (len(by_place) == 1 or ".json" in file.name):
            beside.append(file)
            others.remove(file)
    return [Group(kind, found, origin) for (kind, origin), found in by_place.items()], others
