"""Computes the last columns of a diff's tables, which say what changed, from both sides' calls and times."""

from __future__ import annotations

import numpy as np
import pandas as pd

from workbench.analysis.diff.side import Side

_SMALLEST_CHANGE = 0.02


def with_changes(whole: pd.DataFrame, in_steps: pd.DataFrame, a: Side, b: Side, time: str) -> pd.DataFrame:
    """Adds the changes in the `time` columns to `whole`, and sorts it by them. Rows keep their index.

    The largest change comes first. `in_steps` has the same rows, without the work outside the steps.
    """
    columns = ["calls_a", "calls_b", f"{time}_a", f"{time}_b"]
    calls_a, calls_b, time_a, time_b = (whole[name] for name in columns)
    is_same = _are_alike(calls_a, calls_b, time_a, time_b)
    if a.step_count and b.step_count:
        # Multiply each side by the other's step count, instead of dividing, so that calls stay whole numbers.
        scaled = (in_steps[name] * (b if name.endswith("_a") else a).step_count for name in columns)
        is_same = is_same.where(in_steps[columns].sum(axis=1) == 0, _are_alike(*scaled))
    lacks_a, lacks_b = (calls_a == 0) & (time_a == 0), (calls_b == 0) & (time_b == 0)
    table = whole.assign(
        calls_a=calls_a.astype(np.int64),
        calls_b=calls_b.astype(np.int64),
        delta_us=(time_b - time_a).round(3),
        delta_per_step_us=b.per_step(in_steps[f"{time}_b"]) - a.per_step(in_steps[f"{time}_a"]),
        change=np.select([is_same, lacks_a, lacks_b], ["same", "added", "removed"], "changed"),
    )
    return table.iloc[np.argsort(-magnitudes_us(table).to_numpy(np.float64), kind="stable")]


def magnitudes_us(table: pd.DataFrame) -> pd.Series:
    """Returns how much each row changed per step, or in total where the change per step is unknown."""
    return table["delta_per_step_us"].fillna(table["delta_us"]).abs()


def _are_alike(calls_a: pd.Series, calls_b: pd.Series, time_a: pd.Series, time_b: pd.Series) -> pd.Series:
    return (calls_a == calls_b) & ((time_b - time_a).abs() <= _SMALLEST_CHANGE * time_a)
