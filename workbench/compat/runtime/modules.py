"""What a module keeps in attributes of torch's own, and the names that ``torch.compile`` gives its parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Module = TypeVar("Module", bound=torch.nn.Module)


def shallow_copy(module: Module) -> Module:
    """It holds the very same parameters, buffers and submodules, and ``Module.compile()`` is undone in it."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy).pop("_compiled_call_impl", None)
    return copy


def replace_weights(module: torch.nn.Module, replace: Callable[[Any], Any]) -> None:
    """Its own parameters and buffers, without the checks and hooks of an assignment."""
    for held in (module._parameters, module._buffers):
        held.update({name: replace(tensor) for name, tensor in held.items()})


def plain_path(name: str) -> str:
    """A name from ``named_modules``, as it would be if nothing were compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
