"""Says how to export a ``.nsys-rep``, whose format only Nsight Systems can read."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from workbench.errors import WorkbenchError
from workbench.importers.files import is_compressed
from workbench.importers.kinds import REPORT_SUFFIXES
from workbench.record.store import StorePath


def refuse(files: Sequence[Path], origin: Path, *, name: str, store: StorePath) -> NoReturn:
    """Takes the arguments of an importer. The error has a line with a command for each file."""
    try:
        commands = "\n".join(_command(file.absolute()) for file in files)
    except OSError as error:
        raise WorkbenchError(f"Can't import {origin}: {error.strerror}.") from error
    what, how = "is a report", "Export it, and then import the .sqlite file"
    if len(files) > 1:
        what, how = f"holds {len(files):,} reports", "Export them, and then import the folder again"
    raise WorkbenchError(
        f"Can't import {origin}: it {what} of Nsight Systems, which only Nsight can read. {how}:\n{commands}"
    )


def _command(report: Path) -> str:
    if is_compressed(report):
        return f"Unpack {report.name}, and run: {_export(Path('REPORT.nsys-rep'))}"
    if report.suffix in REPORT_SUFFIXES:
        return _export(report)
    renamed = report.with_name(f"{report.name}.nsys-rep")  # nsys tells the format by the name.
    return f"{shlex.join(['cp', str(report), str(renamed)])} && {_export(renamed)}"


def _export(report: Path) -> str:
    output = report.with_suffix(".sqlite")
    return shlex.join(["nsys", "export", "--type", "sqlite", "--output", str(output), str(report)])
