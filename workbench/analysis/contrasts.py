"""Derives findings from the `contrasts` table.

They report what splitting a graph costs, whether checkpointing saves memory, and what a mix of backends
gains.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from workbench import units
from workbench.record.schema import Finding, records

_SMALLEST_SAVING = 0.02
_CHECKPOINT_FIX = (
    "Checkpointing saves memory only if a region's activations are freed before the peak, so checkpoint "
    "several blocks separately. If the peak is mostly weights and gradients, remove the checkpoints."
)
_THUNDERFX_FIX = (
    "ThunderFX may recompute all checkpointed regions at the start of the backward pass. Use "
    'ThunderCompiler(fusion_type="consecutive") to keep their order.'
)


def contrast_findings(tables: Mapping[str, pd.DataFrame]) -> Iterator[Finding]:
    if tables["contrasts"].empty:
        return
    places = {row["graph"]: (row["file"], row["line"]) for row in records(tables["graphs"])}
    splits: dict[tuple[str, str], list[str]] = {}
    for row in records(tables["contrasts"]):
        if row["kind"] == "mix":
            yield Finding("best-mix", "info", _mix_message(row), _mix_fix(row))
        elif row["kind"] == "split" and row["ratio"] is not None:
            splits.setdefault((row["graph"], row["backend"]), []).append(f"{_ratio_text(row)} {row['phase']}")
        elif row["kind"] == "checkpoint" and _saves_nothing(row):
            message = (
                f"Checkpointing saves no memory in {row['graph']} under {row['backend']}: the peak is "
                f"{units.size(row['peak_bytes'])} with it "
                f"and {units.size(row['against_peak_bytes'])} without."
            )
            fix = _THUNDERFX_FIX if row["backend"] == "thunderfx" else _CHECKPOINT_FIX
            yield Finding("checkpoint-no-saving", "warning", message, fix, *places[row["graph"]])
    for (graph, backend), phases in splits.items():
        times = " and ".join(phases)
        message = (
            f"Under {backend}, running the subgraphs of {graph} one after another takes {times}, compared "
            "with the unsplit graph."
        )
        yield Finding("split-cost", "info", message, None, *places[graph])


def _saves_nothing(row: Mapping[str, Any]) -> bool:
    peak, without = row["peak_bytes"], row["against_peak_bytes"]
    return peak is not None and without is not None and peak > (1 - _SMALLEST_SAVING) * without


def _ratio_text(row: Mapping[str, Any]) -> str:
    return f"{row['ratio']:.2f}× as long ({row['ratio_low']:.2f} to {row['ratio_high']:.2f})"


def _mix_message(row: Mapping[str, Any]) -> str:
    if row["ratio"] is None:
        lead = (
            "No mix of backends can be faster"
            if row["status"] == "skipped"
            else "The best mix has no verdict"
        )
        return f"{lead}: {row['error'].rstrip('.')}."
    gain = {"faster": "gains", "unclear": "shows no clear gain"}.get(row["verdict"], "gains nothing")
    return f"The best mix {gain} over {row['against']} alone: the whole step takes {_ratio_text(row)}."


def _mix_fix(row: Mapping[str, Any]) -> str | None:
    return (
        "Use it with torch.compile(model, backend=wb.mixed_backend(run))."
        if row["verdict"] == "faster"
        else None
    )
