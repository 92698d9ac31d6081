"""Adds up subgraph timings by their call counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from workbench.record.schema import CHECKS, records
from workbench.record.statistics import Ratio, combine, ratio_columns

_WORST_FIRST = ("unavailable", "oom", "failed", "mismatch", "skipped")


def time_column(total: Mapping[str, Any]) -> str:
    """Returns the name of the time column by which this row of `totals` is judged."""
    return "parts_us" if total["basis"] == "parts" else "step_us"


def weighted_timings(timings: pd.DataFrame, subgraphs: pd.DataFrame) -> pd.DataFrame:
    """Returns `timings` with each row's `label`, `measured_as`, and the `calls` of its phase in a step."""
    columns = ["subgraph", "label", "measured_as", "calls", "backward_calls", "file", "line"]
    rows = timings.merge(subgraphs[columns], on="subgraph")
    return rows.assign(calls=rows["calls"].where(rows["phase"] == "forward", rows["backward_calls"]))


def add_up(
    timings: pd.DataFrame, subgraphs: pd.DataFrame, backends: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Sums the subgraphs' timings into each backend's columns of `totals`, plus `sum_us`.

    If any subgraph has no time, the sum is left out, because it would be too low.
    """
    rows = records(weighted_timings(timings, subgraphs))
    by_backend = {backend: [row for row in rows if row["backend"] == backend] for backend in backends}
    return {
        backend: _sum(parts, by_backend[backends[0]], is_baseline=backend == backends[0])
        for backend, parts in by_backend.items()
    }


def _sum(parts: list[dict[str, Any]], baseline: list[dict[str, Any]], *, is_baseline: bool) -> dict[str, Any]:
    if not parts:
        return {"status": "skipped", "error": "no graph was captured"}
    total: dict[str, Any] = {"status": "ok"}
    if bad := [part for part in parts if part["status"] != "ok"]:
        worst = min(bad, key=lambda part: _WORST_FIRST.index(part["status"]))
        total = {
            "status": worst["status"],
            "error": f"{worst['subgraph']} ({worst['label']}): {worst['error']}",
        }
    if any(part["median_us"] is None for part in parts):
        return total
    compiled = [part for part in parts if part["subgraph"] == part["measured_as"]]
    total.update(
        sum_us=sum(part["median_us"] * part["calls"] for part in parts),
        compile_s=sum(part["compile_s"] for part in compiled),
        compile_cached=any(part["compile_cached"] for part in compiled),
        check=min((part["check"] for part in parts), key=CHECKS.index),
        **{
            column: max((part[column] for part in parts if part[column] is not None), default=None)
            for column in ("max_error", "relative_error")
        },
    )
    if all(part["kernel_us"] is not None for part in parts):
        total["kernel_us"] = sum(part["kernel_us"] * part["calls"] for part in parts)
    if all(part["ratio"] is not None for part in parts):
        weighted = [
            (base["median_us"] * base["calls"], Ratio(part["ratio"], part["ratio_low"], part["ratio_high"]))
            for part, base in zip(parts, baseline, strict=True)
        ]
        total.update(ratio_columns(combine(weighted), is_baseline=is_baseline))
    return total
