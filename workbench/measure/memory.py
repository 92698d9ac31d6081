"""Peak memory of one execution, in requested bytes, from a pass of its own."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from workbench.compat import allocations, profiling
from workbench.measure.workload import Runner


@dataclass(frozen=True)
class Peaks:
    by_phase: dict[str, int]
    """The most that each phase adds to what was alive as it began."""
    overall: int
    """The most that was added since the first phase began."""


@dataclass(frozen=True)
class _Stretch:
    phase: str
    start_bytes: int
    peak_bytes: int


def measure_peaks(run: Runner, device: torch.device) -> Peaks | None:
    """None where the peak can't be measured: on other devices, or while the user's own profiler runs."""
    if device.type == "cuda":
        stretches = _on_cuda(run, device)
    elif device.type == "cpu" and not profiling.profiler_is_busy():
        stretches = _on_cpu(run)
    else:
        return None
    phases = itertools.groupby(stretches, lambda stretch: stretch.phase)
    return Peaks({phase: _added(list(group)) for phase, group in phases}, _added(stretches))


def _added(stretches: Sequence[_Stretch]) -> int:
    return max(stretch.peak_bytes for stretch in stretches) - stretches[0].start_bytes


def _on_cuda(run: Runner, device: torch.device) -> list[_Stretch]:
    stretches = []

    @contextlib.contextmanager
    def around(phase: str) -> Iterator[None]:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        start_bytes = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        yield
        torch.cuda.synchronize(device)
        stretches.append(
            _Stretch(phase, start_bytes, torch.cuda.memory_stats(device)["requested_bytes.all.peak"])
        )

    run(around)
    return stretches


def _on_cpu(run: Runner) -> list[_Stretch]:
    ranges: dict[str, str] = {}

    def around(phase: str) -> contextlib.AbstractContextManager[object]:
        ranges[name := f"workbench phase {len(ranges)}"] = phase
        return torch.profiler.record_function(name)

    with allocations.logging_cpu_allocations() as log:
        run(around)
    levels = list(_levels(log.allocations))
    stretches = []
    for name, phase in ranges.items():
        start_ns, end_ns = log.spans_ns[name]
        start_bytes = next((level for time_ns, level in reversed(levels) if time_ns < start_ns), 0)
        during = [level for time_ns, level in levels if start_ns <= time_ns <= end_ns]
        stretches.append(_Stretch(phase, start_bytes, max([start_bytes, *during])))
    return stretches


def _levels(events: Sequence[allocations.Allocation]) -> Iterator[tuple[int, int]]:
    """The bytes alive after each event. A free of something from before the log began doesn't count."""
    alive: dict[int, int] = {}
    level = 0
    for event in events:
        level -= alive.pop(event.address, 0)
        if event.size_bytes > 0:
            alive[event.address] = event.size_bytes
            level += event.size_bytes
        yield event.time_ns, level
