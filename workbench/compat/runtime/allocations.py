"""The allocators' events, which on the CPU only the profiler reports, and what was running at the time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _EventType

from workbench.compat.runtime.profiling import profiling

OWN = "workbench "
"""How the names of the ranges start that the log keeps."""


class Allocation(NamedTuple):
    time_ns: int
    address: int
    size_bytes: int
    """Negative for a free."""
    reserved_bytes: int


class ProfilerSpan(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    sequence: int
    """The number of the autograd node that it made or runs; -1 for none."""


@dataclass
class AllocationLog:
    """Each list is in order of time."""

    allocations: list[Allocation] = field(default_factory=list)
    own: list[ProfilerSpan] = field(default_factory=list)
    forward: list[ProfilerSpan] = field(default_factory=list)
    """The operators that have a sequence number."""
    backward: list[ProfilerSpan] = field(default_factory=list)
    """The outermost steps of autograd."""
    optimizer: list[ProfilerSpan] = field(default_factory=list)


@contextlib.contextmanager
def logging_allocations(device: torch.device) -> Iterator[AllocationLog]:
    """The log is filled as the context ends."""
    log = AllocationLog()
    with profiling(profile_memory=True) as profiler:
        yield log
    assert profiler.kineto_results is not None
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
    """Gives what ``_dump_snapshot`` would write for the context. It is filled as the context ends."""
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
