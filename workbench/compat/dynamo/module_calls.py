"""Diverts calls of outermost uncompiled modules through ``_compiled_call_impl``, like ``Module.compile()``.

A forward hook can't replace a call, and Dynamo would trace a patched ``Module.__call__``.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch.nn import Module

from workbench.compat import patches

Diverter = Callable[[Module], Callable[..., Any]]


def undiverted() -> contextlib.AbstractContextManager[None]:
    """Suspends this thread's diversion. Compiled code needs that too, as its guards read the attribute."""
    descriptor = vars(Module)[patches.MODULE_CALL.name]
    is_ours = isinstance(descriptor, _DivertingDescriptor) and descriptor._thread == threading.get_ident()
    return patches.replaced(patches.MODULE_CALL, None) if is_ours else contextlib.nullcontext()


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    """Suspends global forward hooks. They come from profilers and counters, which Dynamo seldom can trace."""
    with (
        patches.replaced(patches.GLOBAL_FORWARD_PRE_HOOKS, OrderedDict()),
        patches.replaced(patches.GLOBAL_FORWARD_HOOKS, OrderedDict()),
    ):
        yield


@contextlib.contextmanager
def after_every_module(hook: Callable[..., None]) -> Iterator[None]:
    """Registers a global forward hook with ``with_kwargs=True``.

    Torch's handle leaves an entry behind that makes ``torch.compile`` warn, so this removes the entry too.
    """
    hooks_module = torch.nn.modules.module
    with hooks_module.register_module_forward_hook(hook, with_kwargs=True) as handle:
        try:
            yield
        finally:
            hooks_module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def diverted(divert: Diverter) -> contextlib.AbstractContextManager[None]:
    """Calls ``divert(module)`` in place of each uncompiled module that this thread calls."""
    return patches.replaced(patches.MODULE_CALL, _DivertingDescriptor(divert))


class _DivertingDescriptor:
    def __init__(self, divert: Diverter) -> None:
        self._divert = divert
        self._thread = threading.get_ident()

    def __get__(self, module: Module | None, owner: type) -> Callable[..., Any] | None:
        # Dynamo's frame callback may be set, so this calls no Python function until it has ruled that out.
        if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
            return None
        if module is None or isinstance(module, OptimizedModule) or threading.get_ident() != self._thread:
            return None
        in_backward = torch._C._current_graph_task_id() != -1
        in_transform = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
        if in_backward or in_transform:
            return None
        return functools.partial(self._call, module)

    def _call(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        with undiverted():
            return self._divert(module)(*args, **kwargs)


skip_code(_DivertingDescriptor.__get__.__code__)
