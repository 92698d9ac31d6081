"""Summarizes the result of a run in a sentence or three."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from workbench.analysis.observed import describe_saving, describe_step
from workbench.record.schema import records

_SCOPES = {
    "step": "over the whole step",
    "graphs": "over the unsplit graphs",
    "parts": "as an estimate from the subgraphs",
}


def headline(totals: pd.DataFrame, graph_count: int, observed: pd.DataFrame, meta: Mapping[str, Any]) -> str:
    """A watched job's headline starts with the real step, and labels the rest as a replay."""
    rows = records(totals)
    verdict = _verdict(rows, graph_count)
    if (job := meta.get("job")) is None:
        return verdict
    steps = records(observed)
    if graph_count and rows:
        verdict = f"In replay: {verdict} {describe_saving(steps, job, rows, meta['backend_names'])}".rstrip()
    return f"{describe_step(steps, job)} {verdict}"


def _verdict(rows: list[dict[str, Any]], graph_count: int) -> str:
    if not graph_count:
        return "No graph was captured."
    if not rows:
        return f"{graph_count} graph{'' if graph_count == 1 else 's'} captured, and no backend measured."
    baseline, *others = rows
    if baseline["status"] == "skipped" and baseline["error"]:
        return f"No verdict for the step, as not all of it was measured: {baseline['error']}."
    if baseline["status"] != "ok":
        return (
            f"No verdict for the step: the baseline, {baseline['backend']}, has status {baseline['status']}."
        )
    if not others:
        return f"Only {baseline['backend']} was measured."
    if (best := best_alternative(others)) is None:
        reasons = ", ".join(f"{row['backend']} has status {row['status']}" for row in others)
        return f"No verdict for the step: {reasons}."
    return f"{_comparison(best, baseline['backend'])}, {_SCOPES[best['basis']]}."


def best_alternative(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the row of `totals` with the lowest ratio, preferring one whose verdict is "faster"."""
    judged = (row for row in rows if row["ratio"] is not None)
    return min(judged, key=lambda row: (row["verdict"] != "faster", row["ratio"]), default=None)


def _comparison(row: Mapping[str, Any], baseline: str) -> str:
    name, ratio, low, high = row["backend"], row["ratio"], row["ratio_low"], row["ratio_high"]
    if row["verdict"] == "faster":
        return (
            f"{name} is {1 / ratio:.2f}× as fast as {baseline} (95% interval {1 / high:.2f} to {1 / low:.2f})"
        )
    time = f"{ratio:.2f}× as long (95% interval {low:.2f} to {high:.2f})"
    if row["verdict"] == "slower":
        return f"{baseline} is fastest: {name} takes {time}"
    if row["verdict"] == "same":
        return f"{name} is as fast as {baseline}, within 2%"
    return f"No clear difference from {baseline}: {name} takes {time}"
