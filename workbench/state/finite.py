"""Tests values for NaN and infinity."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import plain_parts, unobserved, without_subclass_overrides

Kind = Literal["NaN", "infinity"]
KINDS: tuple[Kind, ...] = ("NaN", "infinity")


def float_parts(value: Any) -> list[Tensor]:
    """The plain tensors in a value that can hold NaN. Torch can't compute with those of 8 bits."""
    if not isinstance(value, Tensor):
        return []
    parts = [value.values()] if value.is_nested and value.layout == torch.strided else plain_parts(value)
    return [
        part
        for part in parts
        if (part.is_floating_point() or part.is_complex())
        and part.dtype.itemsize > 1
        and part.dtype != torch.complex32
        and part.untyped_storage().nbytes()  # FSDP frees a weight's memory, and keeps its shape.
    ]


def is_finite(part: Tensor) -> bool:
    """A sum reads the tensor once and allocates nothing. Only one that isn't finite needs a closer look."""
    part = part.detach()
    return math.isfinite(abs(part.sum().item())) or bool(part.isfinite().all())


def are_finite(values: Iterable[Any]) -> bool:
    with unobserved(), without_subclass_overrides(), torch.no_grad():
        return all(
            math.isfinite(value) if isinstance(value, float) else all(map(is_finite, float_parts(value)))
            for value in values
        )


def positions_of(kind: Kind, part: Tensor) -> Tensor:
    return part.isnan() if kind == "NaN" else part.isinf()


def first_index(positions: Tensor) -> tuple[int, ...]:
    flat = positions.reshape(-1).to(torch.uint8).argmax()
    return tuple(int(n) for n in torch.unravel_index(flat, positions.shape)) if positions.dim() else ()


def spread(tensor: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """The tensor as broadcast to the shape, if it can be."""
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    fits = tensor.dim() <= len(shape) and all(own in (1, wanted) for own, wanted in sizes)
    return tensor.expand(shape) if fits else None
