"""Reports each frame that Dynamo compiles for the user's own ``torch.compile``, and changes nothing.

Dynamo calls its frame callback only when no cache entry matches, so warm code pays nothing for this.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.fx import GraphModule

from workbench.compat import patches
from workbench.compat.dynamo import cache_entries, callbacks, frame_observer, frame_values
from workbench.compat.runtime import job_hooks
from workbench.diagnostics.frame_trace import FrameTrace

AroundFrame = Callable[[FrameTrace], contextlib.AbstractContextManager[object]]
"""Encloses Dynamo's work on a frame. The trace is complete when the context ends."""


@contextlib.contextmanager
def listening(around: AroundFrame) -> Iterator[None]:
    compiling: list[FrameTrace] = []

    def wrap(convert: Callable[..., Any]) -> Callable[..., Any]:
        def observed(callback: Any, frame: Any, *args: Any) -> Any:
            if (trace := _trace_for(callback, frame)) is None:
                return convert(callback, frame, *args)
            with around(trace), frame_observer.observing(trace, frame):
                compiling.append(trace)
                trace.start_ns = time.time_ns()
                try:
                    result = convert(callback, frame, *args)
                except Exception as error:
                    trace.failure, trace.raised = frame_observer.compile_error(error), True
                    trace.limit_hit = trace.failure.is_limit
                    raise
                finally:
                    trace.end_ns = time.time_ns()
                    compiling.remove(trace)
                frame_observer.note_result(trace, result)
                if result.apply_to_code and result.frame_exec_strategy.cur_action == FrameAction.SKIP:
                    trace.skip_strategy = result.frame_exec_strategy
            return result

        return observed

    def note_graph(output: Any, graph: GraphModule, *args: Any, **kwargs: Any) -> None:
        for trace in compiling[-1:]:
            trace.values.update(frame_values.of_graph(graph))

    with patches.wrapped(patches.CONVERT_FRAME, wrap), patches.observed(patches.CALL_BACKEND, note_graph):
        yield


@contextlib.contextmanager
def unskipped(traces: Iterable[FrameTrace]) -> Iterator[None]:
    """Lets a replay see the frames that Dynamo gave up on in the job, and then marks them again."""
    strategies = {id(t.code): (t.code, t.skip_strategy) for t in traces if t.skip_strategy is not None}
    try:
        for code, _ in strategies.values():
            set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))
        yield
    finally:
        for code, strategy in strategies.values():
            set_code_exec_strategy(code, strategy)  # type: ignore[arg-type]


def _trace_for(callback: Any, frame: Any) -> FrameTrace | None:
    compiler = getattr(callback._torchdynamo_orig_backend, "_torchdynamo_orig_backend", None)
    is_ours = job_hooks.is_suspended() or isinstance(compiler, cache_entries.RoutedBackend)
    if compiler is None or is_ours or callbacks.needs_dynamo():
        return None
    trace = frame_observer.new_trace(frame, is_users=True, backend=cache_entries.name_of_backend(compiler))
    return trace if frame_observer.may_be_traced(trace) else None
