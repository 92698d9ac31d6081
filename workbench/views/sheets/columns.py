"""`Sheet`, and its columns, each of which formats a row of data as one cell of text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench import units
from workbench.record import places

Row = Mapping[str, Any]
LONGEST_NAME = 160


@dataclass(frozen=True)
class Column:
    title: str
    text: Callable[[Row], str]
    numeric: bool = True
    value: Callable[[Row], float | None] | None = None
    """Returns the number that the column is sorted by."""


@dataclass(frozen=True)
class Sheet:
    columns: list[Column]
    rows: list[list[str]]
    records: list[dict[str, Any]]

    @classmethod
    def of(cls, columns: list[Column], rows: list[dict[str, Any]]) -> Sheet:
        """Formats `rows`, and leaves out the columns that would be empty."""
        kept = [
            column for column in columns if any(column.text(row) not in ("", units.MISSING) for row in rows)
        ]
        return cls(kept, [[column.text(row) for column in kept] for row in rows], rows)


def words(title: str, name: str) -> Column:
    return Column(title, lambda row: row[name] or "", numeric=False)


def amount(title: str, name: str, show: Callable[[Any], str]) -> Column:
    return Column(title, lambda row: show(row.get(name)), value=lambda row: row.get(name))


def count(title: str, name: str) -> Column:
    return amount(title, name, lambda value: units.MISSING if value is None else f"{value:,}")


def time(title: str, name: str) -> Column:
    return amount(title, name, units.duration)


def size(title: str, name: str) -> Column:
    return amount(title, name, units.size)


def result_of(row: Row) -> str:
    return str(row["verdict"] or ("no baseline" if row["status"] == "ok" else row["status"]))


def place(row: Row) -> str:
    """A row's `file:line`, or its cell and line. A path is cut to two parts, so that it fits in a table."""
    return places.written(row["file"], row["line"]) if row["file"] else ""


RATIO = Column(
    "Ratio (95%)",
    lambda row: units.ratio(row["ratio"], row["ratio_low"], row["ratio_high"]),
    value=lambda row: row["ratio"],
)
RESULT = Column("Verdict", result_of, numeric=False)
COMPILE = amount("Compile", "compile_s", units.seconds)
PLACE = Column("Source", place, numeric=False)
NAME = Column("Name", lambda row: units.shortened(row["name"] or "", LONGEST_NAME), numeric=False)
