"""Gives tensors the names that they have in the user's code."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from workbench.compat.dynamo import tracing
from workbench.compat.runtime.dispatch import storages_in
from workbench.compat.runtime.modules import plain_path
from workbench.state.objects import leaves


def tensor_names(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], modules: Iterable[nn.Module]
) -> list[tuple[str, Tensor]]:
    """The modules' weights and the call's arguments. Of two names for one tensor, the later is better."""
    weights = [
        (plain_path(name), weight)
        for module in reversed(list(modules))
        for name, weight in (*module.named_buffers(), *module.named_parameters())
    ]
    given = (
        pair for name, value in _bound(fn, args, kwargs) for pair in leaves(value, name, into_objects=True)
    )
    return [*weights, *((name, value) for name, value in given if isinstance(value, Tensor))]


def result_name(value: Any, names: Sequence[tuple[str, Tensor]]) -> str | None:
    """Names a result that is one of the named tensors, or the gradient of one."""
    storages = storages_in(value)
    for name, tensor in reversed(names):
        if tensor.is_leaf and tensor.grad is value:
            return f"the gradient of `{name}`"
        if storages and storages_in(tensor) == storages:
            return f"`{name}`"
    return None


def _bound(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    fn = tracing.uncompiled(fn)
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
        return signature.bind(*args, **kwargs).arguments.items()
    except (TypeError, ValueError):  # A built-in function has no signature.
        return [("args", args), *kwargs.items()]
