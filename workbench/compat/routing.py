"""A private Dynamo inside the user's process.

Capture has to see code that is compiled already, warm or not, with its own ``fullgraph`` and ``dynamic``
settings, and must leave the user's caches, limits and shape history as they were. ``set_stance`` does
neither. Every compiled callable asks one function for its frame callback on entry; a `Route` answers in
that function's place, with a copy of the callback that compiles into cache entries of the route's own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_cache
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.types import ConvertFrameReturn, FrameAction
from torch._higher_order_ops import utils as higher_order
from torch.fx import GraphModule

from workbench.compat import trace_log
from workbench.compat.tracing import Compiler, is_compile_wrapper, without_lazy_graphs

GraphHandler = Callable[[GraphModule, Sequence[Any], Compiler], Callable[..., Any]]
"""Takes a graph, its example inputs and the backend that the user had chosen for it."""

_users_callback = eval_frame._callback_from_stance
_HAS_REGIONS = hasattr(frame_cache, "set_eval_frame_isolate_recompiles_id")

# Dynamo counts an entry toward a frame's recompile limit only if the frame holds every live object in
# the entry's `id_matched_objs`. No frame has a local of this name.
_UNCOUNTED = "<workbench>"
_ALWAYS_ALIVE: weakref.ref[object] = weakref.ref(torch)


@dataclass
class FrameTrace:
    """One attempt of Dynamo's to compile a frame."""

    code: CodeType
    runs: int = 1
    break_reports: list[str] = field(default_factory=list)
    failed_guards: list[str] = field(default_factory=list)
    compile_s: float = 0.0
    error: Exception | None = None
    limit_hit: bool = False


class _Nesting(threading.local):
    inside_backend = False


_nesting = _Nesting()


@contextlib.contextmanager
def _answering(callback_for: Callable[[Any], Any]) -> Iterator[None]:
    previous = eval_frame._callback_from_stance
    eval_frame._callback_from_stance = callback_for  # type: ignore[assignment]
    try:
        yield
    finally:
        eval_frame._callback_from_stance = previous


def unrouted() -> contextlib.AbstractContextManager[None]:
    """Suspends whatever route is active."""
    return _answering(_users_callback)


def all_eager() -> contextlib.AbstractContextManager[None]:
    """Makes compiled callables run as the plain Python that they wrap."""
    return _answering(lambda callback: _users_callback(callback) if _needs_dynamo() else None)


def _needs_dynamo() -> bool:
    """Whether the caller is a backend, or an operator such as ``torch.cond`` that compiles internally."""
    return _nesting.inside_backend or getattr(higher_order, "_in_hop_compile", bool)()


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Route:
    """While `active`, every compiled callable is traced afresh and its graphs go to `handler`.

    With `observe`, graph breaks and the runs of each frame are recorded in `traces`, at some cost in speed.
    A frame that Dynamo fails on runs eagerly, with the error in its trace, if `forgiving` says so of the
    frame's backend. `around_trace` is told whether it did, and gives a context for observed tracing.
    `around_call` gives one for each call of a compiled callable.
    """

    def __init__(
        self,
        handler: GraphHandler,
        *,
        observe: bool = False,
        forgiving: Callable[[object], bool] = lambda backend: False,
        around_trace: Callable[[bool], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        around_call: Callable[[], contextlib.AbstractContextManager[object]] | None = None,
    ) -> None:
        self._around_call = around_call
        self.traces: list[FrameTrace] = []
        self.tracing: CodeType | None = None
        self.is_open = True
        self._handler = handler
        self._observe = observe
        self._forgiving = forgiving
        self._around_trace = around_trace
        self._callbacks: dict[object, _Callback] = {}
        self._regions: dict[int, int] = {}
        self._shape_history: Any = None
        # Equal code objects compare equal, so these go by id, and `_codes` keeps the ids in use.
        self._codes: dict[int, CodeType] = {}
        self._frame_states: dict[int, dict[str, Any]] = {}
        self._given_up: dict[int, tuple[ConvertFrameReturn, FrameTrace]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        users_history, pgo._CODE_STATE = pgo._CODE_STATE, self._shape_history
        try:
            with _answering(self._callback_for):
                yield
        finally:
            self._shape_history, pgo._CODE_STATE = pgo._CODE_STATE, users_history

    def close(self) -> None:
        """Takes the route's entries and marks out of Dynamo's caches."""
        self.is_open = False
        for code in self._codes.values():
            entries = frame_cache._debug_get_cache_entry_list(code)
            if any(_is_in_use(entry) for entry in entries):
                # Dynamo can't delete a single entry. An invalidated one holds nothing and never matches.
                for entry in entries:
                    if self._owns(entry):
                        _retire(entry)
            else:
                del entries
                frame_cache.reset_code(code)
        for held in (self._codes, self._callbacks, self._frame_states, self._given_up):
            held.clear()

    def _owns(self, entry: Any) -> bool:
        return isinstance(entry.backend, _RoutedBackend) and entry.backend.route is self

    def _callback_for(self, original: Any) -> Any:
        callback = _users_callback(original)
        if not isinstance(callback, convert_frame.CatchErrorsWrapper):
            return callback
        if self._around_call is not None:
            _until_return(sys._getframe(1), self._around_call())
        # What is first met in the backward pass of a measured step is a backend's own: Thunder's, for one.
        is_backends = not self._observe and original not in self._callbacks and _is_in_backward()
        if is_backends or _needs_dynamo():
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

    def _convert(self, callback: _Callback, frame: Any, cache_entry: Any) -> ConvertFrameReturn:
        code = frame.f_code
        if id(code) in self._given_up:
            result, trace = self._given_up[id(code)]
            trace.runs += 1
            return result
        self._codes[id(code)] = code
        trace = FrameTrace(code)
        start_s = time.perf_counter()
        result = self._trace(callback, frame, cache_entry, trace)
        trace.compile_s = time.perf_counter() - start_s
        trace.limit_hit = result.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY
        eventful = bool(trace.break_reports or trace.error or trace.limit_hit)
        if eventful or result.guarded_code is not None:
            self.traces.append(trace)
        if result.guarded_code is not None:
            if trace.break_reports:
                _count_matches(result.guarded_code.guard_manager, trace)
        elif result.apply_to_code and (eventful or _has_users_entries(code)):
            # A mark on the code would stop the user's own compiles, and hide later runs from us.
            result = dataclasses.replace(result, apply_to_code=False)
            self._given_up[id(code)] = result, trace
        return result

    def _trace(self, callback: _Callback, frame: Any, entry: Any, trace: FrameTrace) -> ConvertFrameReturn:
        forgiving = callback.allows_breaks and self._forgiving(callback.users_backend)
        frame_state = self._frame_states.setdefault(id(trace.code), {})
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._counting_only_own_entries(trace.code))
            stack.enter_context(without_lazy_graphs())
            if self._observe and not torch._dynamo.trace_rules.check(trace.code):
                stack.enter_context(trace_log.listening_to_dynamo(trace.break_reports, trace.failed_guards))
                stack.enter_context(self._around_trace(forgiving))
            stack.callback(setattr, self, "tracing", self.tracing)
            self.tracing = trace.code
            try:
                return callback.convert(frame, entry, frame_state)
            except Exception as error:
                if not forgiving:
                    raise
                trace.error = error.with_traceback(None)
                return ConvertFrameReturn()

    @contextlib.contextmanager
    def _counting_only_own_entries(self, code: CodeType) -> Iterator[None]:
        others = [e.guard_manager for e in frame_cache._debug_get_cache_entry_list(code) if not self._owns(e)]
        hidden = [guards for guards in others if _UNCOUNTED not in guards.id_matched_objs]
        config = torch._dynamo.config
        limits = {"accumulated_recompile_limit": config.accumulated_recompile_limit + len(others)}
        if code.co_filename == torch._dynamo.external_utils.__file__:
            # All of torch's own layers enter Dynamo through one wrapper, and so would share one limit.
            limits["recompile_limit"] = config.accumulated_recompile_limit
        for guards in hidden:
            guards.id_matched_objs[_UNCOUNTED] = _ALWAYS_ALIVE
        try:
            with config.patch(limits):
                yield
        finally:
            for guards in hidden:
                del guards.id_matched_objs[_UNCOUNTED]


class _RoutedBackend:
    """What Dynamo files a route's entries under. Equal where the user's backends are equal."""

    __name__ = "workbench"

    def __init__(self, route: Route, users_compiler: Compiler) -> None:
        self.route = route
        self.users_compiler = users_compiler
        self.identity = eval_frame.innermost_backend(users_compiler)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RoutedBackend) and (self.route, self.identity) == (
            other.route,
            other.identity,
        )

    def __hash__(self) -> int:
        return id(self.route)

    def __call__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = _as_backend(self.route._handler)(graph, example_inputs, self.users_compiler)
        return _as_backend(compiled)


