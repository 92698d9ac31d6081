"""Clocks that charge all the time of a job to one phase at a time."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from workbench.record.schema import STEP_PHASES

OWN_WORK = "workbench"
"""The workbench's own work, such as copying a sample. It belongs to no step."""
IN_OPTIMIZER = "optimizer or closure"
"""Time inside ``optimizer.step()``, until it is known whether a closure of the job's has spent it."""
Reading = dict[str, float]
"""The microseconds of each phase since the clock started. It is empty until they are known."""


class PhaseClock:
    """Goes by the host's time until `follow_device` is called, and from then on by a GPU's.

    The host runs ahead of a GPU, so its time shows where the job waits, not which phase caused the wait. An
    event at each change of phase shows that. Events are read once they have passed, so nothing waits for one.
    """

    def __init__(self, now_ns: Callable[[], int] = time.perf_counter_ns) -> None:
        self.phase = "other"
        self._now_ns, self._since_ns = now_ns, now_ns()
        self._totals_us = dict.fromkeys((*STEP_PHASES, OWN_WORK, IN_OPTIMIZER), 0.0)
        self._record_event: Callable[[], Any] | None = None
        self._last_event: Any = None
        self._has_stopped = False
        self._queue: collections.deque[tuple[Any, Callable[[], object]]] = collections.deque()
        """What is to be done to the totals, each with the event that must pass first, if there is one."""

    def follow_device(self, record_event: Callable[[], Any]) -> None:
        """`record_event` gives a recorded CUDA event, or None while none may be recorded."""
        self.switch(self.phase)
        self._record_event, self._last_event = record_event, record_event()

    def switch(self, phase: str) -> None:
        if self._record_event is None:
            now_ns = self._now_ns()
            self._totals_us[self.phase] += (now_ns - self._since_ns) / 1000
            self._since_ns = now_ns
        else:
            with self._stopping_on_failure():
                self._switch_on_device(self._record_event())
        self.phase = phase

    def _switch_on_device(self, event: Any) -> None:
        if event is not None:
            if self._last_event is not None:
                self._do(functools.partial(self._charge, self.phase, self._last_event, event), event)
            self._last_event = event

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        """After a device assert, events raise. The job meets that error itself, and earlier steps stay."""
        try:
            yield
        except RuntimeError:
            self._record_event, self._last_event, self._has_stopped = lambda: None, None, True
            self._queue.clear()

    def move(self, source: str, target: str, time_us: float = float("inf")) -> None:
        """Takes time that was charged to one phase, by default all of it, and charges it to another."""
        self.switch(self.phase)
        self._do(functools.partial(self._move, source, target, time_us))

    def read(self) -> Reading:
        self.switch(self.phase)
        reading: Reading = {}
        self._do(lambda: reading.update(self._totals_us))
        return reading

    def finish(self) -> None:
        """Waits for the device once, so that every reading is known."""
        with self._stopping_on_failure():
            if self._last_event is not None:
                self._last_event.synchronize()
            self._catch_up()

    def _do(self, action: Callable[[], object], after: Any = None) -> None:
        if self._has_stopped:
            return
        self._queue.append((after, action))
        if after is not None or len(self._queue) == 1:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._queue and (self._queue[0][0] is None or self._queue[0][0].query()):
            self._queue.popleft()[1]()

    def _charge(self, phase: str, start: Any, end: Any) -> None:
        start.synchronize()  # It has passed already, unless the job has changed streams.
        self._totals_us[phase] += max(1000 * start.elapsed_time(end), 0)

    def _move(self, source: str, target: str, time_us: float) -> None:
        time_us = min(time_us, self._totals_us[source])
        self._totals_us[source] -= time_us
        self._totals_us[target] += time_us
