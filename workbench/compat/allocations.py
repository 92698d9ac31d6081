"""The CPU allocator's events, which only the profiler reports."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C._profiler import _EventType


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


def profiler_is_busy() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


@contextlib.contextmanager
def logging_cpu_allocations() -> Iterator[AllocationLog]:
    """The log is filled, in order of time, as the context ends."""
    log = AllocationLog()
    profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with _native_stderr_closed():
        profiler.__enter__()
    try:
        yield log
    finally:
        with _native_stderr_closed():
            profiler.__exit__(None, None, None)
    assert profiler.kineto_results is not None
    pending: list[Any] = list(profiler.kineto_results.experimental_event_tree())
    log.spans_ns = {event.name: (event.start_time_ns, event.end_time_ns) for event in pending}
    while pending:
        event = pending.pop()
        pending.extend(event.children)
        if event.tag == _EventType.Allocation and (details := event.extra_fields).device.type == "cpu":
            log.allocations.append(Allocation(event.start_time_ns, details.ptr, details.alloc_size))
    log.allocations.sort(key=lambda allocation: allocation.time_ns)


@contextlib.contextmanager
def _native_stderr_closed() -> Iterator[None]:
    """Kineto announces each start and stop on file descriptor 2, past Python's streams."""
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)