def _as_backend(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with routes switched off inside it: a backend may call ``torch.compile`` itself."""

    def call(*args: Any) -> Any:
        outer, _nesting.inside_backend = _nesting.inside_backend, True
        try:
            return fn(*args)
        finally:
            _nesting.inside_backend = outer

    return call


class _Callback:
    """A route's copy of a compiled callable's frame callback."""

    def __init__(self, route: Route, original: Any) -> None:
        converter = original._torchdynamo_orig_backend
        backend = _RoutedBackend(route, converter._torchdynamo_orig_backend)
        self._route = route
        self._torchdynamo_orig_backend = backend
        self.users_backend = getattr(backend.identity, "compiler_fn", backend.identity)
        self.allows_breaks = isinstance(converter, convert_frame.ConvertFrame)
        self.convert = convert_frame.CatchErrorsWrapper(
            converter._clone_with_backend(backend), original.hooks
        )

    def __call__(self, frame: Any, cache_entry: Any, users_frame_state: Any) -> ConvertFrameReturn:
        return self._route._convert(self, frame, cache_entry)


def _until_return(wrapper: FrameType, context: contextlib.AbstractContextManager[object]) -> None:
    """Enters `context`, and has the compiled callable whose frame this is leave it as it returns."""
    if is_compile_wrapper(wrapper.f_code):
        context.__enter__()
        wrapper.f_locals["cleanups"].append(lambda: context.__exit__(None, None, None))


def _count_matches(guards: Any, trace: FrameTrace) -> None:
    def count(frame_locals: object) -> bool:
        trace.runs += 1
        return True

    # An epilogue guard runs last, and only if all the others passed.
    guards.root.add_epilogue_lambda_guard(count, ["workbench counts runs"], None)


def _is_users(entry: Any) -> bool:
    retired = _UNCOUNTED in entry.guard_manager.id_matched_objs
    return not retired and not isinstance(entry.backend, _RoutedBackend)


def _is_in_use(entry: Any) -> bool:
    return _is_users(entry) or (isinstance(entry.backend, _RoutedBackend) and entry.backend.route.is_open)


def _has_users_entries(code: CodeType) -> bool:
    return any(_is_users(entry) for entry in frame_cache._debug_get_cache_entry_list(code))


def _retire(entry: Any) -> None:
    tombstone = DeletedGuardManagerWrapper("the entry of a finished workbench run")
    tombstone.id_matched_objs[_UNCOUNTED] = _ALWAYS_ALIVE
    entry.guard_manager.extra_state.invalidate(entry, tombstone)
