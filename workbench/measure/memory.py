"""The memory of one execution, from the allocator's own events, in a pass of its own."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from workbench.analysis.history import INPUTS, Block, History, Origin
from workbench.compat import profiling, tracing
from workbench.compat.allocations import OWN, Allocation, AllocationLog, Span, logging_allocations
from workbench.compat.frames import NOWHERE, Locator, Place, caller_of
from workbench.measure.workload import Runner, Workload

_PHASE, _PLACE = f"{OWN}phase ", f"{OWN}at "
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
    for key, size_bytes in workload.footprint.residents().items():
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


def _stretch(history: History, span: Span, origin_ns: int) -> _Stretch:
    bounds = ((time_ns - origin_ns) / 1000 for time_ns in span[:2])
    first, last = (
        bisect.bisect_left(history.times_us, bound, hi=len(history.times_us) - 1) for bound in bounds
    )
    levels = [0, *history.levels()[2].cumsum()][first : last + 1]
    return _Stretch(span.name.removeprefix(_PHASE), int(levels[0]), int(max(levels)))


def _logged(run: Runner, device: torch.device, locator: Locator | None) -> tuple[AllocationLog, list[Place]]:
    follower = _Follower(locator) if locator else None

    @contextlib.contextmanager
    def around(phase: str) -> Iterator[None]:
        with torch.profiler.record_function(_PHASE + phase), follower or contextlib.nullcontext():
            yield

    # The follower sees one thread, and on a GPU the backward pass would run in another.
    # The allocator complains on standard error of each older block that is freed.
    with (
        profiling.native_stderr_closed(),
        logging_allocations(device) as log,
        torch.autograd.set_multithreading_enabled(False),
        run.track.waiting(_GLOO_LINGER_S) if device.type == "cpu" else contextlib.nullcontext(),
    ):
        run(around)
    return log, list(follower.places) if follower else []


class _Follower:
    """Tells the profiler each change of line or module. A hook or a mode would alter what is allocated."""

    def __init__(self, locator: Locator) -> None:
        self.places: dict[Place, int] = {}
        self._locator = locator
        self._last: Place | None = None

    def __enter__(self) -> None:
        self._debugger = sys.gettrace()
        sys.settrace(self._called)

    def __exit__(self, *error: object) -> None:
        sys.settrace(self._debugger)

    @tracing.never_traced
    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        is_followed = self._locator.has_lines(frame) or frame.f_code.co_name == "forward"
        return self._moved if is_followed and not torch.compiler.is_compiling() else None

    @tracing.never_traced
    def _moved(self, frame: FrameType, event: str, argument: Any) -> Any:
        place = self._locator.place(caller_of(frame) if event == "return" else frame)
        if place != self._last or event == "line":
            self._last = place
            name = f"{_PLACE}{self.places.setdefault(place, len(self.places))}"
            with profiling.cheap_range(name + ("" if event == "line" else " again")):
                pass
        return self._moved


def history_of(log: AllocationLog, start_ns: float, end_ns: float, places: Sequence[Place] = ()) -> History:
    """Of the blocks that were allocated between two times."""
    history, origins = History(), _Origins(log, places)
    alive: dict[int, Block] = {}
    events: list[Allocation] = []
    for event in log.allocations:
        if not start_ns <= event.time_ns <= end_ns:
            continue
        if event.size_bytes > 0:
            alive[event.address] = Block(event.size_bytes, len(events), origins.at(event.time_ns))
            history.blocks.append(alive[event.address])
        elif event.address in alive:
            alive.pop(event.address).died = len(events)
        else:
            continue
        events.append(event)
    times_ns = [event.time_ns for event in events]

    def ticks(first_ns: int, last_ns: int) -> tuple[int, int]:
        return bisect.bisect_left(times_ns, first_ns), bisect.bisect_right(times_ns, last_ns)

    history.backward = [ticks(*bounds) for bounds in _backward_passes(log)]
    history.optimizer = [ticks(*span[:2]) for span in log.optimizer]
    history.times_us = [*((time_ns - start_ns) / 1000 for time_ns in times_ns), 0.0]
    if any(event.reserved_bytes for event in events):
        history.reserved_bytes = [*(event.reserved_bytes for event in events), events[0].reserved_bytes]
    return history


def _backward_passes(log: AllocationLog) -> Iterator[tuple[int, int]]:
    """Runs of autograd's steps with no forward operator between them."""
    others = sorted(span.start_ns for span in (*log.forward, *log.optimizer))
    for _, group in itertools.groupby(log.backward, lambda span: bisect.bisect(others, span.start_ns)):
        steps = list(group)
        yield steps[0].start_ns, steps[-1].end_ns


class _Origins:
    """A step of autograd's belongs to the line of its forward operator, unless it runs lines of its own."""

    def __init__(self, log: AllocationLog, places: Sequence[Place]) -> None:
        marks = [span for span in log.own if span.name.startswith(_PLACE)]
        self._times = [mark.start_ns for mark in marks]
        self._places = [places[int(mark.name.split()[2])] for mark in marks]
        self._is_return = [mark.name.endswith(" again") for mark in marks]
        self._backward = log.backward
        self._backward_times = [span.start_ns for span in log.backward]
        self._by_sequence = {span.sequence: self._place(span.start_ns)[0] for span in log.forward}

    def at(self, time_ns: int) -> Origin:
        place, since_ns = self._place(time_ns)
        if position := bisect.bisect(self._backward_times, time_ns):
            step = self._backward[position - 1]
            if since_ns < step.start_ns and time_ns <= step.end_ns:
                place = self._by_sequence.get(step.sequence, NOWHERE)
        return Origin(*place)

    def _place(self, time_ns: int) -> tuple[Place, float]:
        """And when its line began; never, if it was only returned to."""
        if not (position := bisect.bisect(self._times, time_ns)):
            return NOWHERE, -math.inf
        return self._places[position - 1], -math.inf if self._is_return[position - 1] else self._times[
            position - 1
        ]
