"""Compiled callables, and the settings and marks that decide what Dynamo traces."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame as frame_cache
from torch._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.fx import GraphModule, _lazy_graph_module

from workbench.compat.fx import checkpoints
from workbench.diagnostics import source_lines

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_LOGGING = ("debug", "info", "warn", "error", "log")


def as_traced(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend for code that the user didn't compile: it runs the graph as it is."""
    return checkpoints.as_eager(graph).forward


def as_written(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Stands for the backends that the user's own calls of ``torch.compile`` name, which a route supplies."""
    raise AssertionError("A route passes each graph to the user's backend instead.")


def is_compiled(fn: object) -> bool:
    if isinstance(fn, torch.nn.Module):
        return isinstance(fn, eval_frame.OptimizedModule) or vars(fn).get("_compiled_call_impl") is not None
    # A decorator's functools.wraps copies Dynamo's attributes, so look at the code itself.
    return is_compile_wrapper(getattr(fn, "__code__", None))


def is_compile_wrapper(code: CodeType | None) -> bool:
    return code is not None and code.co_name == "compile_wrapper" and code.co_filename == eval_frame.__file__


def parts_of_compiled(fn: object) -> tuple[Callable[[Any], Any], Any] | None:
    """Splits a compiled function into a decorator with its settings, and the plain function."""
    if not isinstance(fn, FunctionType) or not is_compile_wrapper(fn.__code__):
        return None
    context = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))["self"].cell_contents
    return (context, fn.__wrapped__) if isinstance(context, eval_frame.OptimizeContext) else None  # type: ignore[attr-defined]


def caller_of_compiled() -> str | None:
    """Returns the file from which the innermost running compiled callable was called."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    wrapper = next((frame for frame in frames if is_compile_wrapper(frame.f_code)), None)
    return wrapper.f_back.f_code.co_filename if wrapper and wrapper.f_back else None


def compiling_library(code: CodeType) -> str | None:
    """Names the library that called ``torch.compile``: one that both defines the function and calls it."""
    library, caller = source_lines.library_of(code.co_filename), caller_of_compiled()
    is_own = caller and not source_lines.is_machinery(caller) and source_lines.library_of(caller) == library
    return library if is_own else None


def uncompiled(fn: Any) -> Any:
    """Returns the module inside a ``torch.compile`` wrapper. Anything else is returned unchanged."""
    return fn._orig_mod if isinstance(fn, eval_frame.OptimizedModule) else fn


def compile_as_traced(fn: Any, dynamic: bool | None) -> Callable[..., Any]:
    """Compiles `fn` with the `as_traced` backend, so that a route can capture its graphs."""
    if isinstance(fn, torch.nn.Module) and vars(fn).get("_compiled_call_impl") is not None:
        fn = fn._call_impl
    compiled: Callable[..., Any] = torch.compile(uncompiled(fn), backend=as_traced, dynamic=dynamic)
    return compiled


def is_retrace_request(error: BaseException) -> bool:
    """Whether a backend raised this only to have Dynamo trace the frame again."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def is_survived(error: BaseException) -> bool:
    """Whether Dynamo takes this error of a backend for a graph break, and runs the frame eagerly."""
    return isinstance(error, torch._dynamo.exc.exceptions_allowed_to_be_fallback)


def is_dynamos(error: BaseException) -> bool:
    return isinstance(
        error, torch._dynamo.exc.TorchDynamoException | torch._dynamo.exc.FailOnRecompileLimitHit
    )


def for_one_graph() -> contextlib.AbstractContextManager[object]:
    """Returns settings that help Dynamo to keep a model in one graph.

    Logging causes no graph break, the recompile limit is raised for many shapes, and new hooks are noticed.
    """
    config = torch._dynamo.config
    return config.patch(  # type: ignore[no-any-return]
        ignore_logger_methods=_logger_methods(),
        recompile_limit=config.accumulated_recompile_limit,
        skip_nnmodule_hook_guards=False,
    )


def ignoring_loggers() -> contextlib.AbstractContextManager[object]:
    return torch._dynamo.config.patch(ignore_logger_methods=_logger_methods())  # type: ignore[no-any-return]


def _logger_methods() -> set[Any]:
    methods = {value for name, value in vars(logging.Logger).items() if name.startswith(_LOGGING)}
    return {*torch._dynamo.config.ignore_logger_methods, *methods}


def without_lazy_graphs() -> contextlib.AbstractContextManager[None]:
    """Turns off lazy graph modules, which generate their code late. Thunder fails on them."""
    return _lazy_graph_module._force_skip_lazy_graph_module()


def untraced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` so that Dynamo traces neither it nor anything that it calls."""
    hidden: Callable[..., Any] = torch._dynamo.disable(fn)
    return hidden


def never_traced(fn: _Function) -> _Function:
    """Works like `untraced` but adds no wrapper, for a function that Python calls, such as ``__del__``."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    frame_cache.set_code_exec_strategy(fn.__code__, strategy)
    return fn


def not_traced_itself(fn: _Function) -> _Function:
    """Makes Dynamo skip the function's own frame, but not the frames that it calls."""
    eval_frame.skip_code(fn.__code__)
    return fn


@contextlib.contextmanager
def counters_kept() -> Iterator[None]:
    """Keeps the compiles inside out of Dynamo's counters, from which a job may read its own."""
    counters = torch._dynamo.utils.counters
    saved = {name: counter.copy() for name, counter in counters.items()}
    try:
        yield
    finally:
        counters.clear()
        counters.update(saved)


def recompile_limit() -> int:
    return int(torch._dynamo.config.recompile_limit)


def why_dynamo_is_off() -> str | None:
    """Returns the setting that stops ``torch.compile`` from tracing anything, if there is one."""
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE=1 is set"
    if torch._dynamo.config.disable:
        return "torch._dynamo.config.disable is set, as TORCH_COMPILE_DISABLE=1 does"
    if eval_frame._stance.stance != "default":
        return f"the compiler's stance is {eval_frame._stance.stance!r}"
    return None
