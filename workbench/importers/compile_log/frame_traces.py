"""Turns logged compiles into the `FrameTrace`s that a live run records, so that the same diagnoses apply.

Call it inside `source_lines.of_another_process`.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from workbench import units
from workbench.diagnostics import source_lines
from workbench.diagnostics.frame_trace import CompileError, FrameTrace
from workbench.diagnostics.guard_text import FailedGuard
from workbench.diagnostics.recompile_findings import CompiledCall
from workbench.diagnostics.source_lines import SourceLine, function_name, with_slashes
from workbench.diagnostics.values import Naming, TensorValue, Value
from workbench.importers.compile_log import entries
from workbench.importers.compile_log.compiles import Compile, bounded
from workbench.importers.compile_log.fx_text import FxGraph

UNKNOWN = SourceLine("<unknown>", 0, "<unknown>")
_LIMIT = re.compile(
    r"(?i)RecompileLimit|CacheLimit|recompile limit exceeded|(recompile|cache_size)_limit reached"
)
_BREAKS = ("Unsupported", "UserError")
_BACKEND_FAILURES = ("BackendCompilerFailed", "InductorError")
_BACKEND = re.compile(r"backend='([^'\n]{1,100})' raised:\s*")
_OLDER_TITLE = re.compile(r"^Reason: (?:Unsupported: )?", re.MULTILINE)
_FUNCTION_TYPES = (None, "function", "method", "builtin_function_or_method", "partial")
_ANY_FUNCTION = 0
"""The `wrapped_id` of all functions that torch wraps. Unlike its layers, they count as one frame."""
_FOLLOWING = 50
"""How many later compiles are searched for the one that resumes after a break."""


def _template(fn: Callable[..., object]) -> CodeType:
    """A log has only a function's name and place. The rest of its code object comes from this wrapper."""
    return (lambda *args, **kwargs: fn(*args, **kwargs)).__code__


def traces_of(compiles: Sequence[Compile], graphs: Mapping[Compile, FxGraph]) -> dict[Compile, FrameTrace]:
    """`compiles` are those of one process. A frame's code is the same object until Dynamo is reset."""
    codes: dict[str | None, CodeType] = {}
    latest: dict[int, FrameTrace] = {}
    found: dict[Compile, FrameTrace] = {}
    has_reports = any(each.break_reports for each in compiles)
    resumed_at: dict[tuple[SourceLine | None, str], int] = {}
    for position, logged in enumerate(compiles):
        frame, _, number = (logged.compile_id or "").rpartition("/")
        if number in ("", "0") or frame not in codes:
            codes[frame] = _code_at(logged.code or _first_line(graphs.get(logged)) or UNKNOWN)
        trace = _trace(logged, codes[frame], graphs.get(logged), latest.get(id(codes[frame])))
        if not trace.break_reports and (logged.has_damaged_break or not has_reports):
            following = compiles[position + 1 : position + _FOLLOWING]
            trace.break_reports = list(_from_restarts(logged, trace, following, resumed_at))
        _note_failure(logged, trace)
        found[logged] = latest[id(trace.code)] = trace
    return found


def _code_at(place: SourceLine) -> CodeType:
    return _template(print).replace(co_filename=place.file, co_name=place.function, co_firstlineno=place.line)


def _first_line(graph: FxGraph | None) -> SourceLine | None:
    lines = graph.quoted if graph else ()
    return next((line for line in lines if not source_lines.is_machinery(line.file)), None)


def _trace(logged: Compile, code: CodeType, graph: FxGraph | None, before: FrameTrace | None) -> FrameTrace:
    metrics = logged.metrics or entries.Metrics()
    config = settings_in(metrics.dynamo_config)
    trace = FrameTrace(
        code,
        compile_id=logged.compile_id,
        is_users=True,
        is_dynamic=config.get("assume_static_by_default") is False,
        config=config,
        break_reports=[
            _OLDER_TITLE.sub("Graph Break Reason: ", f"{text}\n\n") for text in logged.break_reports
        ],
        failed_guards=[_with_kind(guard, logged.values) for guard in logged.guards()],
        values=logged.values,
        side_effects=logged.side_effects,
    )
    trace.callers = _callers(logged, trace)
    trace.limit_hit = bool(_LIMIT.search(f"{metrics.fail_type} {(metrics.fail_reason or '')[:100]}"))
    if metrics.fail_type is None and (metrics.has_guarded_code is not False or logged.has_graph):
        trace.compiled_code = weakref.ref(code)
    if trace.limit_hit and before is not None:
        # Dynamo stops before it looks at the inputs, so the log has only the failed guards.
        trace.naming, trace.wrapped_id, trace.callers = before.naming, before.wrapped_id, before.callers
        trace.failed_guards = [dataclasses.replace(guard, new=None) for guard in trace.failed_guards]
    else:
        trace.naming, trace.wrapped_id = _naming(logged, trace.source, graph)
    if trace.naming.is_wrapper and not trace.callers and (first := _first_line(graph)):
        trace.callers = [first]  # A line of the wrapped function says more than one of torch's wrapper.
    if trace.wrapped_id == _ANY_FUNCTION:
        trace.matched_by_id = ["fn"]
    return trace


@functools.lru_cache(maxsize=16)
def settings_in(config: str | None) -> dict[str, Any]:
    """The flags and numbers of one of torch's configurations."""
    settings = entries.decode(config or "{}", dict[str, Any]) or {}
    return {name: value for name, value in settings.items() if isinstance(value, bool | int)}


