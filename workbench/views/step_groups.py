"""Reduces the real steps of a long job to as many groups as a chart has room for."""

from __future__ import annotations

from typing import Any

import pandas as pd

from workbench.record.schema import STEP_PHASES, records


def step_groups(observed: pd.DataFrame, most: int) -> list[dict[str, Any]]:
    """Each row has the mean times and the highest memory of the steps from `step` to `last_step`."""
    times = dict.fromkeys(("wall_us", *(f"{phase}_us" for phase in STEP_PHASES)), "mean")
    size = -(-len(observed) // most) or 1
    groups = observed.reset_index(drop=True).groupby(lambda position: position // size)
    table = groups.agg({"step": "min", **times, "peak_bytes": "max", "end_bytes": "max", "profiled": "max"})
    rows = records(table.assign(last_step=groups["step"].max()))
    for row in rows:
        row["title"] = str(row["step"]) + (f"–{row['last_step']}" if row["last_step"] > row["step"] else "")
    return rows
