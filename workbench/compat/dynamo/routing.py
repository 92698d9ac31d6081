"""Compiles the user's code again for the workbench, apart from what Dynamo has compiled for the user.

Capture has to see code that is already wrapped in ``torch.compile``, whether or not it has run, with its own
``fullgraph`` and ``dynamic`` settings. It must also leave the user's caches, recompile limits and shape
history as they were. ``set_stance`` does neither. A `Route` gives each compiled callable a copy of its frame
callback. The copy sends graphs to the route's handler, and keeps its results in separate cache entries.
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
from torch._dynamo.types import ConvertFrameReturn
from torch.fx import GraphModule

from workbench.compat import patches
from workbench.compat.dynamo import cache_entries, callbacks, compiled_globals, cure_settings, frame_observer
from workbench.compat.dynamo.tracing import Compiler, is_compile_wrapper, never_traced, without_lazy_graphs
from workbench.compat.runtime.autograd import is_in_backward
from workbench.diagnostics.frame_trace import FrameTrace

GraphHandler = Callable[[GraphModule, Sequence[Any], Compiler], Callable[..., Any]]
"""Takes a graph, its example inputs and the backend that the user had chosen for it."""

_HAS_REGIONS = hasattr(frame_cache, "set_eval_frame_isolate_recompiles_id")


class Observer(Protocol):
    """Follows the compiled code of a route as it runs."""

    forgives_users: bool
    """Whether code that the user compiled runs eagerly if Dynamo fails on it, as other code always does."""

    def calling(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context that encloses each call of a compiled callable."""

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context that encloses all of the route's own work on a frame."""

    def tracing(self, trace: FrameTrace, forgiving: bool) -> contextlib.AbstractContextManager[object]:
        """Returns a context that encloses Dynamo's work on a frame."""

    def enter(self, trace: FrameTrace, caller: CodeType) -> None:
        """Called just before the frame runs."""

    def leave(self, trace: FrameTrace) -> None:
        """Called when the frame has ended, but only for frames that run eagerly."""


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
        # Different code objects can compare equal, so the keys are ids. `_codes` keeps the objects alive.
        self._codes: dict[int, CodeType] = {}
        self._frame_states: dict[int, dict[str, Any]] = {}
        self._skipped: dict[object, tuple[ConvertFrameReturn, FrameTrace]] = {}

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
        """Removes the route's entries from Dynamo's caches, and its compiled functions from the globals."""
        self.is_open = False
        for code in self._codes.values():
            cache_entries.remove(code, self)
        compiled = (trace.compiled_code() for trace in self.traces if trace.compiled_code)
        compiled_globals.remove(filter(None, compiled))
        for held in (self._codes, self._callbacks, self._frame_states, self._skipped):
            held.clear()

    def _callback_for(self, original: Any) -> Any:
        callback = callbacks.users_callback(original)
        if not isinstance(callback, convert_frame.CatchErrorsWrapper):
            return callback
        if self._observer is not None:
            _enter_until_return(sys._getframe(1), self._observer.calling())
        # A callable that first appears in a measured backward pass belongs to a backend, such as Thunder.
        belongs_to_backend = not self.is_observed and original not in self._callbacks and is_in_backward()
        if belongs_to_backend or callbacks.needs_dynamo():
            return callback
        if _HAS_REGIONS:
            # Dynamo's wrapper, which called this, restores the previous region when it returns.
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
                self._count_guard_matches(result.guarded_code.guard_manager, trace)
            elif result.apply_to_code or not (_has_break_or_failure(trace) or trace.is_resumed):
                return result
            else:
                result = _ResultWithExitHook(result, functools.partial(observer.leave, trace))  # type: ignore[assignment]
        observer.enter(trace, caller)
        return result

    def _decide(self, callback: _Callback, frame: Any, entry: Any) -> tuple[ConvertFrameReturn, FrameTrace]:
        code = frame.f_code
        trace = frame_observer.new_trace(frame, is_users=callback.is_users, backend=callback.name)
        # Code that only the workbench compiles has its own key for each layer. Skipping it then affects
        # neither the user's compiled code nor other layers.
        key = (id(code), None) if callback.is_users else (id(code), "ours", trace.wrapped_id)
        if key in self._skipped:
            self._skipped[key][1].runs += 1
            return self._skipped[key]
        self._codes[id(code)] = code
        if self.is_observed and callback.is_users and trace.wrapped_id is None:
            trace.earlier_compiles = cache_entries.count_users(
                code, callback._torchdynamo_orig_backend.identity
            )
        result = self._trace(callback, frame, entry, trace)
        frame_observer.note_result(trace, result)
        if _has_break_or_failure(trace) or result.guarded_code is not None:
            self.traces.append(trace)
        if (
            result.guarded_code is None
            and result.apply_to_code
            and (
                _has_break_or_failure(trace)
                or (self.is_observed and trace.is_resumed)
                or cache_entries.has_users(code)
            )
        ):
            # Marking the code as skipped would stop the user's own compiles, and hide later runs from us.
            result = dataclasses.replace(result, apply_to_code=False)
            self._skipped[key] = result, trace
        return result, trace

    def _trace(self, callback: _Callback, frame: Any, entry: Any, trace: FrameTrace) -> ConvertFrameReturn:
        observer = self._observer
        is_forgiven = observer is not None and (observer.forgives_users or not callback.is_users)
        forgiving = is_forgiven and callback.allows_breaks
        frame_state = self._frame_states.setdefault(id(trace.code), {})
        with contextlib.ExitStack() as stack:
            stack.enter_context(cure_settings.overriding(trace))
            stack.enter_context(self._counting_only_own_entries(trace))
            stack.enter_context(without_lazy_graphs())
            if observer and frame_observer.may_be_traced(trace):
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

    def _count_guard_matches(self, guards: Any, trace: FrameTrace) -> None:
        # Guards outlive their entries. A strong reference to the route would keep the user's model alive.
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
            if frame_observer.is_torch_wrapper(trace.code) and not trace.is_users:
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
        self.is_users = backend.is_users
        self.name = cache_entries.name_of_backend(backend.users_compiler)
        self.allows_breaks = isinstance(converter, convert_frame.ConvertFrame)
        self.convert = convert_frame.CatchErrorsWrapper(
            converter._clone_with_backend(backend), original.hooks
        )

    def __call__(self, frame: Any, cache_entry: Any, users_frame_state: Any) -> ConvertFrameReturn:
        return self._route._convert(self, frame, cache_entry, sys._getframe(1).f_code)


class _ResultWithExitHook:
    """A callback's result that calls `on_exit` when it is freed. Dynamo holds it until the frame ends."""

    def __init__(self, result: ConvertFrameReturn, on_exit: Callable[[], None]) -> None:
        vars(self).update(vars(result))
        self._on_exit = on_exit

    @never_traced
    def __del__(self) -> None:
        self._on_exit()


def _has_break_or_failure(trace: FrameTrace) -> bool:
    return bool(trace.break_reports or trace.failure or trace.limit_hit)


def _enter_until_return(wrapper: FrameType, context: contextlib.AbstractContextManager[object]) -> None:
    """Enters `context` until the compiled callable returns. `wrapper` is that callable's frame."""
    if is_compile_wrapper(wrapper.f_code):
        context.__enter__()
        wrapper.f_locals["cleanups"].append(lambda: context.__exit__(None, None, None))
