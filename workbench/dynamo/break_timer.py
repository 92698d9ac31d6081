"""Times the code that runs outside graphs, and charges that time to the frame whose graph break caused it.

A frame that ends in a break is charged from the end of its graph until the rest of the function is entered. A
frame that Dynamo skips is charged from start to end. Nested work is subtracted: graphs, compiling, backward
passes, other breaks, and the workbench's own work.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter_ns
from types import CodeType

import torch

from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.graph_breaks import BreakTimes


@dataclass(frozen=True)
class _Interval:
    frame: FrameTrace | None
    """None for an interval that isn't a frame, such as a graph, a compile or a whole compiled call."""
    owner: FrameTrace | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.intervals = [_Interval(None, None)]
        self.since_ns = 0


class BreakTimer:
    def __init__(self) -> None:
        self.device: torch.device | None = None
        """An accelerator to wait for, so that a graph's kernels aren't charged to the break after it."""
        self.charges = BreakTimes(Counter(), set())
        self._calls_ns = 0
        self._thread = _Thread()

    def take(self) -> BreakTimes:
        """Returns the times charged since the last call, and resets them."""
        charges, self.charges = self.charges, BreakTimes(Counter(), set())
        calls_ns, self._calls_ns = self._calls_ns, 0
        return dataclasses.replace(charges, calls_ns=calls_ns)

    @contextlib.contextmanager
    def counting(self, sign: int) -> Iterator[None]:
        """Adds the enclosed time to that of the compiled calls, or takes it off."""
        start_ns = self._now_ns()
        try:
            yield
        finally:
            self._calls_ns += sign * (self._now_ns() - start_ns)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.resume()

    def stop(self) -> None:
        self._charge()
        self.start_graph()

    def start_graph(self) -> None:
        """Like `stop`, but doesn't charge the time since the frame was entered, which prepared the inputs."""
        self._thread.intervals.append(_Interval(None, None))

    def resume(self) -> None:
        self._charge()
        self._end(None)
        self._restart()

    def enter(self, trace: FrameTrace, caller: CodeType) -> None:
        self._charge()
        owner, top = trace if trace.break_reports else None, self._thread.intervals[-1]
        running = top.frame and top.frame.compiled_code
        if trace.is_resumed and running and running() is caller:
            self._thread.intervals.pop()
            if trace.compiled_code is None and not (owner or trace.failure or trace.limit_hit):
                owner = top.owner  # No tensor work is left, and the rest of the function runs as Python.
        if owner or trace.compiled_code is None:
            self._thread.intervals.append(_Interval(trace, owner))
        self._restart()

    def leave(self, trace: FrameTrace) -> None:
        self._charge()
        self._end(trace)
        self._restart()

    def _end(self, frame: FrameTrace | None) -> None:
        intervals = self._thread.intervals
        position = next((i for i in range(len(intervals) - 1, 0, -1) if intervals[i].frame is frame), None)
        if position is not None:
            ended, *unseen = intervals[position:]
            del intervals[position:]
            if frame is not None:
                self.charges.inseparable.update((inner.owner, ended.owner) for inner in unseen if inner.owner)

    def _charge(self) -> None:
        if owner := self._thread.intervals[-1].owner:
            self.charges.time_ns[owner] += self._now_ns() - self._thread.since_ns

    def _restart(self) -> None:
        if self._thread.intervals[-1].owner:
            self._thread.since_ns = self._now_ns()

    def _now_ns(self) -> int:
        device = self.device
        if device is not None and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            torch.accelerator.current_stream(device).synchronize()
        return perf_counter_ns()
