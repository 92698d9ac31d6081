"""Observes compiled code as it runs, and records its graph breaks, recompiles, failures and compile times."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import traceback
import weakref
from collections.abc import Iterator
from types import CodeType

import torch.distributed as dist
from torch.fx import GraphModule

from workbench.compat.dynamo import compile_phases, frame_values, module_calls, tracing
from workbench.compat.runtime import autograd
from workbench.diagnostics import (
    compile_errors,
    compile_times,
    graph_breaks,
    recompile_findings,
    recompiles,
    source_lines,
)
from workbench.diagnostics.break_causes import CAUSES, OTHER
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.graph_breaks import BreakTimes
from workbench.diagnostics.recompile_findings import CompiledCall
from workbench.diagnostics.source_lines import SourceLine
from workbench.dynamo.break_timer import BreakTimer
from workbench.dynamo.captured import Capture, CapturedGraph, FrameCompile
from workbench.state.output_capture import OutputCapture


class CompileObserver:
    """Implements `routing.Observer`. With `users_backends`, compiled code runs under the user's backend."""

    def __init__(self, output_capture: OutputCapture, *, users_backends: bool) -> None:
        self.clock = BreakTimer()
        self.graph_ids: dict[FrameTrace, str] = {}
        self.is_repeating = False
        self._output_capture = output_capture
        self._users_backends = users_backends
        self._traces: list[FrameTrace] = []
        self._first_runs: dict[FrameTrace, int] | None = None
        self._warm_charges: list[BreakTimes] = []
        self._spans: list[compile_times.Span] = []
        self._calls: weakref.WeakKeyDictionary[FrameTrace, CompiledCall] = weakref.WeakKeyDictionary()
        self._depth = self._call_count = 0
        self._is_at_entry = False

    def forgives(self, backend: object) -> bool:
        # Code that the user didn't compile must still run if Dynamo fails on it.
        return backend is tracing.as_traced or not self._users_backends

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        self._call_count += self._depth == 0
        self._depth += 1
        self._is_at_entry = True
        try:
            with module_calls.undiverted(), self.clock.stopped():
                yield
        finally:
            self._depth -= 1

    def aside(self) -> contextlib.AbstractContextManager[None]:
        return self.clock.stopped()

    def tracing(self, trace: FrameTrace, forgiving: bool) -> contextlib.AbstractContextManager[None]:
        is_compiled = trace.is_users and self._users_backends
        library = _compiling_library(trace) if trace.is_users else None
        self._calls[trace] = CompiledCall(self._call_count, not self._is_at_entry, is_compiled, library)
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
                compile_phases.listening(self._spans),
                autograd.around_backward(lambda *_: self.clock.stop(), self.clock.resume),
            ):
                yield
        except Exception as error:
            self._explain(error)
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
    def repeating(self) -> Iterator[None]:
        """Encloses a warm run of the step, from which only the times of its graph breaks are kept."""
        self._first_runs = self._runs()
        self.clock.take()
        self.is_repeating = True
        try:
            yield
            self._warm_charges.append(self.clock.take())
        except Exception as error:
            # The graphs are still useful if the step can't run again. In a distributed job the error must be
            # raised, because other ranks may be waiting inside the step.
            if dist.is_available() and dist.is_initialized():
                raise
            self._output_capture.add("".join(traceback.format_exception(error)))

    def has_breaks(self) -> bool:
        return any(trace.break_reports and not trace.limit_hit for trace in self._traces)

    def has_raised(self) -> bool:
        return any(trace.raised for trace in self._traces)

    def result(self, graphs: list[CapturedGraph]) -> Capture:
        runs = self._runs()
        traces, phases_s = list(runs), compile_times.by_trace(list(runs), self._spans)
        rows = graph_breaks.rows(
            traces, runs, self._warm_charges if self.is_repeating else [self.clock.charges]
        )
        changes = list(recompiles.changes(traces, runs, phases_s))
        can_fix = any(not CAUSES.get(row.cause, OTHER).is_expected for row in rows)
        calls = {
            t: c if can_fix else dataclasses.replace(c, follows_break=False) for t, c in self._calls.items()
        }
        findings = [
            *(compile_errors.finding_of(trace) for trace in traces if trace.failure and not trace.limit_hit),
            *recompile_findings.findings(changes, calls),
            *recompile_findings.earlier(traces, tracing.recompile_limit()),
            *graph_breaks.findings(rows, is_warm=self.is_repeating),
        ]
        compiles = [
            FrameCompile(
                _source_of(trace),
                self.graph_ids.get(trace),
                trace.backend if self._calls[trace].is_compiled else None,
                phases_s[trace],
            )
            for trace in traces
            if not trace.limit_hit
        ]
        return Capture(graphs, rows, [change.row for change in changes], findings, compiles)

    def _runs(self) -> dict[FrameTrace, int]:
        if self._first_runs is not None:
            return self._first_runs
        return {trace: trace.runs for trace in self._traces if trace in self._calls}

    def _explain(self, error: Exception) -> None:
        self._traces = compile_errors.without_users_errors(self._traces, error)
        for trace in self._traces[-1:]:
            if trace.failure is None or not trace.raised or trace.failure.exception_id != id(error):
                continue
            if trace.limit_hit:
                found = [finding for finding in self.result([]).findings if finding.code == "recompile-limit"]
            else:
                found = [compile_errors.finding_of(trace)]
            if found:
                compile_errors.annotate(error, found[-1])


def _compiling_library(trace: FrameTrace) -> str | None:
    """Names the library that called ``torch.compile``: one that both defines the function and calls it."""
    library = source_lines.library_of(trace.code.co_filename)
    caller = tracing.caller_of_compiled()
    is_own = (
        library
        and caller
        and not source_lines.is_machinery(caller)
        and source_lines.library_of(caller) == library
    )
    return library if is_own else None


def _source_of(trace: FrameTrace) -> SourceLine:
    """Locates a frame. For one of torch's own frames, the line that called it is more useful."""
    where = source_lines.innermost([*trace.callers, trace.source]) or trace.source
    return dataclasses.replace(where, function=trace.naming.function)
