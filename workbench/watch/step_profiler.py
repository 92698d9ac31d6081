"""Runs a few real steps under torch's profiler, with their source lines and their allocations."""

from __future__ import annotations

import contextlib
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from workbench.compat.runtime import profiling
from workbench.compat.runtime.allocations import AllocationLog, read_log
from workbench.compat.runtime.frames import Locator, Place
from workbench.measure.allocation_history import LineTracker, Origins
from workbench.options import Window
from workbench.state.residents import Resident, residents_of
from workbench.watch import holders
from workbench.watch.holders import Holder
from workbench.watch.memory_meter import MemoryMeter

_MOST_ATTEMPTS = 3
_MOST_LINE_EVENTS = 200_000
_FIRST_STEADY_STEP = 2
"""Step 0 makes the optimizer's state, and step 1 is where Dynamo usually finds dynamic sizes."""


@dataclass
class ProfiledSteps:
    """Times are on the clock of ``time.time_ns``."""

    start_ns: int
    start_bytes: int | None
    residents: list[Resident]
    ends_ns: dict[int, int] = field(default_factory=dict)
    """When each step ended, by its number."""
    phases: list[tuple[int, str]] = field(default_factory=list)
    """When each phase began."""
    trace_file: Path | None = None
    log: AllocationLog = field(default_factory=AllocationLog)
    end_residents: list[Resident] = field(default_factory=list)
    has_allocations: bool = False
    places: list[Place] = field(default_factory=list)
    holder: Holder | None = None


def planned_steps(window: Window) -> range:
    """Most steps stay outside the profiler, so that there is a typical time."""
    if window.stop is not None and window.stop - window.start < 5:
        return range(window.stop - 1, window.stop)
    first = max(window.start, _FIRST_STEADY_STEP)
    return range(first, first + 2)


class StepProfiler:
    """If the planned steps come later, step 0 is profiled too, in case the job is too short to reach them."""

    def __init__(self, window: Window, *, with_trace: bool) -> None:
        self.result: ProfiledSteps | None = None
        self.why_not: str | None = None
        self.is_starting = self.is_provisional = False
        self._window, self._planned, self._with_trace = window, planned_steps(window), with_trace
        self._thread = threading.get_ident()
        self._attempts = self._calls_left = 0
        self._running: ProfiledSteps | None = None
        self._stack = contextlib.ExitStack()
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()

    def wants(self, step: int, *, follows_a_compile: bool) -> bool:
        is_done = self.result is not None and not self.is_provisional
        if self.is_running or is_done or self.why_not or self._attempts >= _MOST_ATTEMPTS:
            return False
        if 0 < step < self._planned.start or step not in self._window:
            return False
        return not follows_a_compile or step + 1 not in self._window

    def start(
        self,
        step: int,
        meter: MemoryMeter,
        device: torch.device,
        owners: Callable[[], Sequence[Any]],
        most_calls: int,
    ) -> None:
        """`owners` gives the job's modules and optimizers. After `most_calls` model calls, it stops early."""
        if threading.get_ident() != self._thread:
            self.why_not = "the steps ran in another thread than the one that started the capture"
        elif cause := profiling.why_not_profiled(device):
            self.why_not = cause
        if self.why_not:
            return
        self.is_provisional = step < self._planned.start
        self._attempts, self._calls_left = self._attempts + 1, most_calls
        self._meter, self._device, self._owners = meter, device, owners
        residents = residents_of(owners(), device)
        options = {"use_device": "cuda", "profile_memory": True} if device.type == "cuda" else {}
        self.is_starting = True
        try:
            self._profiler = self._stack.enter_context(profiling.profiling(**options))
        finally:
            self.is_starting = False
        self._lines = LineTracker(Locator(for_a_job=True), _MOST_LINE_EVENTS)
        self._has_lines = sys.gettrace() is None  # A debugger or a coverage tool keeps its trace function.
        meter.start_log()
        self._running = ProfiledSteps(time.time_ns(), meter.current_bytes(), residents)
        self.phase_began("other")

    def phase_began(self, phase: str) -> None:
        if self._running is not None and threading.get_ident() == self._thread:
            self._running.phases.append((time.time_ns(), phase))
            if self._has_lines:
                # A data set's Python can be most of a step's lines, and tracing would slow it greatly.
                self._lines.follow_this_thread(phase not in ("data", "workbench"))

    def call_began(self) -> bool:
        """Says whether the profiler may go on."""
        self._calls_left -= 1
        return self._calls_left >= 0

    def extend_step_0(self) -> None:
        """Is called at each boundary of step 0. A provisional profile that lacks a part of it is dropped."""
        if self._running is None:
            self.result = None
        else:
            self._running.ends_ns[0] = time.time_ns()

    def step_ended(self, step: int, *, is_certain: bool) -> bool:
        """Says whether the profiler may go on. A step 0 that isn't certain may turn out to be longer."""
        if (running := self._running) is None or threading.get_ident() != self._thread:
            return False
        if step in self._window:
            running.ends_ns[step] = time.time_ns()
        if not self._planned.start and not is_certain:
            return True
        return len(running.ends_ns) < len(self._planned) and step + 1 in self._window

    def steps_renumbered(self) -> None:
        """All that has run so far turns out to belong to step 0."""
        if self._running is not None:
            self._running.ends_ns.clear()
            if self._planned.start and not self.is_provisional:
                self.stop()
        self.result, self._attempts = None, 0

    def stop(self) -> None:
        """Keeps the steps that have ended, if there are any."""
        if (steps := self._running) is None or threading.get_ident() != self._thread:
            return
        self._running = None
        with self._stack:
            if self._has_lines:
                self._lines.follow_this_thread(False)
        profiler, lines = self._profiler, self._lines
        del self._profiler, self._lines
        if steps.ends_ns:
            steps.log, steps.places = read_log(profiler, self._device), list(lines.places)
        allocations = self._meter.take_log(steps.log.allocations)
        if not steps.ends_ns:
            return
        steps.end_residents = residents_of(self._owners(), self._device)
        steps.log.allocations, steps.has_allocations = allocations or [], allocations is not None
        if not self.is_provisional:
            steps.holder = holders.find(
                steps.log.allocations, list(steps.ends_ns.values()), Origins(steps.log, steps.places)
            )
        if self._with_trace:
            self._folder = self._folder or tempfile.TemporaryDirectory()
            steps.trace_file = Path(self._folder.name, "trace.json")
            with profiling.native_stderr_closed():
                profiler.export_chrome_trace(str(steps.trace_file))
        self.result = steps
