"""A private Dynamo inside the user's process.

Capture has to see code that is compiled already, warm or not, with its own ``fullgraph`` and ``dynamic``
settings, and must leave the user's caches, limits and shape history as they were. ``set_stance`` does
neither. A `Route` gives each compiled callable a copy of its frame callback, which compiles into cache
entries of the route's own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch._C._dynamo import eval_frame as frame_cache
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.types import ConvertFrameReturn, FrameAction
from torch.fx import GraphModule

from workbench.compat import patches
from workbench.compat.dynamo import cache_entries, callbacks, compiled_globals, frame_observer
from workbench.compat.dynamo.tracing import Compiler, is_compile_wrapper, never_traced, without_lazy_graphs
from workbench.compat.runtime.autograd import is_in_backward
from workbench.diagnostics.frame_trace import FrameTrace

GraphHandler = Callable[[GraphModule, Sequence[Any], Compiler], Callable[..., Any]]
"""Takes a graph, its example inputs and the backend that the user had chosen for it."""

_HAS_REGIONS = hasattr(frame_cache, "set_eval_frame_isolate_recompiles_id")


class Observer(Protocol):
    """Follows the compiled code of a route as it runs."""

    def forgives(self, backend: object) -> bool:
        """Whether a frame of this backend's runs eagerly if Dynamo fails on it."""

    def calling(self) -> contextlib.AbstractContextManager[object]:
        """Around each call of a compiled callable."""

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """Around all that the route does about a frame."""

    def tracing(self, trace: FrameTrace, forgiving: bool) -> contextlib.AbstractContextManager[object]:
        """Around Dynamo's work on a frame."""

    def enter(self, trace: FrameTrace, caller: CodeType) -> None:
        """The frame is about to run."""

    def leave(self, trace: FrameTrace) -> None:
        """The frame has ended. Told only of those that run eagerly."""


class Route:
    """While `active`, every compiled callable is traced afresh and its graphs go to `handler`.

    With an `observer`, breaks, guards and the runs of each frame are recorded in `traces`, at some cost
    in speed.
    """

    def __init__(self, handler: GraphHandler, observer: Observer | None = None) -> None:
        self.traces: list[FrameTrace] = []
        self.tracing: FrameTrace | None = None
        self.is_open = True
        self.is_observed = observer is not None
        self.handler = handler
        self._observer = observer
        self._callbacks: dict[object, _Callback] = {}
        self._regions: dict[int, int] = {}
        self._shape_history: Any = None
        # Equal code objects compare equal, so these go by id, and `_codes` keeps the ids in use.
        self._codes: dict[int, CodeType] = {}
        self._frame_states: dict[int, dict[str, Any]] = {}
        self._given_up: dict[object, tuple[ConvertFrameReturn, FrameTrace]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with (
            patches.replaced(patches.SHAPE_HISTORY, self._shape_history),
            patches.replaced(patches.FRAME_CALLBACK, self._callback_for),
        ):
            try:
                yield
            finally:
                self._shape_history = pgo._CODE_STATE  # Dynamo creates it at the first compile.

    def close(self) -> None:
        """Takes the route's entries and marks out of Dynamo's caches."""
        self.is_open = False
        for code in self._codes.values():
            cache_entries.remove(code, self)
        compiled = (trace.compiled_code() for trace in self.traces if trace.compiled_code)
        compiled_globals.remove(filter(None, compiled))
        for held in (self._codes, self._callbacks, self._frame_states, self._given_up):
            held.clear()

    def _callback_for(self, original: Any) -> Any:
        callback = callbacks.users_callback(original)
        if not isinstance(callback, convert_frame.CatchErrorsWrapper):
            return callback
        if self._observer is not None:
            _until_return(sys._getframe(1), self._observer.calling())
        # What is first met in the backward pass of a measured step is a backend's own: Thunder's, for one.
        is_backends = not self.is_observed and original not in self._callbacks and is_in_backward()
        if is_backends or callbacks.needs_dynamo():
            return callback
        if _HAS_REGIONS:
            # The calling wrapper puts the region back as it returns.
            region = frame_cache.get_eval_frame_isolate_recompiles_id()
            if region not in self._regions:
                self._regions[region] = next(eval_frame._next_isolate_recompiles_id)
            frame_cache.set_eval_frame_isolate_recompiles_id(self._regions[region])
        if original not in self._callbacks:
            self._callbacks[original] = _Callback(self, callback)
        return self._callbacks[original]

    def _convert(self, callback: _Callback, frame: Any, entry: Any, caller: CodeType) -> ConvertFrameReturn:
        if (observer := self._observer) is None:
            return self._decide(callback, frame, entry)[0]
        with observer.aside():
            result, trace = self._decide(callback, frame, entry)
            if trace.limit_hit:
                frame_observer.note_eager_call(trace, frame)
            if result.guarded_code is not None:
                self._report_matches(result.guarded_code.guard_manager, trace)
            elif result.apply_to_code or not (_is_eventful(trace) or trace.is_resumed):
                return result
            else:
                result = _UntilExit(result, functools.partial(observer.leave, trace))  # type: ignore[assignment]
        observer.enter(trace, caller)
        return result

    def _decide(self, callback: _Callback, frame: Any, entry: Any) -> tuple[ConvertFrameReturn, FrameTrace]:
        code = frame.f_code
        wrapped_id = id(frame.f_locals.get("fn")) if _is_torchs_wrapper(code) else None
        # What we compile only to see its graphs shares no fate with the user's code, or with other layers.
        key = (id(code), None) if callback.is_users else (id(code), "ours", wrapped_id)
        if key in self._given_up:
            self._given_up[key][1].runs += 1
            return self._given_up[key]
        self._codes[id(code)] = code
        trace = FrameTrace(code, is_users=callback.is_users, backend=callback.name, wrapped_id=wrapped_id)
        if self.is_observed and callback.is_users and wrapped_id is None:
            trace.earlier_compiles = cache_entries.count_users(
                code, callback._torchdynamo_orig_backend.identity
            )
        result = self._trace(callback, frame, entry, trace)
        trace.limit_hit |= result.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY
        if _is_eventful(trace) or result.guarded_code is not None:
            self.traces.append(trace)
        if (guarded := result.guarded_code) is not None:
            trace.compiled_code, trace.compile_id = weakref.ref(guarded.code), str(guarded.compile_id)
            trace.matched_by_id = list(guarded.guard_manager.id_matched_objs)  # type: ignore[attr-defined]
        elif result.apply_to_code and (
            _is_eventful(trace) or (self.is_observed and trace.is_resumed) or cache_entries.has_users(code)
        ):
            # A mark on the code would stop the user's own compiles, and hide later runs from us.
            result = dataclasses.replace(result, apply_to_code=False)
            self._given_up[key] = result, trace
        return result, trace

    def _trace(self, callback: _Callback, frame: Any, entry: Any, trace: FrameTrace) -> ConvertFrameReturn:
        observer = self._observer
        forgiving = bool(observer and callback.allows_breaks and observer.forgives(callback.users_backend))
        frame_state = self._frame_states.setdefault(id(trace.code), {})
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._counting_only_own_entries(trace))
            stack.enter_context(without_lazy_graphs())
            if observer and _may_be_traced(trace):
                stack.enter_context(frame_observer.observing(trace, frame))
                stack.enter_context(observer.tracing(trace, forgiving))
            stack.callback(setattr, self, "tracing", self.tracing)
            self.tracing, trace.start_ns = trace, time.time_ns()
            try:
                return callback.convert(frame, entry, frame_state)
            except Exception as error:
                trace.failure = frame_observer.compile_error(error)
                trace.limit_hit, trace.raised = trace.failure.is_limit, not forgiving
                if forgiving:
                    return ConvertFrameReturn()
                if observer:
                    self.traces.append(trace)
                raise
            finally:
                trace.end_ns = time.time_ns()

    def _report_matches(self, guards: Any, trace: FrameTrace) -> None:
        # Weakly: guards outlive their entries, and would keep the user's model alive through the route.
        held = weakref.ref(self)

        def report(frame_locals: object) -> bool:
            # Dynamo also runs guards to explain a recompile.
            if (route := held()) and route._observer and route.tracing is None:
                trace.runs += 1
                route._observer.enter(trace, sys._getframe(1).f_code)
            return True

        # An epilogue guard runs last, and only if all the others passed.
        guards.root.add_epilogue_lambda_guard(report, ["workbench counts runs"], None)

    @contextlib.contextmanager
    def _counting_only_own_entries(self, trace: FrameTrace) -> Iterator[None]:
        config = torch._dynamo.config
        with cache_entries.counting_only(trace.code, self, is_users=trace.is_users) as others:
            limits = {"accumulated_recompile_limit": config.accumulated_recompile_limit + others}
            if _is_torchs_wrapper(trace.code) and not trace.is_users:
                # All of torch's own layers enter Dynamo through one wrapper, and so would share one limit.
                limits["recompile_limit"] = config.accumulated_recompile_limit
            with config.patch(limits):
                yield


