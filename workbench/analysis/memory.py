"""Queries the `memory` table for what is allocated at a given moment, and derives findings from that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pandas as pd

from workbench.errors import WorkbenchError, unknown_name
from workbench.record.memory_history import ACTIVATIONS, INPUTS, OPTIMIZER, PARAMETERS
from workbench.record.schema import OBSERVED, Finding, records
from workbench.units import signed_percent, size

OWNER = ["category", "module", "file", "line", "frames"]
_LARGE_ACTIVATION_SHARE = 0.4
_NOTABLE_PEAK_BYTES = 64 * 2**20
_POOR_PREDICTION = 0.05


def timeline(
    memory: pd.DataFrame, backend: str | None = None, source: str | None = None, device: str | None = None
) -> pd.DataFrame:
    """Returns the rows of one memory timeline.

    The default is the first backend's, measured rather than predicted if both exist, on the device with the
    highest peak.
    """
    if memory.empty:
        raise WorkbenchError("This run has no memory timeline.")
    for name, wanted in (("backend", backend), ("source", source), ("device", device)):
        known = memory[name].unique().tolist()
        if wanted is not None and wanted not in known:
            raise unknown_name(name, wanted, known)
        default = memory[name].iloc[int(memory["allocated_bytes"].argmax())] if name == "device" else known[0]
        memory = memory[memory[name] == (wanted or default)]
    return memory


def real_backend(memory: pd.DataFrame) -> str | None:
    """Picks the real job's timeline if there is one, and otherwise leaves `timeline` its default."""
    return OBSERVED if (memory["backend"] == OBSERVED).any() else None


def alive(rows: pd.DataFrame, position: int | None = None) -> pd.DataFrame:
    """Returns the bytes that each owner holds after the event at `position`, by default at the peak."""
    if position is None:
        position = int(rows["allocated_bytes"].argmax()) if len(rows) else 0
    blocks = rows.iloc[: position + 1].drop_duplicates("allocation", keep="last")
    groups = blocks[blocks["size_bytes"] > 0].groupby(OWNER, dropna=False, sort=False)["size_bytes"]
    table = groups.agg(size_bytes="sum", blocks="count").reset_index()
    return table.sort_values("size_bytes", ascending=False, kind="stable", ignore_index=True)


def notable_moments(rows: pd.DataFrame, stretches: int) -> list[int]:
    """Picks the positions that are needed to draw a timeline.

    The events are divided into `stretches` groups, and the highest and lowest point of each are kept, which
    includes the peak. Memory that was allocated from the start is drawn as a single rise.
    """
    rows = rows.reset_index(drop=True)
    has_times = rows["time_us"].notna().all()
    is_early = rows["time_us"] == 0 if has_times else rows["category"].isin([PARAMETERS, OPTIMIZER, INPUTS])
    start = max(int((is_early & (rows["size_bytes"] > 0)).cummin().sum()) - 1, 0)
    levels = rows["allocated_bytes"][start:].groupby(lambda position: position * stretches // len(rows))
    return sorted({start, len(rows) - 1, *levels.idxmax().tolist(), *levels.idxmin().tolist()})


def memory_findings(tables: Mapping[str, pd.DataFrame]) -> Iterator[Finding]:
    for row in records(tables["totals"]):
        if abs(row["prediction_error"] or 0) > _POOR_PREDICTION and row["peak_bytes"] > _NOTABLE_PEAK_BYTES:
            message = (
                f"The predicted peak, {size(row['predicted_peak_bytes'])}, differs from the measured one by "
                f"{signed_percent(row['prediction_error'])}. An operator needs scratch memory that "
                "wb.estimate doesn't account for."
            )
            yield Finding("prediction-off", "info", message)
    if (memory := tables.get("memory")) is None or memory.empty:
        return
    owners = alive(rows := timeline(memory, real_backend(memory)))
    saved, peak_bytes = owners[owners["category"] == ACTIVATIONS], owners["size_bytes"].sum()
    if peak_bytes > _NOTABLE_PEAK_BYTES and saved["size_bytes"].sum() > _LARGE_ACTIVATION_SHARE * peak_bytes:
        lines = saved.groupby(["file", "line"])["size_bytes"].sum().nlargest(1).reset_index()
        top = next(iter(records(lines)), {})
        whose = "the real step's" if rows["backend"].iloc[0] == OBSERVED else f"{rows['backend'].iloc[0]}'s"
        message = (
            f"Activations saved for backward are {saved['size_bytes'].sum() / peak_bytes:.0%} of "
            f"{whose} peak of {size(peak_bytes)}."
        ) + (f" This line allocates the most, {size(top['size_bytes'])}:" if top else "")
        fix = "Use wb.plan_checkpoints to find the fastest checkpointing that fits a memory limit."
        place, saved_bytes = (top.get("file"), top.get("line")), float(saved["size_bytes"].sum())
        yield Finding("activation-memory", "info", message, fix, *place, cost_bytes=saved_bytes)