def _callers(logged: Compile, trace: FrameTrace) -> list[SourceLine]:
    """Recent releases drop the last two callers from a compile's own stack, so any other one is preferred."""
    is_reached = any(with_slashes(line.file).endswith("/_dynamo/eval_frame.py") for line in logged.callers)
    known = logged.all_callers or (logged.callers if is_reached else [])
    callers = [dataclasses.replace(line, function=function_name(line.function)) for line in known]
    if logged.all_callers:
        return callers
    if trace.is_resumed:  # The function calls the rest of itself at the line of the break.
        return [*callers, trace.source]
    outside = (_split_stack(report, trace.source)[0] for report in trace.break_reports)
    return next(filter(None, outside), callers)


def _split_stack(report: str, function: SourceLine) -> tuple[list[SourceLine], list[SourceLine]]:
    """Gives the frames of a break's stack that lead to the function, and those that it calls."""
    stack = source_lines.frames_in(report.partition("User code traceback:")[2].partition("\n\n")[0])
    own = [
        n for n, line in enumerate(stack) if (line.file, line.function) == (function.file, function.function)
    ]
    return (stack[: own[0]], stack[own[-1] + 1 :]) if own else ([], [])


def _with_kind(guard: FailedGuard, values: Mapping[str, Value]) -> FailedGuard:
    """Writes the old length of a container as its new one is written."""
    new = values.get(guard.subject or "")
    is_length = guard.cause == "length" and guard.old and " of " in str(new)
    return dataclasses.replace(guard, old=f"{new.kind} of {guard.old}") if new and is_length else guard


def _naming(logged: Compile, source: SourceLine, graph: FxGraph | None) -> tuple[Naming, int | None]:
    """Also gives what tells apart the layers that enter Dynamo through torch's own wrapper."""
    if not with_slashes(source.file).endswith("/_dynamo/external_utils.py"):
        owner = logged.classes.get("self")
        return Naming(f"{owner}.{source.function}" if owner else source.function, {}), None
    if (layer := logged.classes.get("fn")) in _FUNCTION_TYPES:
        return Naming((_first_line(graph) or source).function, {}, is_wrapper=True), _ANY_FUNCTION
    shapes = tuple(
        v.shape for v in logged.values.values() if isinstance(v, TensorValue) and v.kind == "Parameter"
    )
    return Naming(f"{layer}.forward", {"fn": "self"}, is_wrapper=True), hash((layer, shapes))


def _report(reason: str, stack: Sequence[SourceLine]) -> str:
    frames = "".join(f'  File "{line.file}", line {line.line}, in {line.function}\n' for line in stack)
    return f"Graph Break Reason: {reason}\n\nUser code traceback:\n{frames}\n\n"


def _from_restarts(
    logged: Compile,
    trace: FrameTrace,
    following: Sequence[Compile],
    resumed_at: dict[tuple[SourceLine | None, str], int],
) -> Iterator[str]:
    """The reason for a restart has no line. The frame that resumes after the break starts at that line."""
    source = trace.source
    for reason in filter(None, (logged.metrics and logged.metrics.restart_reasons) or ()):
        resumes = (
            code.line
            for code in (each.code for each in following)
            if code and code != logged.code and code.file == source.file
            if function_name(code.function) == source.function != code.function
        )
        line = resumed_at.setdefault((logged.code, reason), next(resumes, source.line))
        yield _report(bounded(reason).strip("'"), [dataclasses.replace(source, line=line)])


def _note_failure(logged: Compile, trace: FrameTrace) -> None:
    metrics = logged.metrics
    if metrics is None or metrics.fail_type is None:
        return
    kind, reason = metrics.fail_type.removesuffix("'>").rpartition(".")[2], bounded(metrics.fail_reason or "")
    if trace.limit_hit:
        trace.raised = kind == "FailOnRecompileLimitHit"
        return
    is_break = kind in _BREAKS
    if is_break and (logged.break_reports or logged.has_damaged_break):
        trace.break_reports = trace.break_reports or [_report(reason, [trace.source])]
        return  # Dynamo has skipped the frame, which isn't an error.
    stack = source_lines.parse_stack(logged.error_text.rpartition("from user code:")[2])
    if "from user code:" not in logged.error_text:
        file, line = metrics.fail_user_frame_filename, metrics.fail_user_frame_lineno
        stack = [SourceLine(file, line, trace.source.function)] if file and line else []
    if is_break:
        trace.break_reports = [_report(reason, stack or [trace.source])]
    backend = _BACKEND.match(reason)
    trace.backend = backend[1] if backend else "inductor"
    said = " ".join(
        reason[backend.end() if backend else 0 :].strip().split("\n\n")[0].split("  Hint: ")[0].split()
    )
    description = units.shortened(said if backend else f"{kind}: {said}", 400)
    trace.failure = CompileError(description, stack, is_break, kind in _BACKEND_FAILURES, False, 0)
    trace.raised = is_break or not (metrics.config_suppress_errors or trace.config.get("suppress_errors"))


def calls_of(traces: Sequence[FrameTrace], *, has_avoidable_breaks: bool) -> dict[FrameTrace, CompiledCall]:
    """The log doesn't mark calls. A new one begins at each frame that no graph break has led to."""
    found, number = {}, 0
    inlined: set[tuple[str, str]] = set()
    for trace in traces:
        source = trace.source
        follows_break = trace.is_resumed or (source.file, source.function) in inlined
        number += not follows_break
        for report in trace.break_reports:
            inlined.update((line.file, line.function) for line in _split_stack(report, source)[1])
        caller, library = source_lines.innermost(trace.callers), source_lines.library_of(source.file)
        is_librarys = caller and not follows_break and source_lines.library_of(caller.file) == library
        found[trace] = CompiledCall(
            number, follows_break and has_avoidable_breaks, True, library if is_librarys else None
        )
    return found
