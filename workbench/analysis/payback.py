"""Computes how many calls it takes for the time that a backend saves to make up for its compile time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench import units

_INSTEAD = {"slower": "never", "same": "no saving", "unclear": "unclear"}


@dataclass(frozen=True)
class Payback:
    saved_us: float | None = None
    calls: int | None = None
    fewest: int | None = None
    most: int | None = None
    instead: str = ""
    """The reason to show when there is no number of calls."""


def payback(row: Mapping[str, Any], baseline: Mapping[str, Any]) -> Payback | None:
    """Takes a row of `timings` or `totals`. The saving and its interval come from the paired ratio."""
    if row["verdict"] in _INSTEAD:
        return Payback(instead=_INSTEAD[row["verdict"]])
    baseline_us = baseline.get("median_us") or baseline.get("step_us") or baseline.get("parts_us")
    if row["verdict"] != "faster" or row["compile_s"] is None or not baseline_us:
        return None
    extra_us = max(row["compile_s"] - (baseline["compile_s"] or 0), 0) * 1e6
    savings_us = [baseline_us * (1 - row[name]) for name in ("ratio", "ratio_low", "ratio_high")]
    calls, fewest, most = (math.ceil(extra_us / saved_us) for saved_us in savings_us)
    return Payback(savings_us[0], calls, fewest, most)


def describe_payback(row: Mapping[str, Any], baseline: Mapping[str, Any]) -> str:
    """Continues a sentence about a faster row of `totals`. It is empty if the saving is unknown."""
    if not ((repaid := payback(row, baseline)) and repaid.saved_us):
        return ""
    text = f" and saves {units.duration(repaid.saved_us)} a step"
    if repaid.calls:
        text += f", which repays {units.seconds(row['compile_s'])} of compiling"
        text += " with a warm cache" if row["compile_cached"] else ""
        text += f" after {units.counted(repaid.calls, 'step')}"
    return text
