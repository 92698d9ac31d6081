"""Puts a paired ratio, and a doubt about a check, into words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

NOT_CHECKED = {"unchecked": "weren't all checked", "partial": "could only partly be checked"}


def speed(row: Mapping[str, Any], baseline: str) -> str:
    """A clause that follows the name of what was timed. `row` has a ratio, its interval and a verdict."""
    ratio, low, high = row["ratio"], row["ratio_low"], row["ratio_high"]
    if row["verdict"] == "faster":
        return f"is {1 / ratio:.2f}× as fast as {baseline} (95% interval {1 / high:.2f} to {1 / low:.2f})"
    if row["verdict"] == "slower":
        return f"takes {ratio:.2f}× as long as {baseline}"
    if row["verdict"] == "same":
        return f"is as fast as {baseline}, within 2%"
    return f"isn't clearly faster than {baseline} ({low:.2f}× to {high:.2f}× as long)"
