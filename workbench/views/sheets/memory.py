"""Tables of memory use and of the costs of nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis import memory
from workbench.analysis.rollup import with_places
from workbench.analysis.run import AnalyzedRun
from workbench.diagnostics.source_lines import with_slashes
from workbench.record.memory_history import CATEGORIES
from workbench.record.schema import records
from workbench.views.sheets.columns import PLACE, Column, Row, Sheet, count, place, size, time, words


def peaks(run: AnalyzedRun) -> Sheet:
    """Each timeline's peak, by category."""
    rows = []
    for (backend, source, device), events in run.memory.groupby(["backend", "source", "device"], sort=False):
        parts: dict[Any, Any] = memory.alive(events).groupby("category")["size_bytes"].sum().to_dict()
        title = device if "imported" in run.meta else f"{backend}, {source}"
        reserved = events["reserved_bytes"].dropna()
        peak = {
            "peak": events["allocated_bytes"].max(),
            "reserved": reserved.max() if len(reserved) else None,
        }
        rows.append({"title": title, **peak, **parts})
    columns = [words("Memory", "title"), size("Peak", "peak"), size("Most reserved", "reserved")]
    return Sheet.of([*columns, *(size(category.capitalize(), category) for category in CATEGORIES)], rows)


def optimizers(run: AnalyzedRun) -> Sheet:
    """The size of each optimizer's state, compared with AdamW's for the same parameters."""

    def share(row: Row) -> str:
        return (
            f"{row['state_bytes'] / row['adamw_state_bytes']:.0%}"
            if row["adamw_state_bytes"]
            else units.MISSING
        )

    rows = records(run.optimizers)
    columns = [
        *([count("Rank", "rank_id")] if any(row["rank_id"] for row in rows) else []),
        words("Optimizer", "optimizer"),
        count("Tensors", "parameters"),
        count("Elements", "elements"),
        size("Parameters", "parameter_bytes"),
        size("State", "state_bytes"),
        size("AdamW's state", "adamw_state_bytes"),
        Column("Relative to AdamW", share),
    ]
    return Sheet.of(columns, rows)


def owner_columns() -> list[Column]:
    def callers(row: Row) -> str:
        frames = (frame.rpartition("/")[2] for frame in with_slashes(row.get("frames") or "").splitlines())
        return units.shortened(
            " ← ".join(frame for frame in frames if not frame.startswith("module.py:")), 200
        )

    # A snapshot has stacks but no categories. In other runs, `frames` identifies what DDP or FSDP allocated.
    source = Column(
        "Source", lambda row: place(row) or (callers(row) if row["category"] else "not recorded"), False
    )
    stack = Column("Stack", lambda row: "" if row["category"] else callers(row), False)
    return [words("Category", "category"), words("Module", "module"), source, stack]


def owners(run: AnalyzedRun, most: int, title: str = "Size") -> Sheet:
    table = (
        run.alive_at_peak(memory.real_backend(run.rank().memory)).head(most)
        if len(run.memory)
        else pd.DataFrame()
    )
    return Sheet.of([size(title, "size_bytes"), count("Blocks", "blocks"), *owner_columns()], records(table))


def diff_owners(table: pd.DataFrame) -> Sheet:
    change = Column("Change", lambda row: "+−"[row["delta_bytes"] < 0] + units.size(abs(row["delta_bytes"])))
    columns = [*owner_columns(), size("Before", "size_bytes_a"), size("After", "size_bytes_b"), change]
    return Sheet.of(columns, records(table[table["delta_bytes"] != 0]))


def segments(run: AnalyzedRun) -> Sheet:
    sums = dict.fromkeys(("reserved_bytes", "allocated_bytes", "requested_bytes", "free_bytes"), "sum")
    groups = run.segments.groupby(["device", "pool"], dropna=False)
    table = groups.agg({**sums, "largest_free_bytes": "max", "stream": "count"})
    table.loc[groups["free_bytes"].count() < table["stream"], ["free_bytes", "largest_free_bytes"]] = None
    sizes = (
        size(name.removesuffix("_bytes").replace("_", " ").capitalize(), name)
        for name in (*sums, "largest_free_bytes")
    )
    return Sheet.of(
        [words("Device", "device"), words("Pool", "pool"), count("Segments", "stream"), *sizes],
        records(table.reset_index()),
    )


def modules(run: AnalyzedRun, most: int) -> Sheet:
    """The costliest modules, in the model's order."""
    name = Column("Module", lambda row: row["module"] or "(all)", numeric=False)
    return _costs([name], _costliest(run, run.rollup(), most).sort_index())


def nodes(run: AnalyzedRun, most: int) -> Sheet:
    """The costliest nodes, from the highest cost down."""
    columns = [words("Node", "node"), words("Module", "module"), PLACE]
    return _costs(columns, _costliest(run, with_places(run.rollup("node"), run.nodes), most))


def _costliest(run: AnalyzedRun, table: pd.DataFrame, most: int) -> pd.DataFrame:
    table = table if run.nodes["fwd_out_bytes"].notna().any() else table[:0]
    measures = ["fwd_us", "bwd_us"] if table["fwd_us"].notna().any() else ["counted_flops"]
    return table.loc[table[measures].sum(axis=1).nlargest(most).index]


def _costs(leading: list[Column], table: pd.DataFrame) -> Sheet:
    def rate(title: str, name: str, show: Callable[[float], str]) -> Column:
        def text(row: Row) -> str:
            share = "" if row[f"{name}_share"] is None else f" ({row[f'{name}_share']:.0%})"
            return units.MISSING if row[f"{name}_per_s"] is None else f"{show(row[f'{name}_per_s'])}/s{share}"

        return Column(title, text, value=lambda row: row[f"{name}_per_s"])

    columns = [
        *leading,
        time("Forward", "fwd_us"),
        time("Backward", "bwd_us"),
        Column("FLOPs", _flops, value=lambda row: row["counted_flops"]),
        rate("Compute (of limit)", "flops", units.flops),
        rate("Traffic (of limit)", "bytes", units.size),
        size("Saved inputs", "fwd_in_bytes"),
        size("Saved inside", "fwd_tmp_bytes"),
        words("FLOPs leave out", "missing_flops"),
    ]
    return Sheet.of(columns, records(table))


def _flops(row: Row) -> str:
    if row["missing_flops"] is None:
        return units.flops(row["counted_flops"])
    return f"≥{units.flops(row['counted_flops'])}" if row["counted_flops"] else "unknown"
