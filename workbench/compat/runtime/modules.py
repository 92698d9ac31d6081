"""Uses the private attributes of ``nn.Module``, and undoes how ``torch.compile`` renames submodules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Module = TypeVar("Module", bound=torch.nn.Module)


def shallow_copy(module: Module) -> Module:
    """Returns a copy that shares the parameters, buffers and submodules, with ``Module.compile()`` undone."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy).pop("_compiled_call_impl", None)
    return copy


def replace_weights(module: torch.nn.Module, replace: Callable[[Any], Any]) -> None:
    """Replaces the module's direct parameters and buffers, without the checks and hooks of an assignment."""
    for held in (module._parameters, module._buffers):
        held.update({name: replace(tensor) for name, tensor in held.items()})


def plain_path(name: str) -> str:
    """Returns a name from ``named_modules`` as it would be if nothing were compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
