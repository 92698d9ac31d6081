"""Adds up the GPU's work by the NVTX ranges in which it was launched."""

from __future__ import annotations

import pandas as pd

from workbench.analysis.operators import on_gpu


def gpu_time_by_range(events: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each value of `ranges`, the largest time first. It is empty if no work has one.

    Work counts only for its innermost range, so the rows add up to the whole. `ranges` is missing in the row
    of the work that was launched outside any range, or whose launch is unknown.
    """
    work = events.loc[on_gpu(events), ["ranges", "duration_us"]]
    times = (work if work["ranges"].notna().any() else work[:0]).groupby("ranges", dropna=False)[
        "duration_us"
    ]
    table = times.agg(calls="size", total_us="sum").reset_index()
    return table.sort_values("total_us", ascending=False, kind="stable", ignore_index=True)