class _Callback:
    """A route's copy of a compiled callable's frame callback."""

    def __init__(self, route: Route, original: Any) -> None:
        converter = original._torchdynamo_orig_backend
        backend = cache_entries.RoutedBackend(route, converter._torchdynamo_orig_backend)
        self._route = route
        self._torchdynamo_orig_backend = backend
        self.users_backend, self.is_users = backend.users_backend, backend.is_users
        self.name = getattr(backend.identity, "compiler_name", None) or getattr(
            self.users_backend, "__name__", type(self.users_backend).__name__
        )
        self.allows_breaks = isinstance(converter, convert_frame.ConvertFrame)
        self.convert = convert_frame.CatchErrorsWrapper(
            converter._clone_with_backend(backend), original.hooks
        )

    def __call__(self, frame: Any, cache_entry: Any, users_frame_state: Any) -> ConvertFrameReturn:
        return self._route._convert(self, frame, cache_entry, sys._getframe(1).f_code)


class _UntilExit:
    """A callback's answer. Dynamo holds it while the frame runs, so its end is the end of the frame."""

    def __init__(self, answer: ConvertFrameReturn, on_exit: Callable[[], None]) -> None:
        vars(self).update(vars(answer))
        self._on_exit = on_exit

    @never_traced
    def __del__(self) -> None:
        self._on_exit()


def _is_eventful(trace: FrameTrace) -> bool:
    return bool(trace.break_reports or trace.failure or trace.limit_hit)


def _may_be_traced(trace: FrameTrace) -> bool:
    """Of the code in the files that Dynamo skips, it does trace the ``forward`` of torch's layers."""
    is_layers = trace.source.function == "forward" or _is_torchs_wrapper(trace.code)
    return is_layers or not torch._dynamo.trace_rules.check(trace.code)


def _is_torchs_wrapper(code: CodeType) -> bool:
    return code.co_filename == torch._dynamo.external_utils.__file__


def _until_return(wrapper: FrameType, context: contextlib.AbstractContextManager[object]) -> None:
    """Enters `context`, and has the compiled callable whose frame this is leave it as it returns."""
    if is_compile_wrapper(wrapper.f_code):
        context.__enter__()
        wrapper.f_locals["cleanups"].append(lambda: context.__exit__(None, None, None))
