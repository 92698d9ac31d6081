"""Tensors that wrap others, such as DTensors and quantised optimizer states."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def _is_instance(value: object, module: str, name: str) -> bool:
    """This needs no import, because a class whose module isn't loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_async_result(value: object) -> bool:
    return _is_instance(value, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def unwrap_async_result(value: Any) -> Any:
    """Waits for an ``AsyncCollectiveTensor`` and returns its plain tensor, which has no autograd history."""
    return awaited(value).elem if is_async_result(value) else value


def awaited(value: Any) -> Any:
    """Waits for the asynchronous collective that fills `value`, if there is one, and returns `value`."""
    if is_async_result(value):
        value.trigger_wait()
    elif is_distributed(value):
        awaited(value._local_tensor)
    return value


def is_wrapper(tensor: Tensor) -> bool:
    return is_traceable_wrapper_subclass(tensor) and not tensor.is_nested


def unwrap(tensor: Any) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tensor]]:
    """Returns the inner tensors, and a function that wraps similar tensors in the same way.

    The function holds no reference to the original tensors.
    """
    names, context = awaited(tensor).__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    held = [name for name in names if isinstance(inner[name], Tensor)]
    others = {name: value for name, value in inner.items() if name not in held}
    unflatten, size, strides = type(tensor).__tensor_unflatten__, tensor.shape, tensor.stride()
    is_parameter = getattr(tensor, "_is_param", False)

    def wrap(tensors: Sequence[Tensor]) -> Tensor:
        made: Any = unflatten({**others, **dict(zip(held, tensors, strict=True))}, context, size, strides)
        if is_parameter:
            made._is_param = True
        return made  # type: ignore[no-any-return]

    return [inner[name] for name in held], wrap


def settings_of(tensor: Any) -> object:
    """Returns what distinguishes two wrappers of the same type and size, such as a DTensor's placements."""
    if (shards := shards_of(tensor)) is not None:
        return shards.placement, tensor.device_mesh.mesh.tolist(), tensor.device_mesh.mesh_dim_names
    return repr(tensor.__tensor_flatten__()) if is_wrapper(tensor) else None


def is_distributed(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_mesh(value: object) -> bool:
    return _is_instance(value, "torch.distributed.device_mesh", "DeviceMesh")


@dataclass(frozen=True)
class Shards:
    placement: str
    local_shape: tuple[int, ...]


def shards_of(tensor: Any) -> Shards | None:
    if not is_distributed(tensor):
        return None
    placement = ", ".join(map(repr, tensor.placements))
    return Shards(placement, tuple(tensor._local_tensor.shape))


def local_part(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def empty_gradient(output: Any) -> Tensor:
    """Allocates a gradient for `output`. If a DTensor is a partial sum, its gradient is replicated."""
    if not is_distributed(output):
        return torch.empty_like(output, requires_grad=False)
    from torch.distributed.tensor import DTensor, Replicate

    placements = [Replicate() if place.is_partial() else place for place in output.placements]
    local = torch.empty_like(awaited(output)._local_tensor, requires_grad=False)
    return DTensor.from_local(
        local, output.device_mesh, placements, shape=output.shape, stride=output.stride()
    )
