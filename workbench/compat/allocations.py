"""The CPU allocator's events, which only the profiler reports."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch._C._profiler import _EventType

from workbench.compat.profiling import profiling


@dataclass(frozen=True)
class Allocation:
    time_ns: int
    address: int
    size_bytes: int
    """Negative for a free."""


@dataclass
class AllocationLog:
    allocations: list[Allocation] = field(default_factory=list)
    spans_ns: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Start and end of the outermost ``record_function`` ranges, by name."""


@contextlib.contextmanager
def logging_cpu_allocations() -> Iterator[AllocationLog]:
    """The log is filled, in order of time, as the context ends."""
    log = AllocationLog()
    with profiling(profile_memory=True) as profiler:
        yield log
    assert profiler.kineto_results is not None
    pending: list[Any] = list(profiler.kineto_results.experimental_event_tree())
    log.spans_ns = {event.name: (event.start_time_ns, event.end_time_ns) for event in pending}
    while pending:
        event = pending.pop()
        pending.extend(event.children)
        if event.tag == _EventType.Allocation and (details := event.extra_fields).device.type == "cpu":
            log.allocations.append(Allocation(event.start_time_ns, details.ptr, details.alloc_size))
    log.allocations.sort(key=lambda allocation: allocation.time_ns)
