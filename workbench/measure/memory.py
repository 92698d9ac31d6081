"""Measures the memory of one execution from the allocator's own events, in a separate, untimed pass."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from workbench.compat.runtime import profiling
from workbench.compat.runtime.allocations import OWN, AllocationLog, ProfilerSpan, logging_allocations
from workbench.compat.runtime.frames import Locator, Place
from workbench.measure import gpu_allocator
from workbench.measure.allocation_history import LineTracker, history_of, levels_bytes
from workbench.measure.workload import Runner
from workbench.record.memory_history import INPUTS, PARAMETERS, Block, History, Origin

_PHASE = f"{OWN}phase "
# The profiler misses memory that gloo's own threads free. After this pause they have released a collective's
# tensors, so that this thread is the one to free them.
_GLOO_PAUSE_S = 0.005


@dataclass(frozen=True)
class NoPeaks:
    why: str
    history: None = None


@dataclass(frozen=True)
class Peaks:
    by_phase: dict[str, int]
    """The peak of each phase, above the memory that was live when the phase began."""
    overall: int
    """The peak of all phases, above the memory that was live when the first one began."""
    history: History | None = None
    """The history of the blocks that the execution allocates."""


@dataclass(frozen=True)
class _Interval:
    phase: str
    start_bytes: int
    peak_bytes: int


def measure_peaks(run: Runner, *, with_history: bool = False) -> Peaks | NoPeaks:
    """On the CPU this needs the profiler. On a GPU, only the history does."""
    device, *others = run.workload.mutations.devices()
    intervals, history, why_not_profiled = None, None, profiling.why_not_profiled(device)
    if others:
        return NoPeaks("the work is spread over several devices")
    if device.type == "cuda":
        if (counter := gpu_allocator.byte_counter(device)) is None:
            return NoPeaks(gpu_allocator.WHY_NO_COUNTER)
        intervals = _on_cuda(run, device, counter)
    elif device.type != "cpu":
        return NoPeaks(f"memory isn't measured on {device.type}")
    if why_not_profiled is None and (with_history or not intervals):
        log, places = _logged(run, device, Locator(run.compiled.graphs()) if with_history else None)
        phases = [span for span in log.own if span.name.startswith(_PHASE)]
        history = history_of(log, phases[0].start_ns, phases[-1].end_ns, places)
        intervals = intervals or [_interval(history, span, phases[0].start_ns) for span in phases]
        if not log.allocations and _added(intervals):  # cudaMallocAsync tells the profiler nothing.
            history = None
    if not intervals:
        return NoPeaks(str(why_not_profiled))
    by_phase = {
        phase: _added(list(group)) for phase, group in itertools.groupby(intervals, lambda s: s.phase)
    }
    return Peaks(by_phase, _added(intervals), history if with_history else None)


def with_residents(history: History, run: Runner) -> History:
    """Adds the existing tensors that the workload reads to the history, and gives each block a category."""
    workload = run.workload
    kinds, residents = workload.kinds(), []
    if constants_bytes := run.compiled.constants_bytes():
        residents.append(Block(constants_bytes, category=PARAMETERS))
    for key, size_bytes in workload.mutations.residents().items():
        category, module = kinds.get(key, (INPUTS, None))
        if size_bytes:
            residents.append(Block(size_bytes, origin=Origin(module), category=category))
    history.blocks[:0] = residents
    history.categorize()
    return history


def _added(intervals: Sequence[_Interval]) -> int:
    return max(interval.peak_bytes for interval in intervals) - intervals[0].start_bytes


def _on_cuda(run: Runner, device: torch.device, counter: str) -> list[_Interval]:
    intervals = []

    @contextlib.contextmanager
    def around(phase: str) -> Iterator[None]:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        start_bytes = torch.cuda.memory_stats(device)[f"{counter}.all.current"]
        yield
        torch.cuda.synchronize(device)
        # After a reset, cudaMallocAsync's peak may be 0 until its next allocation.
        peak_bytes = max(torch.cuda.memory_stats(device)[f"{counter}.all.peak"], start_bytes)
        intervals.append(_Interval(phase, start_bytes, peak_bytes))

    run(around)
    return intervals


def _interval(history: History, span: ProfilerSpan, origin_ns: int) -> _Interval:
    levels = levels_bytes(history, origin_ns, span)
    return _Interval(span.name.removeprefix(_PHASE), levels[0], max(levels))


def _logged(run: Runner, device: torch.device, locator: Locator | None) -> tuple[AllocationLog, list[Place]]:
    line_tracker = LineTracker(locator) if locator else None

    @contextlib.contextmanager
    def around(phase: str) -> Iterator[None]:
        with torch.profiler.record_function(_PHASE + phase), line_tracker or contextlib.nullcontext():
            yield

    # The line tracker sees only one thread, and on a GPU the backward pass would run in another.
    # The allocator warns on standard error about each freed block that is older than the log.
    with (
        profiling.native_stderr_closed(),
        logging_allocations(device) as log,
        torch.autograd.set_multithreading_enabled(False),
        run.guard.waiting(_GLOO_PAUSE_S) if device.type == "cpu" else contextlib.nullcontext(),
    ):
        run(around)
    return log, list(line_tracker.places) if line_tracker else []
