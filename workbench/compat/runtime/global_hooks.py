"""Registers and suspends the hooks that torch runs for every module."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator

import torch

from workbench.compat import patches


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
