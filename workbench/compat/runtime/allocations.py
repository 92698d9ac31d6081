"""Logs allocations and what was running at the time. It uses the profiler, the only source on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _EventType

from workbench.compat.runtime.profiling import profiling

OWN = "workbench "
"""The prefix of the workbench's own ranges, which the log keeps in `own`."""


class Allocation(NamedTuple):
    time_ns: int
    address: int
    size_bytes: int
    """The size is negative when memory is freed."""
    reserved_bytes: int


class ProfilerSpan(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    sequence: int
    """The sequence number of the autograd node that the span created or runs, or -1 if there is none."""


@dataclass
class AllocationLog:
    """Each list is in order of time."""

    allocations: list[Allocation] = field(default_factory=list)
    own: list[ProfilerSpan] = field(default_factory=list)
    forward: list[ProfilerSpan] = field(default_factory=list)
    """The operators that have a sequence number."""
    backward: list[ProfilerSpan] = field(default_factory=list)
    """The runs of autograd nodes, except those nested in another."""
    optimizer: list[ProfilerSpan] = field(default_factory=list)


@contextlib.contextmanager
def logging_allocations(device: torch.device) -> Iterator[AllocationLog]:
    """Yields a log that is filled when the context ends."""
    log = AllocationLog()
    with profiling(profile_memory=True) as profiler:
        yield log
    vars(log).update(vars(read_log(profiler, device)))


def read_log(profiler: torch.autograd.profiler.profile, device: torch.device) -> AllocationLog:
    """Reads the events of a profiler that has stopped."""
    assert profiler.kineto_results is not None
    log = AllocationLog()
    pending: list[tuple[Any, bool]] = [(e, False) for e in profiler.kineto_results.experimental_event_tree()]
    while pending:
        event, in_backward = pending.pop()
        if event.tag == _EventType.Allocation:
            if (details := event.extra_fields).device == device:
                fields = details.ptr, details.alloc_size, details.total_reserved
                log.allocations.append(Allocation(event.start_time_ns, *fields))
        elif event.tag == _EventType.TorchOp:
            in_backward = _note(event, in_backward, log)
        pending.extend((child, in_backward) for child in event.children)
    for events in vars(log).values():
        events.sort(key=lambda entry: entry[0])
    return log


def _note(event: Any, in_backward: bool, log: AllocationLog) -> bool:
    span = ProfilerSpan(
        event.start_time_ns, event.end_time_ns, event.name, event.extra_fields.sequence_number
    )
    if span.name.startswith(OWN):
        log.own.append(span)
    elif in_backward:
        pass
    elif span.name.startswith("autograd::engine::evaluate_function"):
        log.backward.append(span)
        return True
    elif span.name.startswith("Optimizer.step#"):
        log.optimizer.append(span)
    elif span.sequence >= 0:
        log.forward.append(span)
    return in_backward


@contextlib.contextmanager
def recording_snapshot(device: torch.device) -> Iterator[dict[str, Any]]:
    """Yields a dict. When the context ends, it is filled with what ``_dump_snapshot`` would write."""
    snapshot: dict[str, Any] = {}
    was_recording = torch._C._cuda_isHistoryEnabled()
    if not was_recording:
        torch.cuda.memory._record_memory_history(stacks="python", device=device)
    try:
        yield snapshot
        snapshot.update(torch.cuda.memory._snapshot(device))
    finally:
        if not was_recording:
            torch.cuda.memory._record_memory_history(None, device=device)
