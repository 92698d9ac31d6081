"""Turns the allocator's events into a history of blocks, each with the line and module that allocated it."""

from __future__ import annotations

import bisect
import itertools
import math
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from workbench.compat.dynamo import tracing
from workbench.compat.runtime import profiling
from workbench.compat.runtime.allocations import OWN, Allocation, AllocationLog, ProfilerSpan
from workbench.compat.runtime.frames import NOWHERE, Locator, Place, caller_of
from workbench.record.memory_history import Block, History, Origin

_PLACE = f"{OWN}at "


class LineTracker:
    """Marks each change of line or module in the profiler's log.

    It uses ``sys.settrace``, because a hook or a dispatch mode would change what is allocated.
    """

    def __init__(self, locator: Locator, most_marks: float = math.inf) -> None:
        self.places: dict[Place, int] = {}
        self._locator = locator
        self._last: Place | None = None
        self._marks_left = most_marks

    def __enter__(self) -> None:
        self._debugger = sys.gettrace()
        sys.settrace(self._called)

    def __exit__(self, *error: object) -> None:
        sys.settrace(self._debugger)

    def follow_this_thread(self, is_followed: bool) -> None:
        """Unlike the context, this also follows the functions that are running already, such as a loop."""
        sys.settrace(None)
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]  # noqa: SLF001
        self._mark(self._locator.place(frames[0]), is_new_line=False)
        for frame in frames:
            is_traced = is_followed and self._locator.has_lines(frame)
            frame.f_trace = self._moved if is_traced else None
        del frames, frame  # A frame that refers to itself would keep its callers' tensors alive.
        if is_followed and self._marks_left > 0:
            sys.settrace(self._called)

    @tracing.never_traced
    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        is_followed = self._locator.has_lines(frame) or frame.f_code.co_name == "forward"
        return self._moved if is_followed and not torch.compiler.is_compiling() else None

    @tracing.never_traced
    def _moved(self, frame: FrameType, event: str, argument: Any) -> Any:
        place = self._locator.place(caller_of(frame) if event == "return" else frame)
        if place != self._last or event == "line":
            self._mark(place if self._marks_left > 0 else NOWHERE, is_new_line=event == "line")
            if self._marks_left < 0:
                sys.settrace(None)
        return self._moved

    def _mark(self, place: Place, *, is_new_line: bool) -> None:
        self._last, self._marks_left = place, self._marks_left - 1
        name = f"{_PLACE}{self.places.setdefault(place, len(self.places))}"
        with profiling.cheap_range(name + ("" if is_new_line else " again")):
            pass


def history_of(
    log: AllocationLog,
    start_ns: float,
    end_ns: float,
    places: Sequence[Place] = (),
    earlier: Mapping[int, Block] | None = None,
) -> History:
    """Builds the history of the blocks that were allocated between two times, and of `earlier` by address."""
    alive = dict(earlier or {})
    history, origins = History(list(alive.values())), Origins(log, places)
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


def levels_bytes(history: History, start_ns: int, span: ProfilerSpan) -> list[int]:
    """Lists the live bytes at the span's start and after each event in it. `history` began at `start_ns`."""
    bounds_us = ((time_ns - start_ns) / 1000 for time_ns in (span.start_ns, span.end_ns))
    first, last = (bisect.bisect_left(history.times_us, at, hi=len(history.times_us) - 1) for at in bounds_us)
    return [int(level) for level in [0, *history.levels()[2].cumsum()][first : last + 1]]


def _backward_passes(log: AllocationLog) -> Iterator[tuple[int, int]]:
    """Yields the bounds of each backward pass: autograd nodes with no forward operator between them."""
    others = sorted(span.start_ns for span in (*log.forward, *log.optimizer))
    for _, group in itertools.groupby(log.backward, lambda span: bisect.bisect(others, span.start_ns)):
        steps = list(group)
        yield steps[0].start_ns, steps[-1].end_ns


class Origins:
    """Finds the line and module that an allocation belongs to.

    An autograd node belongs to the line of its forward operator, unless it runs Python lines of its own.
    """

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

    def of_node(self, position: int) -> Origin:
        """The origin of the operator that made an autograd node."""
        return Origin(*self._by_sequence.get(position, NOWHERE))

    def lines(self) -> set[tuple[str, int]]:
        """Every line that ran."""
        return {(place.file, place.line) for place in self._places if place.file and place.line}

    def _place(self, time_ns: int) -> tuple[Place, float]:
        """Returns the place that was running at a time, and when its line began.

        The second value is minus infinity if a call only returned to that line.
        """
        if not (position := bisect.bisect(self._times, time_ns)):
            return NOWHERE, -math.inf
        mark = position - 1
        return self._places[mark], -math.inf if self._is_return[mark] else self._times[mark]
