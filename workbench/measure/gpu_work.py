"""Matches the launches in a profiler's trace with their kernels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Event = dict[str, Any]
ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCH = re.compile(r"Launch(Cooperative)?Kernel|GraphLaunch")


@dataclass(frozen=True)
class GpuWork:
    busy_us: float
    """The time in which at least one kernel or copy ran."""
    is_complete: bool
    """Whether the profiler has recorded a kernel for every launch."""


def gpu_work(on_host: Iterable[Event], launched: Mapping[object, Sequence[Event]]) -> GpuWork:
    """`launched` has the events of the whole trace that follow from a call, by that call's correlation."""
    work: dict[object, list[Event]] = {}
    launches = set()
    for call in on_host:
        if call.get("cat") in ("cuda_runtime", "cuda_driver"):
            key = call["args"].get("correlation")
            work[key] = [event for event in launched.get(key, ()) if event["cat"] in ON_GPU]
            if _LAUNCH.search(call["name"]):
                launches.add(key)
    busy_us, end_us = 0.0, -math.inf
    for start_us, length_us in sorted((e["ts"], e["dur"]) for events in work.values() for e in events):
        busy_us += max(length_us - max(end_us - start_us, 0), 0)
        end_us = max(end_us, start_us + length_us)
    # If CUPTI fails to start, the launches are missing too.
    has_any = any(event["cat"] in ON_GPU for events in launched.values() for event in events)
    return GpuWork(busy_us, has_any and all(work[key] for key in launches))
