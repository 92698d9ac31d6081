"""Picks the fastest correct backend, for each subgraph and for the whole step."""

from __future__ import annotations

from typing import Any

import pandas as pd

from workbench.analysis.totals import weighted_timings
from workbench.record.schema import records

_COLUMNS = [
    "graph",
    "subgraph",
    "label",
    "backend",
    "time_us",
    "baseline_us",
    "runner_up",
    "runner_up_us",
    "rank_id",
]


def best_backends(timings: pd.DataFrame, subgraphs: pd.DataFrame) -> pd.DataFrame:
    """Returns one row for each subgraph.

    Its times add forward and backward, each multiplied by its calls in a step.
    """
    times_us: dict[str, dict[str, float | None]] = {}
    for row in records(weighted_timings(timings, subgraphs)):
        by_backend = times_us.setdefault(row["subgraph"], {})
        so_far = by_backend.get(row["backend"], 0.0)
        is_correct = so_far is not None and row["status"] == "ok"
        by_backend[row["backend"]] = so_far + row["median_us"] * row["calls"] if is_correct else None
    rows = []
    for subgraph in records(subgraphs):
        by_backend = times_us.get(subgraph["subgraph"], {})
        ranked = sorted(
            ((label, t) for label, t in by_backend.items() if t is not None), key=lambda pair: pair[1]
        )
        choice: dict[str, Any] = {"baseline_us": next(iter(by_backend.values()), None)}
        for columns, pair in zip(
            (("backend", "time_us"), ("runner_up", "runner_up_us")), ranked, strict=False
        ):
            choice.update(zip(columns, pair, strict=True))
        rows.append({**subgraph, **choice})
    numbers = dict.fromkeys(("time_us", "baseline_us", "runner_up_us"), "float64")
    return pd.DataFrame(rows, columns=_COLUMNS).astype(numbers)


def best_single(totals: pd.DataFrame) -> str | None:
    """Returns the fastest backend that is correct on the whole step.

    If none was timed, returns the first correct one.
    """
    correct = [row for row in records(totals) if row["status"] == "ok"]
    fastest = min(correct, key=lambda row: row["ratio"] or float("inf"), default=None)
    return None if fastest is None else str(fastest["backend"])
