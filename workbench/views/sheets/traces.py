"""Tables of a trace's steps and operators."""

from __future__ import annotations

import pandas as pd

from workbench import units
from workbench.analysis import idle_finding
from workbench.analysis.nvtx_ranges import gpu_time_by_range
from workbench.analysis.operators import COLLECTIVE, costliest
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.steps import whole_steps
from workbench.record.run import events_in_turn, has_imported_ranks
from workbench.record.schema import records
from workbench.views.sheets.columns import NAME, PLACE, Column, Sheet, amount, count, size, time, words


def steps(run: AnalyzedRun) -> Sheet:
    """The mean step times for each GPU. It is empty unless one trace was imported."""
    is_shown = "imported" in run.meta and not has_imported_ranks(run)
    table = whole_steps(run.steps) if is_shown else run.steps[:0]
    times = {
        "Step" if table["step"].notna().any() else "Trace": "duration_us",
        "Data loading": "data_loading_us",
        "Compute": "compute_us",
        "Communication": "communication_us",
        "Copies": "copy_us",
        "Overlap": "overlap_us",
        "Idle": "idle_us",
    }
    means = table.groupby("device")[list(times.values())].mean().reset_index()
    columns = [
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
    rows = []
    if "nsight_systems" in run.meta.get("versions", ()):
        sums = pd.concat(map(gpu_time_by_range, events_in_turn(run))).groupby("ranges", dropna=False).sum()
        rows = records(sums.reset_index().sort_values("total_us", ascending=False, kind="stable").head(most))
    columns = [words("Ranges", "ranges"), count("Kernels and copies", "calls"), time("GPU time", "total_us")]
    return Sheet.of(columns, [{**row, "ranges": row["ranges"] or "(no range, or no launch)"} for row in rows])


def collectives(run: AnalyzedRun, backend: str | None) -> Sheet:
    table = run.ops[(run.ops["backend"] == backend) & run.ops["name"].str.startswith(COLLECTIVE, na=False)]
    groups = table.groupby(["kind", "name"], sort=False)
    sums = groups[["calls", "size_bytes", "device_us"]].sum(min_count=1)
    sums["size_bytes"] = sums["size_bytes"].where(groups["size_bytes"].count() == groups.size())
    sums["mean_bytes"] = sums["size_bytes"] / sums["calls"].astype(float)
    columns = [
        NAME,
        count("Calls", "calls"),
        size("Input, mean", "mean_bytes"),
        size("Input, total", "size_bytes"),
        time("On the GPU", "device_us"),
    ]
    return Sheet.of(columns, records(sums.sort_values("device_us", ascending=False).reset_index()))


def _idle_by_place(run: AnalyzedRun) -> pd.DataFrame:
    steps = whole_steps(run.steps[run.steps["backend"].isin(run.idle["backend"].unique())])
    return idle_finding.by_place(run.idle, steps)


def _cause(title: str) -> Column:
    texts = {**idle_finding.DESCRIPTIONS, "unknown": "not recorded"}
    return Column(title, lambda row: texts.get(row["cause"], ""), numeric=False)


def idle_causes(run: AnalyzedRun) -> Sheet:
    """The GPU's mean idle time in a step, by what the host was doing."""
    columns = [
        _cause("Why the GPU idles"),
        time("Idle", "idle_us"),
        amount("Share", "share", lambda share: f"{share:.1%}"),
    ]
    return Sheet.of(columns, records(idle_finding.by_cause(_idle_by_place(run))) if len(run.idle) else [])


def idle_places(run: AnalyzedRun, most: int) -> Sheet:
    """The places with the most idle time, or with the longest waits of the host."""
    table = _idle_by_place(run)
    longest = table[["idle_us", "wait_us"]].max(axis=1).nlargest(most).index
    columns = [
        _cause("Cause"),
        time("GPU idle", "idle_us"),
        amount("Host blocked", "wait_us", lambda time_us: units.duration(time_us or None)),
        words("Call", "name"),
        words("Operator", "op"),
        words("Inside", "annotation"),
        PLACE,
    ]
    return Sheet.of(columns, records(table[table.index.isin(longest)]))
