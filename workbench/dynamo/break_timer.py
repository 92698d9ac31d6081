"""Times what runs outside graphs, and charges it to the frame whose break let it out.

A frame that ends in a break is charged from the end of its graph until the rest of the function is entered.
A frame that Dynamo skips is charged from start to end. Whatever is nested inside is taken out: graphs,
compiling, backward passes, other breaks, and the workbench's own work.
"""

from __future__ import annotations

import contextlib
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
class _Stretch:
    frame: FrameTrace | None
    """None for what is no frame: a graph, a compile, a call's bounds."""
    payer: FrameTrace | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stretches = [_Stretch(None, None)]
        self.since_ns = 0


class BreakTimer:
    def __init__(self) -> None:
        self.device: torch.device | None = None
        """An accelerator to wait for, so that a graph's kernels aren't charged to the break after it."""
        self.charges = BreakTimes(Counter(), set())
        self._thread = _Thread()

    def take(self) -> BreakTimes:
        """The charges since they were last taken."""
        charges, self.charges = self.charges, BreakTimes(Counter(), set())
        return charges

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.go_on()

    def stop(self) -> None:
        self._charge()
        self.start_graph()

    def start_graph(self) -> None:
        """As `stop`, but the time since the frame was entered, spent on the graph's inputs, is nobody's."""
        self._thread.stretches.append(_Stretch(None, None))

    def go_on(self) -> None:
        self._charge()
        self._end(None)
        self._restart()

    def enter(self, trace: FrameTrace, caller: CodeType) -> None:
        self._charge()
        payer, top = trace if trace.break_reports else None, self._thread.stretches[-1]
        running = top.frame and top.frame.compiled_code
        if trace.is_resumed and running and running() is caller:
            self._thread.stretches.pop()
            if trace.compiled_code is None and not (payer or trace.failure or trace.limit_hit):
                payer = top.payer  # No tensor work is left, and the rest of the function runs as Python.
        if payer or trace.compiled_code is None:
            self._thread.stretches.append(_Stretch(trace, payer))
        self._restart()

    def leave(self, trace: FrameTrace) -> None:
        self._charge()
        self._end(trace)
        self._restart()

    def _end(self, frame: FrameTrace | None) -> None:
        stretches = self._thread.stretches
        position = next((i for i in range(len(stretches) - 1, 0, -1) if stretches[i].frame is frame), None)
        if position is not None:
            ended, *unseen = stretches[position:]
            del stretches[position:]
            if frame is not None:
                self.charges.mingled.update((inner.payer, ended.payer) for inner in unseen if inner.payer)

    def _charge(self) -> None:
        if payer := self._thread.stretches[-1].payer:
            self.charges.time_ns[payer] += self._now_ns() - self._thread.since_ns

    def _restart(self) -> None:
        if self._thread.stretches[-1].payer:
            self._thread.since_ns = self._now_ns()

    def _now_ns(self) -> int:
        device = self.device
        if device is not None and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            torch.accelerator.current_stream(device).synchronize()
        return perf_counter_ns()
