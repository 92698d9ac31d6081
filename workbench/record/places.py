"""Writes a place in the user's code, for tables, figures and messages alike."""

from __future__ import annotations

import re
from pathlib import PurePath

from workbench.record import cells

_UNLABELLED_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input-")
FRAME = re.compile(r"(.+?)\((\d{1,9})\): (.*)", re.DOTALL)
"""How torch's profiler writes a Python frame's file, line and function: ``model.py(12): forward``."""


def written(file: str, line: int | str | None, *, parts: int | None = 2) -> str:
    """Gives ``models/gpt.py:12``, or ``In [4], line 3`` for a cell. `parts` is how much of a path to keep."""
    if isinstance(line, int):
        file, line = cells.as_shown(file, line)
    return f"{file}, line {line}" if cells.LABEL.fullmatch(file) else f"{short_path(file, parts)}:{line}"


def short_path(file: str, parts: int | None = 2) -> str:
    if parts is None:
        return file
    return "notebook cell" if _UNLABELLED_CELL.search(file) else str(PurePath(*PurePath(file).parts[-parts:]))
