"""Reports a compiled peak of memory that is well above eager's, with the lines whose tensors hold it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis import memory
from workbench.analysis.speedup.explanation import compiled_rows
from workbench.record import places
from workbench.record.memory_history import ACTIVATIONS
from workbench.record.schema import Finding, records

Row = Mapping[str, Any]
_LEAST_FACTOR, _LEAST_BYTES = 1.2, 2**20
_MOST_HOLDERS, _LEAST_OF_THE_EXCESS = 3, 0.1
_IN_PLACE = re.compile(
    r"(.*\.)?(\w*[a-z\d]_(\.\w+)?|i(add|sub|mul|truediv|floordiv|pow|mod|and|or|xor)|setitem)"
)
_OWNER = ["category", "file", "line"]


def compiled_peak_findings(tables: Mapping[str, pd.DataFrame], meta: Row) -> Iterator[Finding]:
    """`tables` has `totals`, `memory` and `nodes`."""
    for row in compiled_rows(tables["totals"], meta):
        eager = records(tables["totals"])[0]
        if not (row["peak_bytes"] and eager["peak_bytes"]):
            continue
        excess_bytes, factor = (
            row["peak_bytes"] - eager["peak_bytes"],
            row["peak_bytes"] / eager["peak_bytes"],
        )
        if factor < _LEAST_FACTOR or excess_bytes < _LEAST_BYTES:
            continue
        message = (
            f"The peak of memory is {units.size(row['peak_bytes'])} under {row['backend']}, which is "
            f"{factor:.1f}× the {units.size(eager['peak_bytes'])} under {eager['backend']}."
        )
        holders = _holders(tables["memory"], eager["backend"], row["backend"], excess_bytes)
        if holders:
            message += f" These tensors are alive at that peak: {'; '.join(map(_describe, holders))}."
        else:
            why = "" if meta["options"].get("memory", True) else ", because the run has memory=False"
            message += f" What holds it is unknown{why}."
        writer = next((each for each in holders if _is_functionalized(tables, eager["backend"], each)), None)
        first = writer or next((each for each in holders if each["file"]), {})
        fix = _fix(holders, is_in_place=writer is not None)
        place = first.get("file"), first.get("line")
        yield Finding("compiled-peak", "warning", message, fix, *place, cost_bytes=excess_bytes)


def _holders(table: pd.DataFrame, eager: str, compiled: str, excess_bytes: float) -> list[dict[str, Any]]:
    """The owners that hold more at the compiled peak than at eager's, with the largest difference first."""
    table = table[table["source"] == "measured"]
    if not {eager, compiled} <= set(table["backend"]):
        return []
    before, after = (
        records(
            memory.alive(memory.timeline(table, backend))
            .groupby(_OWNER, dropna=False)[["size_bytes", "blocks"]]
            .sum()
            .reset_index()
        )
        for backend in (eager, compiled)
    )
    eager_bytes = {tuple(map(row.get, _OWNER)): row["size_bytes"] for row in before}
    rows = [{**row, "eager_bytes": eager_bytes.get(tuple(map(row.get, _OWNER)), 0)} for row in after]
    rows.sort(key=lambda row: row["eager_bytes"] - row["size_bytes"])
    least_bytes = min(_LEAST_OF_THE_EXCESS * excess_bytes, rows[0]["size_bytes"] - rows[0]["eager_bytes"])
    return [
        row for row in rows[:_MOST_HOLDERS] if row["size_bytes"] - row["eager_bytes"] >= max(least_bytes, 1)
    ]


def _describe(holder: Row) -> str:
    where = (
        f"from {places.written(holder['file'], holder['line'], parts=1)}"
        if holder["file"]
        else "with no line"
    )
    in_eager = units.size(holder["eager_bytes"]) if holder["eager_bytes"] else "none"
    count, size = units.counted(holder["blocks"], "tensor"), units.size(holder["size_bytes"])
    return f"{size} of {holder['category']} {where} ({count}; {in_eager} at eager's peak)"


def _is_functionalized(tables: Mapping[str, pd.DataFrame], eager: str, holder: Row) -> bool:
    """Whether the holder's line works in place, and in eager never allocates what it holds when compiled."""

    def at_line(table: pd.DataFrame) -> pd.DataFrame:
        return table[table["file"].isin([holder["file"]]) & table["line"].isin([holder["line"]])]

    if not holder["file"]:
        return False
    sizes = at_line(memory.timeline(tables["memory"], eager, "measured"))["size_bytes"]
    is_new = sizes[sizes > 0].sum() < holder["size_bytes"]
    return bool(is_new) and any(map(_IN_PLACE.fullmatch, at_line(tables["nodes"])["target"].dropna()))


def _fix(holders: list[dict[str, Any]], *, is_in_place: bool) -> str | None:
    if is_in_place:
        return (
            "This line works in place, but the compiler rewrites it to make a new tensor "
            "(functionalization). If memory is tight, keep that code eager with torch.compiler.disable."
        )
    if holders and holders[0]["category"] == ACTIVATIONS:
        return (
            "The compiler saves other tensors for the backward pass than eager does. If memory is tight, "
            "pass memory_limit to wb.tune, which tries to recompute more of them."
        )
    return (
        "The Memory tab shows both timelines, and run.alive_at_peak(backend) lists all." if holders else None
    )
