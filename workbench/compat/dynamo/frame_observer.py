"""Fills a `FrameTrace` with what Dynamo logs and raises while it compiles one frame."""

from __future__ import annotations

import contextlib
import traceback
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch._dynamo.types import FrameAction

from workbench.compat.dynamo import compile_log, cure_settings, frame_values, value_writers
from workbench.diagnostics import guard_text
from workbench.diagnostics.frame_trace import CompileError, FrameTrace
from workbench.diagnostics.source_lines import current_stack, parse_stack
from workbench.diagnostics.values import Value
from workbench.errors import describe


def new_trace(frame: Any, *, is_users: bool, backend: str) -> FrameTrace:
    wrapped_id = id(frame.f_locals.get("fn")) if is_torch_wrapper(frame.f_code) else None
    return FrameTrace(frame.f_code, is_users=is_users, backend=backend, wrapped_id=wrapped_id)


def is_torch_wrapper(code: CodeType) -> bool:
    """Whether this is the function that Dynamo puts around torch's built-in layers."""
    return code.co_filename == torch._dynamo.external_utils.__file__


def may_be_traced(trace: FrameTrace) -> bool:
    """Dynamo skips most of torch's own files, but it does trace the ``forward`` of torch's layers."""
    is_layer_code = trace.source.function == "forward" or is_torch_wrapper(trace.code)
    return is_layer_code or not torch._dynamo.trace_rules.check(trace.code)


def note_result(trace: FrameTrace, result: Any) -> None:
    """`result` is what Dynamo's frame callback returned."""
    trace.limit_hit |= result.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY
    if (guarded := result.guarded_code) is not None:
        trace.compiled_code, trace.compile_id = weakref.ref(guarded.code), str(guarded.compile_id)
        trace.matched_by_id = list(guarded.guard_manager.id_matched_objs)


def compile_error(error: BaseException) -> CompileError:
    exc = torch._dynamo.exc
    return CompileError(
        describe(error),
        parse_stack(str(error).partition("from user code:")[2]),
        isinstance(error, exc.Unsupported),
        hasattr(error, "inner_exception"),
        isinstance(error, exc.FailOnRecompileLimitHit),
        id(error),
    )


@contextlib.contextmanager
def observing(trace: FrameTrace, frame: Any) -> Iterator[None]:
    """Encloses Dynamo's work on a frame that hasn't run yet."""
    log = compile_log.DynamoLog()
    trace.is_dynamic = not torch._dynamo.config.assume_static_by_default
    trace.config = cure_settings.described()
    try:
        with log.listening():
            yield
    finally:
        trace.break_reports = log.breaks
        trace.failed_guards = [guard_text.read(text) for text in log.guards]
        if log.error is not None:
            _note_suppressed(trace, log.error)
            log.error = None
        trace.values.update(_values_of(trace, frame))
        trace.object_ids, trace.side_effects = frame_values.object_ids(frame), "\n".join(log.side_effects)
        for subject in {guard.subject for guard in trace.failed_guards if guard.subject}:
            if writer := value_writers.writer_of(subject, frame):
                trace.writers[subject] = writer
        trace.naming = frame_values.naming(frame)
        trace.callers = current_stack()


def note_eager_call(trace: FrameTrace, frame: Any) -> None:
    """Counts how many different compiles a frame that is past the recompile limit would have needed."""
    values = _values_of(trace, frame)
    # A guard on an object's identity or type can't be compared across calls, so each such call counts.
    is_known = all(g.subject in values and g.cause not in ("identity", "type") for g in trace.failed_guards)
    trace.eager_variants.add(frozenset(values.items()) if is_known and trace.failed_guards else trace.runs)


def _values_of(trace: FrameTrace, frame: Any) -> dict[str, Value]:
    values = frame_values.of_frame(frame)
    for subject in {guard.subject for guard in trace.failed_guards} - values.keys():
        if subject is not None and (value := frame_values.look_up(subject, frame)) is not None:
            values[subject] = value
    return values


def _note_suppressed(trace: FrameTrace, error: BaseException) -> None:
    """Dynamo silently skips a frame after some breaks, and after any error under ``suppress_errors``."""
    failure = compile_error(error)
    if not (failure.is_break or isinstance(error, torch._dynamo.exc.UserError)):
        trace.failure = trace.failure or failure
    elif not trace.break_reports:
        stack = "".join(traceback.format_list(getattr(error, "real_stack", None) or []))
        trace.break_reports.append(f"Graph Break Reason: {error}\n\nUser code traceback:\n{stack}\n\n")
