"""Makes deep copies of modules and optimizers that behave as the originals do."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch

from workbench.compat.dynamo import tracing

_T = TypeVar("_T")


def faithful_copy(original: _T, memo: dict[int, Any]) -> _T:
    """`copy.deepcopy` alone drops gradients and ``Module.compile()``, and refuses a computed weight."""
    modules = list(original.modules()) if isinstance(original, torch.nn.Module) else []
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            memo.setdefault(id(value), value.detach().clone())
    copied = copy.deepcopy(original, memo)
    for module in (module for module in modules if id(module) in memo):
        for weight in module.parameters(recurse=False):
            if weight.grad is not None and id(weight) in memo:
                memo[id(weight)].grad = copy.deepcopy(weight.grad.detach())
        for name, value in vars(module).items():
            if (parts := tracing.parts_of_compiled(value)) and getattr(parts[1], "__self__", None) is module:
                vars(memo[id(module)])[name] = parts[0](copy.deepcopy(parts[1], memo))
    return copied
