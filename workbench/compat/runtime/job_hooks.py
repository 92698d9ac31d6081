"""Tells a listener when a job calls a model, runs backward, steps an optimizer or waits for data.

The job must run as it would without the hooks, and that includes Dynamo: it must never trace one, and no
guard may see one. Global module and optimizer hooks fail that test. So the patches that Dynamo could meet are
taken off while compiled code runs, and the others are in code that it never traces.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.nn import Module

from workbench.compat import patches
from workbench.compat.dynamo import callbacks, frame_observer, tracing
from workbench.compat.runtime import frame_result

FAILED = object()
End = Callable[[Any], None]
"""Is called with the result when the activity ends, or with `FAILED` if it raised."""
_MODULE_CALL = Module._wrapped_call_impl.__code__


class Listener(Protocol):
    """Each method is called as an activity starts. It gives None if it doesn't need to hear of the end."""

    def is_inside_a_call(self) -> bool:
        """Whether this thread's model calls are part of something else, and so of no interest."""

    def module_called(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None: ...

    def compiled_called(self, call: CompiledCall) -> End | None: ...

    def backward_started(self, roots: Iterable[Any]) -> End | None: ...

    def optimizer_started(self, optimizer: torch.optim.Optimizer | None) -> End | None:
        """The optimizer is None for ``zero_grad``."""

    def data_requested(self, loader: Any) -> End | None:
        """`loader` is a DataLoader whose iterator is being made, or the iterator when it gives a batch."""

    def profiler_requested(self) -> None:
        """Other code is about to start a profiler."""


class CompiledCall:
    """One call of the function that ``torch.compile`` returned. It must not outlive the listener's method."""

    def __init__(self, frame: types.FrameType) -> None:
        self._frame, self._locals = frame, frame.f_locals
        self.args: tuple[Any, ...] = self._locals["args"]
        self.kwargs: dict[str, Any] = self._locals["kwargs"]

    def target(self) -> Any:
        """The module, method or function that the user compiled."""
        fn = self._locals["fn"]
        if inspect.isfunction(fn) and frame_observer.is_torch_wrapper(fn.__code__):
            fn = getattr(fn, "__wrapped__", fn)
        return fn.__self__ if getattr(fn, "__name__", "").endswith("_call_impl") else fn

    def function(self) -> Callable[..., Any]:
        """The compiled callable itself, which a frame doesn't refer to, made again from its variables."""
        code = self._frame.f_code
        cells = (types.CellType(self._locals[name]) for name in code.co_freevars)
        return types.FunctionType(code, self._frame.f_globals, closure=tuple(cells))


class _Thread(threading.local):
    is_suspended = False
    compiled_depth = 0
    is_in_module = False
    hides = False
    """Whether this thread needs the patches that Dynamo could meet to be off."""


_thread = _Thread()
_installed: list[JobHooks] = []
"""Only the last of these is in force."""
# A watched job's children, such as a DataLoader's workers, aren't watched. Any other may start a capture.
os.register_at_fork(after_in_child=lambda: setattr(_thread, "is_suspended", bool(_installed)))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Hides what this thread does inside from any listener."""
    was_suspended, _thread.is_suspended = _thread.is_suspended, True
    try:
        for hooks in _installed:
            hooks.make_way_for_a_profiler()
        with unpatched_module_calls():
            yield
    finally:
        _thread.is_suspended = was_suspended


def unpatched_module_calls() -> contextlib.AbstractContextManager[None]:
    """Is needed around compiled code whose frame callback bypasses the hooks, as under a route."""
    return patches.removed(patches.MODULE_CALL)


def is_suspended() -> bool:
    return _thread.is_suspended


def _is_only_tracing() -> bool:
    """Whether torch is running the code to make a graph of it, and not for its results."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


_call_untraced = tracing.untraced(lambda end, result: end(result))


def _reported(end: End | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if end is None:
        return function(*args, **kwargs)
    try:
        result = function(*args, **kwargs)
    except BaseException:
        end(FAILED)
        raise
    end(result)
    return result


class JobHooks:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._patches = contextlib.ExitStack()
        self._switches: dict[patches.Target, Callable[[bool], None]] = {}
        """For the patches that Dynamo could meet."""
        self._hiding_threads = 0
        self._reports_only_optimizers = self._has_seen_a_scaler = False
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The hooks of an outer capture are off meanwhile."""
        with contextlib.ExitStack() as stack:
            for outer in _installed[-1:]:
                outer.make_way_for_a_profiler()
                outer._patches.close()
                stack.callback(outer._install)
            _installed.append(self)
            stack.callback(_installed.remove, self)
            stack.callback(self._patches.close)
            self._install()
            yield

    def _install(self) -> None:
        for patch in (
            patches.wrapped(patches.FRAME_CALLBACK, self._wrap_frame_callback),
            patches.wrapped(patches.RUN_BACKWARD, self._wrap_backward),
            patches.wrapped(patches.RANGE_ENTER, self._wrap_range_enter),
            patches.wrapped(patches.RANGE_EXIT, self._wrap_range_exit),
            patches.observed(patches.PREPARE_PROFILER, self.make_way_for_a_profiler),
            patches.observed(patches.ENABLE_PROFILER, self.make_way_for_a_profiler),
        ):
            self._patches.enter_context(patch)
        for target, wrap in (
            (patches.MODULE_CALL, lambda call: _ModuleCall(self, call)),
            (patches.SCALER_STEP, self._wrap_scaler_step),
            (patches.LOADER_ITER, self._wrap_loader_iter),
        ):
            self._switches[target] = self._patches.enter_context(patches.switchable(target, wrap))
        self._set_switches()

    def report_only_optimizers(self, is_wanted: bool) -> None:
        """Leaves out modules, backward passes and data, which makes counting a job's steps much cheaper."""
        if is_wanted != self._reports_only_optimizers:
            self._reports_only_optimizers = is_wanted
            self._set_switches()

    def _set_hiding(self, hides: bool) -> None:
        if _thread.hides != hides:
            with self._lock:
                _thread.hides = hides
                self._hiding_threads += 1 if hides else -1
                if self._has_seen_a_scaler or not self._reports_only_optimizers:
                    self._set_switches()

    def _set_switches(self) -> None:
        with self._lock:
            for target, switch in self._switches.items():
                counts_steps = target is patches.SCALER_STEP and self._has_seen_a_scaler
                switch((counts_steps or not self._reports_only_optimizers) and not self._hiding_threads)

    def make_way_for_a_profiler(self, *args: Any, **kwargs: Any) -> None:
        self._listener.profiler_requested()

    def wants_module_call(self) -> bool:
        return not (_thread.is_in_module or _thread.is_suspended or self._listener.is_inside_a_call())

    def call_module(self, call: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, torch._dynamo.OptimizedModule) or _is_only_tracing():
            return call(module, *args, **kwargs)
        end = self._listener.module_called(module, args, kwargs)
        _thread.is_in_module = True
        try:
            return _reported(end, call, module, *args, **kwargs)
        finally:
            _thread.is_in_module = False
            self._set_hiding(False)  # only now, so that blocks compiled one by one pay for it once

    def _wrap_frame_callback(self, callback_for: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def wrapper(callback: Any) -> Any:
            frame = sys._getframe(1)
            if callback and not _thread.is_suspended and tracing.is_compile_wrapper(frame.f_code):
                self._enter_compiled(frame)
            return callback_for(callback)

        return tracing.never_traced(wrapper)

    def _enter_compiled(self, frame: types.FrameType) -> None:
        self._set_hiding(True)
        is_nested = _thread.compiled_depth or _thread.is_in_module or self._listener.is_inside_a_call()
        is_users = not (is_nested or callbacks.needs_dynamo() or _is_only_tracing())
        end = self._listener.compiled_called(CompiledCall(frame)) if is_users else None
        handled = id(sys.exc_info()[1])  # The call may come from an `except` block.

        def leave() -> None:
            _thread.compiled_depth -= 1
            if not (_thread.compiled_depth or _thread.is_in_module):
                self._set_hiding(False)
            if end is not None:
                # The frame is looked up again, because holding it would keep its tensors alive in a cycle.
                frame_result.report(sys._getframe(1), end, FAILED, id(sys.exc_info()[1]) != handled)

        _thread.compiled_depth += 1
        frame.f_locals["cleanups"].append(leave)

    def _wrap_backward(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        start = tracing.untraced(self._listener.backward_started)

        def wrapper(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if self._reports_only_optimizers:
                return run_backward(roots, *args, **kwargs)
            end = None if _thread.is_suspended or _is_only_tracing() else start(roots)
            return _reported(
                end and functools.partial(_call_untraced, end), run_backward, roots, *args, **kwargs
            )

        return tracing.not_traced_itself(wrapper)

    def _wrap_scaler_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """A scaler skips the optimizer after an overflow, but the training step ends all the same."""

        @functools.wraps(step)
        def wrapper(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._has_seen_a_scaler = True
            end = None if _thread.is_suspended else self._listener.optimizer_started(optimizer)
            return _reported(end, step, scaler, optimizer, *args, **kwargs)

        return wrapper

    def _wrap_loader_iter(self, make_iterator: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make_iterator)
        def wrapper(loader: Any) -> Any:
            end = None if _thread.is_suspended else self._listener.data_requested(loader)
            return _reported(end, make_iterator, loader)

        return wrapper

    def _wrap_range_enter(self, enter: Callable[..., Any]) -> Callable[..., Any]:
        """Optimizers and data loaders put their work inside ``record_function`` ranges of known names."""

        @functools.wraps(enter)
        def wrapper(span: Any) -> Any:
            if not (_thread.is_suspended or _thread.compiled_depth):
                vars(span).setdefault("_workbench_ends", {})[self] = self._range_started(span.name)
            return enter(span)

        return tracing.never_traced(wrapper)

    def _range_started(self, name: str) -> End | None:
        if name.startswith("Optimizer.step#") and (optimizer := _owner(torch.optim.Optimizer)):
            return self._listener.optimizer_started(optimizer)
        if self._reports_only_optimizers:
            return None
        if name.startswith("Optimizer.zero_grad#"):
            return self._listener.optimizer_started(None)
        if name.startswith("enumerate(DataLoader)#"):
            return self._listener.data_requested(_owner(torch.utils.data.dataloader._BaseDataLoaderIter))
        return None

    def _wrap_range_exit(self, leave: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(leave)
        def wrapper(span: Any, kind: Any, error: Any, traceback: Any) -> Any:
            result = leave(span, kind, error, traceback)
            if end := vars(span).get("_workbench_ends", {}).pop(self, None):
                end(None if kind is None else FAILED)
            return result

        return tracing.never_traced(wrapper)


# A job's own compiled code may run inside these, as under compiled autograd, and must still be compiled.
tracing.not_traced_itself(_reported)
tracing.not_traced_itself(_is_only_tracing)


def _owner(kind: type) -> Any:
    """The `self` of the method that has just opened a range."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename == __file__ and frame.f_back is not None:
        frame = frame.f_back
    owner = frame.f_locals.get("self")
    return owner if isinstance(owner, kind) else None


def loader_settings(loader: Any) -> tuple[Any, int]:
    """The data set and the number of workers of a DataLoader, or of its iterator."""
    if isinstance(loader, torch.utils.data.DataLoader):
        return loader.dataset, loader.num_workers
    return getattr(loader, "_dataset", None), getattr(loader, "_num_workers", 0)


class _ModuleCall:
    """Stands for ``Module._call_impl``. Only ``Module.__call__`` ever gets anything but torch's method."""

    def __init__(self, hooks: JobHooks, call: Any) -> None:
        self._hooks, self._call = hooks, call

    def __get__(self, module: Module | None, owner: type) -> Any:
        if sys._getframe(1).f_code is _MODULE_CALL and module is not None and self._hooks.wants_module_call():
            return functools.partial(self._hooks.call_module, patches.original(patches.MODULE_CALL), module)
        return self._call.__get__(module, owner)
