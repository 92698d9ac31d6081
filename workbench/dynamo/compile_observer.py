"""Observes compiled code as it runs, and records its graph breaks, recompiles, failures and compile times."""

from __future__ import annotations

import contextlib
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType

import torch.distributed as dist
from torch.fx import GraphModule

from workbench.compat.dynamo import compile_phases, frame_values, tracing
from workbench.compat.runtime import autograd
from workbench.diagnostics import (
    compile_errors,
    compile_times,
    source_lines,
)
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.graph_breaks import BreakTimes
from workbench.diagnostics.recompile_findings import CompiledCall
from workbench.diagnostics.source_lines import SourceLine
from workbench.dynamo import compile_report
from workbench.dynamo.break_timer import BreakTimer
from workbench.dynamo.captured import Compiles
from workbench.state.output_capture import OutputCapture


class CompileObserver:
    """Implements `routing.Observer`. Every run is inside either `counting` or `repeating`."""

    def __init__(self, output_capture: OutputCapture) -> None:
        self.clock = BreakTimer()
        self.graph_ids: dict[FrameTrace, str] = {}
        self.is_repeating = self.has_reached_breaks = False
        self.forgives_users = True
        self._output_capture = output_capture
        self._traces: list[FrameTrace] = []
        self._runs: Counter[FrameTrace] = Counter()
        self._warm_times: list[BreakTimes] = []
        self._spans: list[compile_times.Span] = []
        self._calls: weakref.WeakKeyDictionary[FrameTrace, CompiledCall] = weakref.WeakKeyDictionary()
        self._depth = self._call_count = 0
        self._is_at_entry = False

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        self._call_count += self._depth == 0
        self._depth += 1
        self._is_at_entry = True
        is_timed = self.is_repeating and self._depth == 1
        try:
            with self.clock.counting(1) if is_timed else contextlib.nullcontext(), self.clock.stopped():
                yield
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        is_timed = self.is_repeating and self._depth > 0
        with self.clock.stopped(), self.clock.counting(-1) if is_timed else contextlib.nullcontext():
            yield

    def tracing(self, trace: FrameTrace, forgiving: bool) -> contextlib.AbstractContextManager[None]:
        library = tracing.compiling_library(trace.code) if trace.is_users else None
        self._calls[trace] = CompiledCall(self._call_count, not self._is_at_entry, False, library)
        # Hide Dynamo's warnings about code that only the workbench compiles.
        return self._output_capture.diverted() if forgiving else contextlib.nullcontext()

    def enter(self, trace: FrameTrace, caller: CodeType) -> None:
        self._is_at_entry = False
        self.clock.enter(trace, caller)

    def leave(self, trace: FrameTrace) -> None:
        self.clock.leave(trace)

    @contextlib.contextmanager
    def following(self, traces: list[FrameTrace]) -> Iterator[None]:
        """`traces` is the list that the route fills."""
        self._traces = traces
        try:
            with (
                compile_phases.listening(self._spans.append),
                autograd.around_backward(lambda *_: self.clock.stop(), self.clock.resume),
            ):
                yield
        except Exception as error:
            self._traces = compile_errors.without_users_errors(self._traces, error)
            compile_report.explain(error, self.traced())
            raise

    @contextlib.contextmanager
    def excluding_own_work(self, trace: FrameTrace, graph: GraphModule) -> Iterator[None]:
        """Encloses the workbench's own work on a graph, so that it doesn't count as compile time."""
        start_ns = time.time_ns()
        trace.values.update(frame_values.of_graph(graph))
        self.clock.device = self.clock.device or frame_values.accelerator_of(graph)
        yield
        self._spans.append(compile_times.Span("workbench", start_ns, time.time_ns()))

    @contextlib.contextmanager
    def counting(self, calls: int, callers: Sequence[SourceLine]) -> Iterator[None]:
        """Encloses a run that stands for several calls. A sample gives the stack of its real call."""
        before = {trace: trace.runs for trace in self._traces}
        try:
            yield
        finally:
            ran = [
                trace for trace in self._traces if trace in self._calls and trace.runs > before.get(trace, 0)
            ]
            for trace in ran:
                self._runs[trace] += (trace.runs - before.get(trace, 0)) * calls
                if callers and trace not in before:
                    trace.callers = [*callers, *source_lines.inside_the_replay(trace.callers)]
            self.has_reached_breaks = any(trace.break_reports and not trace.limit_hit for trace in ran)

    @contextlib.contextmanager
    def repeating(self, calls: int = 1) -> Iterator[None]:
        """Encloses a warm run, from which only the times of its graph breaks are kept."""
        self.clock.take()
        self.is_repeating = True
        try:
            yield
            time_ns, inseparable, calls_ns = vars(self.clock.take()).values()
            self._warm_times.append(
                BreakTimes(
                    Counter({t: ns * calls for t, ns in time_ns.items()}), inseparable, calls_ns * calls
                )
            )
        except Exception as error:
            # The graphs are still useful if the step can't run again. In a distributed job the error must be
            # raised, because other ranks may be waiting inside the step.
            if dist.is_available() and dist.is_initialized():
                raise
            self._output_capture.add("".join(traceback.format_exception(error)))
        finally:
            self.is_repeating = False

    def has_raised(self) -> bool:
        return any(trace.raised for trace in self._traces)

    def traced(self, *, of_samples: bool = False) -> compile_report.Traced:
        """The warm runs of samples add up, while those of one step are repeats."""
        traces = [trace for trace in self._traces if trace in self._runs]
        calls = {trace: self._calls[trace] for trace in traces}
        times, period = self._warm_times, "per step"
        if of_samples:
            time_ns: Counter[FrameTrace] = Counter()
            for each in times:
                time_ns.update(each.time_ns)
            inseparable = {pair for each in times for pair in each.inseparable}
            total = BreakTimes(time_ns, inseparable, sum(each.calls_ns for each in times))
            times, period = [total], "over all recorded calls, in replay"
        compiles = Compiles(traces, calls, compile_times.by_trace(traces, self._spans))
        return compile_report.Traced(compiles, self._runs, self.graph_ids, times, period)
