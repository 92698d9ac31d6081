"""Tables of a trace's steps and operators."""

from __future__ import annotations

import pandas as pd

from workbench.analysis.nvtx_ranges import gpu_time_by_range
from workbench.analysis.operators import costliest
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.steps import whole_steps
from workbench.record.schema import records
from workbench.views.sheets.columns import NAME, Column, Sheet, count, time, words


def _rank(table: pd.DataFrame) -> list[Column]:
    return [count("Rank", "rank_id")] if table["rank_id"].nunique() > 1 else []


def steps(run: AnalyzedRun) -> Sheet:
    """The mean step times for each rank and GPU. The table is empty unless the trace was imported."""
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


def ops(run: AnalyzedRun, most: int, backend: str | None = None) -> Sheet:
    """The costliest operators and kernels over all steps and ranks. `backend` defaults to the first."""
    columns = [
        words("Kind", "kind"),
        NAME,
        count("Calls", "calls"),
        time("Self", "self_us"),
        time("Total", "total_us"),
        time("Launched on the GPU", "device_us"),
    ]
    return Sheet.of(columns, records(costliest(run.ops, most, backend)))


def ranges(run: AnalyzedRun, most: int) -> Sheet:
    """The GPU's time by NVTX range, over all ranks. Only an export of Nsight Systems has any."""
    rows = records(gpu_time_by_range(run.events).head(most)) if "imported" in run.meta else []
    columns = [words("Ranges", "ranges"), count("Kernels and copies", "calls"), time("GPU time", "total_us")]
    return Sheet.of(columns, [{**row, "ranges": row["ranges"] or "(no range, or no launch)"} for row in rows])
