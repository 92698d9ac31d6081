"""Turns a place in a notebook's cell into the one that the editor shows, such as line 3 of ``In [4]``.

IPython compiles each cell under a temporary file name, after it has dropped the blank lines at the top and
rewritten the magics. Only the process that ran the cell can undo that, so it is done when a run is stored.
"""

from __future__ import annotations

import linecache
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench import units

if TYPE_CHECKING:
    import pandas as pd

LABEL = re.compile(r"In \[\d+\]")
"""What the column `file` holds for a cell."""
PLACE_COLUMNS = (("file", "line"), ("caller_file", "caller_line"))
_IN_FX_CODE = re.compile(r"(?<=# File: )(.*?):(\d+)(?= in )")
_holders: dict[str, tuple[str, int]] = {}


@dataclass(frozen=True)
class _Cell:
    label: str
    typed: list[str]
    lines: dict[int, int]
    """The editor's number for each line of the code that IPython compiled."""


def note_expression(file: str, holder: str, line: int) -> None:
    """Records that `file` is the expression of a line magic, which stands on that line of `holder`."""
    _holders[file] = holder, line


def number_of(file: str) -> int | None:
    """The execution count that IPython has noted for the file, if the file is a cell of this process."""
    named = (shell := _shell()) and shell.compile.format_code_name(file)
    digits = named and re.search(r"\d+", named[1])
    return int(digits[0]) if digits else None


def as_shown(file: str, line: int) -> tuple[str, int]:
    """Gives the cell's label and the editor's line. A place that isn't in a cell stays as it is."""
    cell = _cell_of(file)
    return (file, line) if cell is None else (cell.label, cell.lines.get(line, line))


def unnumbered(file: str) -> str:
    """Makes all cells one file, for comparing runs: a cell gets another number each time that it is run."""
    return "In" if LABEL.fullmatch(file) else file


def in_table(table: pd.DataFrame) -> pd.DataFrame:
    """Applies `as_shown` to each place in a table. The table `sources` also gets its lines as typed."""
    if _shell() is None:
        return table
    for files, lines in (pair for pair in PLACE_COLUMNS if set(pair) <= set(table)):
        for file in table[files].dropna().unique():
            if (cell := _cell_of(file)) is None:
                continue
            table, rows = table.astype({files: object}), (table[files] == file).to_numpy(bool, na_value=False)
            shown = table.loc[rows, lines].replace(cell.lines)
            table.loc[rows, files], table.loc[rows, lines] = cell.label, shown
            if "text" in table:
                table.loc[rows, "text"] = [units.printable("".join(cell.typed[n - 1 : n])) for n in shown]
                table = table.drop_duplicates([files, lines], ignore_index=True)
    return table


def in_row(row: dict[str, Any]) -> dict[str, Any]:
    for file, line in PLACE_COLUMNS:
        if row.get(file) and row.get(line):
            row = {**row, **dict(zip((file, line), as_shown(row[file], row[line]), strict=True))}
    return row


def in_code(text: str) -> str:
    """Applies `as_shown` to the places that FX code quotes."""
    if _shell() is None:
        return text
    return _IN_FX_CODE.sub(lambda place: "{}:{}".format(*as_shown(place[1], int(place[2]))), text)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(getattr(shell, "compile", None), "format_code_name") else None


def _cell_of(file: str) -> _Cell | None:
    compiled = [line.rstrip() for line in linecache.getlines(file)] if number_of(file) is not None else []
    if file in _holders:
        holder, line = _holders[file]
        cell = _cell_of(holder)
        own = range(1, len(compiled) + 1)
        return cell and _Cell(cell.label, cell.typed, dict.fromkeys(own, cell.lines.get(line, line)))
    if not compiled or (noted := number_of(file)) is None:
        return None
    history = _shell().history_manager
    # The body of a magic such as %%capture is compiled when the count has already gone up.
    for number in (n for n in (noted, noted - 1) if 0 < n < len(history.input_hist_raw)):
        typed = history.input_hist_raw[number].splitlines()
        if (start := _start_of(compiled, typed, history.input_hist_parsed[number])) is not None:
            return _Cell(f"In [{number}]", typed, _line_numbers(compiled, typed, start))
    return None


def _start_of(compiled: list[str], typed: list[str], whole: str) -> int | None:
    """Finds the index in `typed` at which the code starts: at the top, or after a cell magic's own line."""
    start, code = _first_filled(typed), whole
    while code.split() != "\n".join(compiled).split():
        if start >= len(typed) or not typed[start].lstrip().startswith("%%"):
            return None
        start = _first_filled(typed, start + 1)
        code = _shell().input_transformer_manager.transform_cell("\n".join(typed[start:]))
    return start


def _first_filled(lines: list[str], start: int = 0) -> int:
    return next((n for n in range(start, len(lines)) if lines[n].strip()), len(lines))


def _line_numbers(compiled: list[str], typed: list[str], position: int) -> dict[int, int]:
    first = _first_filled(compiled)
    numbers = dict.fromkeys(range(1, first + 1), position + 1)
    for index in range(first, len(compiled)):
        numbers[index + 1] = position + 1
        # IPython joins the lines of a magic or a shell command that is continued with backslashes.
        is_joined = not compiled[index].endswith("\\")
        while is_joined and position < len(typed) and typed[position].endswith("\\"):
            position += 1
        position += 1
    return numbers
