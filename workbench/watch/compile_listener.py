"""Collects the compiles that really happen in a job, and says how long each one held the job up."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from workbench.compat.dynamo import compile_phases, job_compiles
from workbench.compat.dynamo.tracing import compiling_library
from workbench.compat.runtime import job_hooks
from workbench.diagnostics import compile_errors, compile_times, source_lines
from workbench.diagnostics.compile_times import Span
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.recompile_findings import CompiledCall
from workbench.dynamo.captured import Compiles


class CompileListener:
    """`compiling` encloses Dynamo's work on a frame, and `compiled` is then given the frame if it counts.

    `compiled_late` is given the microseconds of compiling that a backend had put off, as for a backward pass.
    """

    def __init__(
        self,
        compiling: Callable[[], contextlib.AbstractContextManager[object]],
        compiled: Callable[[FrameTrace], None],
        compiled_late: Callable[[float], None],
    ) -> None:
        self.call_number = 0
        """The number of the job's present model call."""
        self._compiling, self._compiled, self._compiled_late = compiling, compiled, compiled_late
        self._traces: list[FrameTrace] = []
        self._known_ids: dict[int, set[str | None]] = defaultdict(set)
        self._calls: dict[FrameTrace, CompiledCall] = {}
        self._spans: list[Span] = []
        self._late: list[Span] = []
        self._depth = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with job_compiles.listening(self._around_frame), compile_phases.listening(self._span_ended):
            yield

    @contextlib.contextmanager
    def _around_frame(self, trace: FrameTrace) -> Iterator[None]:
        library = compiling_library(trace.code)
        self._depth += 1
        try:
            with self._compiling():
                yield
        finally:
            self._depth -= 1
            if trace.compiled_code or trace.break_reports or trace.failure or trace.limit_hit:
                self._add_earlier_compiles(trace)
                self._traces.append(trace)
                self._known_ids[id(trace.code)].add(trace.compile_id)
                self._calls[trace] = CompiledCall(self.call_number, _follows_break(trace), True, library)
                self._compiled(trace)
            elif trace.skip_strategy is not None and (trace.is_resumed or id(trace.code) in self._known_ids):
                # A replay must lift the mark, to time the break before it or to see the earlier calls.
                self._traces.append(trace)

    def has_raised_after_a_graph(self) -> bool:
        """Whether Dynamo has just failed, after a graph break in the same call."""
        last = next(((trace, self._calls[trace]) for trace in self._traces[-1:] if trace.raised), None)
        if last is None or last[1].number != self.call_number:
            return False
        return last[0].is_resumed or last[1].follows_break

    def _add_earlier_compiles(self, trace: FrameTrace) -> None:
        """Compiles from before the job was watched are known only by the guards of theirs that failed."""
        known = self._known_ids[id(trace.code)]
        for guard in reversed(trace.failed_guards):
            is_another_layer = trace.wrapped_id is not None and guard.cause in ("identity", "type")
            if guard.compile_id not in known and not is_another_layer:
                known.add(guard.compile_id)
                earlier = FrameTrace(trace.code, weakref.ref(trace.code), guard.compile_id, is_users=True)
                earlier.wrapped_id, earlier.naming = trace.wrapped_id, trace.naming
                self._traces.append(earlier)

    def _span_ended(self, span: Span) -> None:
        if job_hooks.is_suspended():
            return
        self._spans.append(span)
        if not self._depth:
            # Spans end innermost first, so those that began inside this one have been reported already.
            time_ns = span.end_ns - span.start_ns
            while self._late and self._late[-1].start_ns >= span.start_ns:
                inner = self._late.pop()
                time_ns -= inner.end_ns - inner.start_ns
            self._late.append(span)
            self._compiled_late(max(time_ns, 0) / 1000)

    def result(
        self, recorded: Collection[FrameTrace], later: Collection[FrameTrace], error: BaseException | None
    ) -> Compiles:
        """`recorded` are the compiles in the window, and `later` those after it. `error` ended the job."""
        traces = compile_errors.without_users_errors(self._traces, error) if error else self._traces
        phases_s = compile_times.by_trace([trace for trace in traces if trace in self._calls], self._spans)
        calls = {trace: self._calls[trace] for trace in traces if trace in recorded}
        return Compiles(traces, calls, {trace: phases_s.get(trace, {}) for trace in traces}, frozenset(later))


def _follows_break(trace: FrameTrace) -> bool:
    """Whether other code of the user's has run between the compiled callable's entry and this frame."""
    for caller in reversed(trace.callers):
        if caller.function == "compile_wrapper":
            break
        if not source_lines.is_machinery(caller.file):
            return True
    return False
