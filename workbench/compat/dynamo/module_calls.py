"""Diverts calls of outermost plain modules, through the slot that ``Module.compile()`` uses.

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
    """Needed around compiled code too, whose guards look at the slot."""
    slot = vars(Module)[patches.MODULE_CALL.name]
    is_ours = isinstance(slot, _Slot) and slot._thread == threading.get_ident()
    return patches.replaced(patches.MODULE_CALL, None) if is_ours else contextlib.nullcontext()


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    """Those are profilers' and counters', and Dynamo can seldom trace them."""
    with (
        patches.replaced(patches.GLOBAL_FORWARD_PRE_HOOKS, OrderedDict()),
        patches.replaced(patches.GLOBAL_FORWARD_HOOKS, OrderedDict()),
    ):
        yield


@contextlib.contextmanager
def after_every_module(hook: Callable[..., None]) -> Iterator[None]:
    """A global forward hook with keywords. torch's handle leaves a mark behind, of which compiling warns."""
    home = torch.nn.modules.module
    with home.register_module_forward_hook(hook, with_kwargs=True) as handle:
        try:
            yield
        finally:
            home._global_forward_hooks_with_kwargs.pop(handle.id, None)


def diverted(divert: Diverter) -> contextlib.AbstractContextManager[None]:
    """Calls ``divert(module)`` in place of each plain module that this thread calls."""
    return patches.replaced(patches.MODULE_CALL, _Slot(divert))


class _Slot:
    def __init__(self, divert: Diverter) -> None:
        self._divert = divert
        self._thread = threading.get_ident()

    def __get__(self, module: Module | None, owner: type) -> Callable[..., Any] | None:
        # This may run while Dynamo watches frames, so it calls no Python function until that is ruled out.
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


skip_code(_Slot.__get__.__code__)
