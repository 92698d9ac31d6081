"""Replays the history of CUDA's caching allocator.

If the history is partial, its starting state is worked out from the final segments.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.record.memory_history import Block, History, Origin
from workbench.units import printable

Entry = Mapping[str, Any]
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_TORCH_FILE = re.compile(r"[/\\]torch[/\\]|[/\\]c[a-z0-9]{51}\.py$")
_DEEPEST_STACK = 16


class AllocationFailure(NamedTuple):
    size_bytes: int
    allocated_bytes: int
    reserved_bytes: int | None
    free_bytes: int | None
    origin: Origin


@dataclass
class Device:
    name: str
    segments: list[dict[str, Any]]
    reserved_bytes: int
    """The reserved bytes at the end of the history."""
    history: History | None = None
    peak_bytes: int | None = None
    starting_bytes: int = 0
    lacks_segment_events: bool = False
    """Whether the history has more allocated than reserved at some point, which can't be."""
    failures: list[AllocationFailure] = field(default_factory=list)


def devices_of(segments: Sequence[Entry], traces: Sequence[Sequence[Entry]]) -> list[Device]:
    by_device = defaultdict(list)
    for segment in segments:
        by_device[int(segment.get("device", 0))].append(segment)
    histories = {number: entries for number, entries in enumerate(traces) if entries}
    devices = []
    for number in sorted({*by_device, *histories}):
        rows = [_segment_row(f"cuda:{number}", segment) for segment in by_device[number]]
        devices.append(device := Device(f"cuda:{number}", rows, sum(row["reserved_bytes"] for row in rows)))
        if any(entry["action"] != "snapshot" for entry in histories.get(number, ())):
            _replay(device, by_device[number], histories[number])
    return devices


def _size(entry: Entry, key: str) -> int:
    if not 0 <= (size_bytes := int(entry[key])) < 2**64:
        raise ValueError(f"a {key} of {size_bytes}")
    return size_bytes


def _requested(block: Entry) -> int:
    return _size(block, "requested_size" if "requested_size" in block else "size")


def _segment_row(device: str, segment: Entry) -> dict[str, Any]:
    used = [block for block in segment["blocks"] if block["state"] != "inactive"]
    free = [_size(block, "size") for block in segment["blocks"] if block["state"] == "inactive"]
    allocated_bytes = sum(_size(block, "size") for block in used)
    is_whole = allocated_bytes + sum(free) == _size(segment, "total_size")
    return {
        "device": device,
        "stream": str(segment.get("stream", 0)),
        "pool": printable(segment.get("segment_type", "")) or None,
        "reserved_bytes": _size(segment, "total_size"),
        "allocated_bytes": allocated_bytes,
        "requested_bytes": sum(map(_requested, used)),
        "free_bytes": sum(free) if is_whole else None,
        "largest_free_bytes": max(free, default=0) if is_whole else None,
    }


def _replay(device: Device, segments: Sequence[Entry], entries: Sequence[Entry]) -> None:
    reserved = device.reserved_bytes - sum(
        _RESERVING[entry["action"]] * _size(entry, "size")
        for entry in entries
        if entry["action"] in _RESERVING
    )
    first_us = next((float(entry["time_us"]) for entry in entries if "time_us" in entry), math.nan)
    history, starting_reserved, added = History(), reserved, 0
    alive: dict[int, Block] = {}
    earlier: list[Block] = []
    times_us: list[float] = []
    reserves: list[float] = []
    for entry in entries:
        action, tick = entry["action"], len(times_us)
        if action == "alloc":
            alive[entry["addr"]] = Block(_size(entry, "size"), tick, _origin(entry))
            history.blocks.append(alive[entry["addr"]])
            added += _size(entry, "size")
        # After "free_requested", another stream may still use the block, so that doesn't count as a free.
        elif action in ("free_completed", "free"):
            # The block predates the history. Only the stack of its free is recorded, so its owner is unknown.
            if entry["addr"] not in alive:
                earlier.append(alive.setdefault(entry["addr"], Block(_size(entry, "size"))))
            alive.pop(entry["addr"]).died = tick
            added -= _size(entry, "size")
        else:
            if action in _RESERVING:
                reserved += _RESERVING[action] * _size(entry, "size")
            elif action == "oom":
                free = _size(entry, "device_free") if "device_free" in entry else None
                device.failures.append(
                    AllocationFailure(_size(entry, "size"), added, reserved, free, _origin(entry))
                )
            continue
        times_us.append(float(entry.get("time_us", math.nan)) - first_us)
        reserves.append(reserved)
    for segment in segments:
        address = segment.get("address", 0)
        for block in segment["blocks"]:
            if block["state"] != "inactive" and block.get("address", address) not in alive:
                earlier.append(Block(_requested(block), origin=_origin(block)))
            address += block["size"]
    history.blocks[:0] = earlier
    history.times_us, history.reserved_bytes = [*times_us, first_us * 0], [*reserves, starting_reserved]
    device.history, device.peak_bytes = history, history.peak_bytes()
    device.starting_bytes = start = sum(block.size_bytes for block in earlier)
    device.failures = [
        each._replace(allocated_bytes=start + each.allocated_bytes) for each in device.failures
    ]
    ticks, _, sizes = history.levels()
    if (sizes.cumsum() > np.array(history.reserved_bytes, np.float64)[ticks]).any():
        device.lacks_segment_events, history.reserved_bytes = True, ()
        device.failures = [each._replace(reserved_bytes=None) for each in device.failures]


def _origin(entry: Entry) -> Origin:
    """Returns an entry's Python frames, innermost first, and its source line.

    The line is that of the innermost frame outside torch and Inductor's generated code.
    """
    frames = entry.get("frames") or next((past["frames"] for past in entry.get("history") or ()), ())
    python = [f for f in frames if f["filename"].endswith(".py") or f["filename"].startswith("<")]
    if not python:
        return Origin()
    own = next((position for position, f in enumerate(python) if not _TORCH_FILE.search(f["filename"])), 0)
    shown = python[max(own - _DEEPEST_STACK // 2, 0) :][:_DEEPEST_STACK]
    stack = "\n".join(f"{frame['filename']}:{frame['line']} {frame['name']}" for frame in shown)
    return Origin(
        None, printable(python[own]["filename"]), int(python[own]["line"]) % 2**31, printable(stack)
    )
