"""Classifies the tensors that are in memory before a step begins, by category and by module."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import plain_parts
from workbench.compat.runtime.modules import plain_path
from workbench.state.objects import leaves

Kinds = dict[int, tuple[str, str | None]]
"""Maps the id of a storage to its category and its module."""


def kinds_of(modules: Iterable[torch.nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> Kinds:
    kinds: Kinds = {}
    paths = {}

    def note(value: object, category: str, path: str | None) -> None:
        for _, tensor in leaves(value, "", into_objects=False):
            for part in plain_parts(tensor, fakes=True) if isinstance(tensor, Tensor) else ():
                kinds.setdefault(id(part.untyped_storage()), (category, path))

    for module in modules:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            paths[id(tensor)] = path = plain_path(name).rpartition(".")[0] or None
            note(tensor, "parameters", path)
            note(tensor.grad if tensor.is_leaf else None, "gradients", path)
    for optimizer in optimizers:
        for parameter, state in optimizer.state.items():
            note(state, "optimizer state", paths.get(id(parameter)))
    return kinds
