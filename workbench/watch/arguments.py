"""Describes the arguments of a call, and copies them so that the call can be replayed later."""

from __future__ import annotations

import copy
import enum
import logging
import types
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.compat.dynamo import shape_marks
from workbench.compat.runtime.dispatch import has_strided_data, plain_parts, without_subclass_overrides
from workbench.state.snapshot import Snapshot
from workbench.state.tensor_store import TensorStore

SCALARS = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size))
_DEEPEST, _MOST_VALUES = 7, 5000
_KEPT_BY_REFERENCE = (torch.optim.Optimizer, enum.Enum, types.ModuleType, logging.Logger)


def _children(value: Any) -> dict[Any, Any] | None:
    """What a container or a plain object, such as a key-value cache, holds. None for anything else."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= _MOST_VALUES else None
    if callable(value) or isinstance(value, _KEPT_BY_REFERENCE) or hasattr(type(value), "__del__"):
        return None
    return getattr(value, "__dict__", None) or None


class Signature:
    """Two calls with equal `shapes` and `values` are taken to run the same graphs."""

    def __init__(self, arguments: Any) -> None:
        self.tensors: list[Tensor] = []
        shapes: list[Any] = []
        values: list[Hashable] = []
        pending, positions = [(arguments, 0)], dict[int, int]()
        for value, depth in pending:
            if type(value) in SCALARS:
                values.append(value)
            elif id(value) in positions:
                shapes.append(positions[id(value)])
            elif isinstance(value, Tensor):
                positions[id(value)] = len(positions)
                self.tensors.append(value)
                shapes.append(_describe(value))
            elif (
                depth < _DEEPEST
                and len(pending) < _MOST_VALUES
                and (children := _children(value)) is not None
            ):
                positions[id(value)] = len(positions)
                shapes.append((type(value), *children) if len(children) <= _MOST_VALUES else type(value))
                pending += [(child, depth + 1) for child in list(children.values())[:_MOST_VALUES]]
            else:
                shapes.append(type(value))
                values.append(id(value) if callable(value) or isinstance(value, enum.Enum) else None)
        self.shapes, self.values = tuple(shapes), tuple(values)
        self.copied_ids = positions.keys()


def _describe(tensor: Tensor) -> Hashable:
    if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    with without_subclass_overrides():
        sizes = "nested" if tensor.is_nested else (tensor.shape, has_strided_data(tensor) and tensor.stride())
        # The parts of a subclass, such as a DTensor's shard, may differ although the whole is alike.
        parts = [part.shape for part in plain_parts(tensor)], getattr(tensor, "placements", None)
        return type(tensor), sizes, str(parts), tensor.dtype, tensor.device, tensor.requires_grad


@dataclass(frozen=True)
class _TensorNumber:
    position: int


class StoredArguments:
    """The arguments as they were at the call. Of the job's tensors, it holds only large data sets."""

    def __init__(self, arguments: Any, signature: Signature, tensor_store: TensorStore) -> None:
        self._snapshot = Snapshot(signature.tensors, tensor_store, lambda tensor: False)
        self._marks = list(map(shape_marks.of, signature.tensors))
        copies = {id(tensor): _TensorNumber(n) for n, tensor in enumerate(signature.tensors)}
        self._template = _copy(arguments, copies, signature.copied_ids.__contains__)
        self._tensor_ids = [id(copies[id(tensor)]) for tensor in signature.tensors]
        self._copied_ids = set(map(id, copies.values()))

    def load(self) -> Any:
        """A new copy, which the replay may change."""
        tensors = dict(zip(self._tensor_ids, self._snapshot.load().fresh(), strict=True))
        for tensor, marks in zip(tensors.values(), self._marks, strict=True):
            shape_marks.put_on(tensor, marks)
        return _copy(self._template, tensors, self._copied_ids.__contains__)


class StoredGradients:
    """What a compiled optimizer's step reads besides its arguments. The job soon drops these gradients."""

    def __init__(self, weights: list[Tensor], tensor_store: TensorStore) -> None:
        self._weights = list(map(weakref.ref, weights))
        self._snapshot = Snapshot([weight.grad for weight in weights], tensor_store, lambda tensor: False)

    def put_back(self) -> None:
        for reference, gradient in zip(self._weights, self._snapshot.load().fresh(), strict=True):
            if (weight := reference()) is not None:
                weight.grad = gradient


def _copy(value: Any, copies: dict[int, Any], is_copied: Callable[[int], bool]) -> Any:
    """Copies the containers and objects whose ids are accepted. `copies` maps ids to finished copies."""
    if id(value) in copies:
        return copies[id(value)]
    if not is_copied(id(value)):
        return value
    if isinstance(value, tuple):
        items = [_copy(item, copies, is_copied) for item in value]
        copies[id(value)] = made = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return made
    is_container = isinstance(value, dict | list)
    copies[id(value)] = made = copy.copy(value) if is_container else object.__new__(type(value))
    for key, child in list((_children(value) or {}).items()):
        (made if is_container else vars(made))[key] = _copy(child, copies, is_copied)
    return made
