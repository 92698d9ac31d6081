"""The memory of one execution, from the allocator's own events, in a pass of its own."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from workbench.compat.runtime import profiling
from workbench.compat.runtime.allocations import OWN, AllocationLog, ProfilerSpan, logging_allocations
from workbench.compat.runtime.frames import Locator, Place
from workbench.measure.allocation_history import LineTracker, history_of, levels_bytes
from workbench.measure.workload import Runner, Workload
from workbench.record.memory_history import INPUTS, Block, History, Origin

_PHASE = f"{OWN}phase "
# The profiler misses what gloo's own threads free. Given a moment, they let go of a collective before we do.
_GLOO_LINGER_S = 0.005


@dataclass(frozen=True)
class Peaks:
    by_phase: dict[str, int]
    """The most that each phase adds to what was alive as it began."""
    overall: int
    """The most that was added since the first phase began."""
    history: History | None = None
    """Of what the execution allocates."""


@dataclass(frozen=True)
class _Stretch:
    phase: str
    start_bytes: int
    peak_bytes: int


def measure_peaks(run: Runner, device: torch.device, *, with_history: bool = False) -> Peaks | None:
    """None where the peak can't be measured: on other devices, or while the user's own profiler runs."""
    stretches, history = _on_cuda(run, device) if device.type == "cuda" else None, None
    is_wanted = device.type == "cpu" or (device.type == "cuda" and with_history)
    if is_wanted and not profiling.profiler_is_busy():
        log, places = _logged(run, device, Locator(run.compiled.graphs()) if with_history else None)
        phases = [span for span in log.own if span.name.startswith(_PHASE)]
        history = history_of(log, phases[0].start_ns, phases[-1].end_ns, places)
        stretches = stretches or [_stretch(history, span, phases[0].start_ns) for span in phases]
    if not stretches:
        return None
    by_phase = {
        phase: _added(list(group)) for phase, group in itertools.groupby(stretches, lambda s: s.phase)
    }
    return Peaks(by_phase, _added(stretches), history if with_history else None)


def with_residents(history: History, workload: Workload) -> History:
    """With what the workload reads, and with categories."""
    kinds, residents = workload.kinds(), []
    for key, size_bytes in workload.mutations.residents().items():
        category, module = kinds.get(key, (INPUTS, None))
        residents += [Block(size_bytes, origin=Origin(module), category=category)] * bool(size_bytes)
    history.blocks[:0] = residents
    history.categorize()
    return history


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


def _stretch(history: History, span: ProfilerSpan, origin_ns: int) -> _Stretch:
    levels = levels_bytes(history, origin_ns, span)
    return _Stretch(span.name.removeprefix(_PHASE), levels[0], max(levels))


def _logged(run: Runner, device: torch.device, locator: Locator | None) -> tuple[AllocationLog, list[Place]]:
    line_tracker = LineTracker(locator) if locator else None

    @contextlib.contextmanager
    def around(phase: str) -> Iterator[None]:
        with torch.profiler.record_function(_PHASE + phase), line_tracker or contextlib.nullcontext():
            yield

    # The follower sees one thread, and on a GPU the backward pass would run in another.
    # The allocator complains on standard error of each older block that is freed.
    with (
        profiling.native_stderr_closed(),
        logging_allocations(device) as log,
        torch.autograd.set_multithreading_enabled(False),
        run.guard.waiting(_GLOO_LINGER_S) if device.type == "cpu" else contextlib.nullcontext(),
    ):
        run(around)
    return log, list(line_tracker.places) if line_tracker else []
