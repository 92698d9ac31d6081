"""Lays out a trace for drawing. Each thread and stream gets a lane, with rows in which no events overlap."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Lane:
    title: str
    is_python: bool
    events: pd.DataFrame
    """The events in order of start time, with the added columns `start_ns`, `duration_ns` and `row`."""


def lanes(events: pd.DataFrame) -> Iterator[Lane]:
    """Yields the lanes of one backend and rank: streams before threads, and the busiest first."""
    events = events.assign(
        start_ns=(events["start_us"] * 1000).round().astype(np.int64),
        duration_ns=(events["duration_us"] * 1000).round().astype(np.int64),
        where=events["stream"].fillna(events["thread"]),
        is_python=events["kind"] == "python",
    ).sort_values(["start_ns", "duration_ns"], ascending=[True, False], kind="stable")
    places = events.groupby(["device", "where"], dropna=False)
    for (device, where), rows in sorted(
        places, key=lambda place: (place[0][0] == "cpu", place[0][0], -place[1]["self_us"].sum())
    ):
        name = f"thread {where}" if device == "cpu" else f"{device}, stream {where}"
        for is_python, part in rows.groupby("is_python"):
            starts = part["start_ns"].to_numpy()
            placed = part.assign(row=_rows(starts.tolist(), (starts + part["duration_ns"]).tolist()))
            yield Lane(f"{name}, Python frames" if is_python else name, bool(is_python), placed)


def _rows(starts: list[int], ends: list[int]) -> list[int]:
    """Assigns a row to each span.

    A span goes one row below the span that contains it. A span that only partly overlaps another takes the
    first free row.
    """
    busy_until: dict[int, int] = {}
    rows, depth = [], 0
    for start, end in zip(starts, ends, strict=True):
        while depth and busy_until[depth - 1] <= start:
            depth -= 1
        row = depth
        if depth and end > busy_until[depth - 1]:
            row = next((free for free in range(depth) if busy_until[free] <= start), depth)
        depth += row == depth
        busy_until[row] = end
        rows.append(row)
    return rows


def longest(events: pd.DataFrame, most: int) -> pd.DataFrame:
    """Keeps the `most` longest events. Their callers are kept too, as no event is longer than its caller."""
    return events if len(events) <= most else events.nlargest(most, "duration_us").sort_index()
