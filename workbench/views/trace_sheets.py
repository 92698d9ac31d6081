"""Traces and their diffs as text, ready to read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench import units
from workbench.analysis.diff.changes import magnitudes_us
from workbench.analysis.operators import costliest
from workbench.analysis.steps import whole_steps
from workbench.record.run import Run
from workbench.record.schema import records
from workbench.views.sheets import PLACE, Column, Row, Sheet, amount, count, place, time, words

if TYPE_CHECKING:
    from workbench.analysis.diff import Diff

_LONGEST_NAME = 160
_SHOWN: dict[str, Callable[[Any], str]] = {
    "us": units.duration,
    "bytes": units.size,
    "count": lambda value: units.MISSING if value is None else f"{value:,.0f}",
}


def _name(title: str, name: str) -> Column:
    return Column(title, lambda row: units.shortened(row[name] or "", _LONGEST_NAME), numeric=False)


def _rank(table: pd.DataFrame) -> list[Column]:
    return [count("Rank", "rank_id")] * (table["rank_id"].nunique() > 1)


def steps(run: Run) -> Sheet:
    """Of an imported trace: the means for each rank and GPU."""
    table = whole_steps(run.steps) if "imported" in run.meta else run.steps[:0]
    times = {
        "Step" if table["step"].notna().any() else "Trace": "duration_us",
        "Data loading": "data_loading_us",
        "Compute": "compute_us",
        "Communication": "communication_us",
        "Copies": "copy_us",
        "Overlap": "overlap_us",
        "Idle": "idle_us",
    }
    means = table.groupby(["rank_id", "device"])[list(times.values())].mean().reset_index()
    columns = [
        *_rank(table),
        words("Device", "device"),
        *(time(title, name) for title, name in times.items()),
    ]
    return Sheet.of(columns, records(means))


def ops(run: Run, most: int, backend: str | None = None) -> Sheet:
    """A backend's costliest operators and kernels, over all steps and ranks. By default the first's."""
    columns = [
        words("Kind", "kind"),
        _name("Name", "name"),
        count("Calls", "calls"),
        time("Self", "self_us"),
        time("Total", "total_us"),
        time("Launched on the GPU", "device_us"),
    ]
    return Sheet.of(columns, records(costliest(run.ops, most, backend)))


def diff_summary(diff: Diff) -> Sheet:
    def change(row: Row) -> str:
        if not row["delta"]:
            return units.MISSING if row["delta"] is None else "0"
        return ("+" if row["delta"] > 0 else "−") + _SHOWN[row["unit"]](abs(row["delta"]))

    columns = [
        words("Measure", "measure"),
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


def diff_ops(table: pd.DataFrame, most: int) -> Sheet:
    table = table[table["kind"] != "python"].head(most)
    fate = Column("Is", lambda row: "" if row["change"] == "changed" else row["change"], numeric=False)
    return _changes(table, [words("Kind", "kind"), _name("Name", "name"), fate], "total_us")


def diff_nodes(table: pd.DataFrame) -> Sheet:
    def where(row: Row) -> str:
        return "\n".join(filter(None, [f"{row['module'] or row['subgraph']}, {row['phase']}", place(row)]))

    def calls(title: str, name: str) -> Column:
        return Column(title, lambda row: units.listed((row[name] or "").split(", "), _LONGEST_NAME), False)

    nodes = Column("Nodes", lambda row: units.listed((row["nodes"] or "(none)").split(","), 50), False)
    columns = [Column("Where", where, numeric=False), nodes, calls("Was", "ops_a"), calls("Became", "ops_b")]
    return _changes(table, columns, "time_us")


def diff_modules(table: pd.DataFrame) -> Sheet:
    return _changes(
        table, [Column("Module", lambda row: row["module"] or "(no one module)", False)], "time_us"
    )


def diff_calls(table: pd.DataFrame, most: int) -> Sheet:
    """The places that changed most, with their callers."""
    chosen, needed_depth = set(magnitudes_us(table).nlargest(most).index), 0
    for position, depth in zip(table.index[::-1], table["depth"][::-1], strict=True):
        if position in chosen or depth < needed_depth:
            chosen.add(position)
            needed_depth = depth
    name = Column("Call", lambda row: "· " * min(row["depth"], 24) + units.shortened(row["name"], 100), False)
    return _changes(table.loc[sorted(chosen)], [name], "total_us")


def diff_breaks(table: pd.DataFrame) -> Sheet:
    columns = [PLACE, words("Code", "code"), words("Reason", "reason")]
    return Sheet.of([*columns, count("Hits before", "hits_a"), count("Hits after", "hits_b")], records(table))


def diff_recompiles(table: pd.DataFrame) -> Sheet:
    columns = [words("Function", "function"), words("Guard", "guard")]
    return Sheet.of([*columns, count("Before", "times_a"), count("After", "times_b")], records(table))


def diff_environment(diff: Diff) -> Sheet:
    def side(title: str, name: str) -> Column:
        return Column(title, lambda row: "unset" if row[name] is None else str(row[name]), numeric=False)

    return Sheet.of(
        [words("Setting", "setting"), side(diff.a, "a"), side(diff.b, "b")], records(diff.environment)
    )
