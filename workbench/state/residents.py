"""Classifies the tensors that are in memory before a step begins, by category and by module."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import plain_parts
from workbench.compat.runtime.modules import plain_path
from workbench.state.objects import leaves

Kinds = dict[int, tuple[str, str | None]]
"""Maps the id of a storage to its category and its module."""


class Resident(NamedTuple):
    address: int
    size_bytes: int
    category: str
    module: str | None


def kinds_of(modules: Iterable[torch.nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> Kinds:
    return {key: (category, path) for key, (_, category, path) in _storages(modules, optimizers).items()}


def residents_of(owners: Sequence[Any], device: torch.device) -> list[Resident]:
    """The memory that some modules and optimizers hold on a device."""
    modules = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
    optimizers = [owner for owner in owners if isinstance(owner, torch.optim.Optimizer)]
    return [
        Resident(storage.data_ptr(), storage.nbytes(), category, path)
        for storage, category, path in _storages(modules, optimizers, with_their_parameters=True).values()
        if storage.device == device and storage.nbytes()
    ]


def _storages(
    modules: Iterable[torch.nn.Module],
    optimizers: Iterable[torch.optim.Optimizer],
    *,
    with_their_parameters: bool = False,
) -> dict[int, tuple[torch.UntypedStorage, str, str | None]]:
    found: dict[int, tuple[torch.UntypedStorage, str, str | None]] = {}
    paths = {}

    def note(value: object, category: str, path: str | None) -> None:
        for _, tensor in leaves(value, "", into_objects=False):
            for part in plain_parts(tensor, fakes=True) if isinstance(tensor, Tensor) else ():
                found.setdefault(id(storage := part.untyped_storage()), (storage, category, path))

    def note_weight(tensor: Tensor, path: str | None) -> None:
        if not torch.nn.parameter.is_lazy(tensor):
            note(tensor, "parameters", path)
            note(tensor.grad if tensor.is_leaf else None, "gradients", path)

    for module in modules:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            paths[id(tensor)] = path = plain_path(name).rpartition(".")[0] or None
            note_weight(tensor, path)
    for optimizer in optimizers:
        for group in optimizer.param_groups if with_their_parameters else ():
            for parameter in group["params"]:
                note_weight(parameter, None)
        for parameter, state in optimizer.state.items():
            note(state, "optimizer state", paths.get(id(parameter)))
    return found
