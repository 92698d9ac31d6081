"""The tables of a diff."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis.diff import DiffTables, sides
from workbench.analysis.diff.causes import worth_showing
from workbench.analysis.diff.changes import magnitudes_us
from workbench.record.schema import records
from workbench.views.sheets.columns import (
    LONGEST_NAME,
    NAME,
    PLACE,
    Column,
    Row,
    Sheet,
    amount,
    count,
    place,
    time,
    words,
)

_SHOWN: dict[str, Callable[[Any], str]] = {
    "us": units.duration,
    "bytes": units.size,
    "count": lambda value: units.MISSING if value is None else f"{value:,.0f}",
}


def summary(diff: DiffTables) -> Sheet:
    def change(row: Row) -> str:
        if not row["delta"]:
            return units.MISSING if row["delta"] is None else "0"
        return ("+" if row["delta"] > 0 else "−") + _SHOWN[row["unit"]](abs(row["delta"]))

    def measure(row: Row) -> str:
        is_of_graphs = row["measure"] == "step time" and all(side.times_graphs for side in sides(diff))
        return "unsplit graphs" if is_of_graphs else str(row["measure"])

    columns = [
        Column("Measure", measure, numeric=False),
        Column(diff.a, lambda row: _SHOWN[row["unit"]](row["a"])),
        Column(diff.b, lambda row: _SHOWN[row["unit"]](row["b"])),
        Column("Change", change),
    ]
    return Sheet.of(columns, [row for row in records(diff.summary) if row["a"] or row["b"]])


def _changes(table: pd.DataFrame, leading: list[Column], measure: str) -> Sheet:
    per_step = table["delta_per_step_us"].notna().all()
    delta = "delta_per_step_us" if per_step else "delta_us"
    columns = [
        *leading,
        Column("Calls", lambda row: f"{row['calls_a']:,} → {row['calls_b']:,}"),
        time("Before", f"{measure}_a"),
        time("After", f"{measure}_b"),
        amount("Per step" if per_step else "Change", delta, units.change),
    ]
    return Sheet.of(columns, records(table))


def ops(table: pd.DataFrame, most: int) -> Sheet:
    table = table[table["kind"] != "python"].head(most)
    status = Column("Status", lambda row: "" if row["change"] == "changed" else row["change"], numeric=False)
    return _changes(table, [words("Kind", "kind"), NAME, status], "total_us")


def nodes(table: pd.DataFrame) -> Sheet:
    def where(row: Row) -> str:
        return "\n".join(filter(None, [f"{row['module'] or row['subgraph']}, {row['phase']}", place(row)]))

    def listed(title: str, name: str) -> Column:
        return Column(title, lambda row: units.listed((row[name] or "").split(", "), LONGEST_NAME), False)

    names = Column("Nodes", lambda row: units.listed((row["nodes"] or "(none)").split(","), 50), False)
    columns = [
        Column("Where", where, numeric=False),
        names,
        listed("Was", "ops_a"),
        listed("Became", "ops_b"),
    ]
    return _changes(table, columns, "time_us")


def causes(table: pd.DataFrame) -> Sheet:
    def where(row: Row) -> str:
        if row["nodes"] is None:
            return ""
        places = f", {row['places']} places" if row["places"] > 1 else ""
        return "\n".join(
            filter(None, [f"{row['module'] or row['subgraph']}, {row['phase']}{places}", place(row)])
        )

    def margin(row: Row) -> str:
        return "unknown" if row["margin_us"] is None else f"±{units.duration(row['margin_us'])}"

    columns = [
        amount("Change", "delta_us", units.change),
        Column("What happened", lambda row: row["description"].replace("`", ""), numeric=False),
        Column("Where", where, numeric=False),
        Column("Margin", margin, value=lambda row: row["margin_us"]),
        time("Before", "time_us_a"),
        time("After", "time_us_b"),
    ]
    return Sheet.of(columns, records(table))


def largest(diff: DiffTables, most: int) -> Sheet:
    """The ranked causes, and then the changes whose spread is unknown."""
    return causes(worth_showing(diff.causes).head(most))


def modules(table: pd.DataFrame) -> Sheet:
    return _changes(
        table, [Column("Module", lambda row: row["module"] or "(no single module)", False)], "time_us"
    )


def calls(table: pd.DataFrame, most: int) -> Sheet:
    """The calls that changed most, with their callers."""
    chosen, needed_depth = set(magnitudes_us(table).nlargest(most).index), 0
    for position, depth in zip(table.index[::-1], table["depth"][::-1], strict=True):
        if position in chosen or depth < needed_depth:
            chosen.add(position)
            needed_depth = depth
    name = Column("Call", lambda row: "· " * min(row["depth"], 24) + units.shortened(row["name"], 100), False)
    return _changes(table.loc[sorted(chosen)], [name], "total_us")


def breaks(table: pd.DataFrame) -> Sheet:
    columns = [PLACE, words("Code", "code"), words("Reason", "reason")]
    return Sheet.of([*columns, count("Hits before", "hits_a"), count("Hits after", "hits_b")], records(table))


def recompiles(table: pd.DataFrame) -> Sheet:
    columns = [words("Function", "function"), words("Guard", "guard")]
    return Sheet.of([*columns, count("Before", "times_a"), count("After", "times_b")], records(table))


def environment(diff: DiffTables) -> Sheet:
    def side(title: str, name: str) -> Column:
        return Column(title, lambda row: "unset" if row[name] is None else str(row[name]), numeric=False)

    return Sheet.of(
        [words("Setting", "setting"), side(diff.a, "a"), side(diff.b, "b")], records(diff.environment)
    )
