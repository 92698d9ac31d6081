"""Describes the tensors that went into an operator."""

from __future__ import annotations

from torch import Tensor

from workbench.measure.non_finite.origins import Call, Input


def describe_input(
    source: str | Call | None, tensor: Tensor, index: tuple[int, ...] | None, shape: tuple[int, ...]
) -> Input:
    """Gives the element that goes to `index` of a result of that shape or, without an index, the range."""
    values = describe_range(tensor) if index is None else f"{tensor.expand(shape)[index].item():.4g} there"
    return Input(source, describe_type(tensor), values)


def describe_type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, tensor.shape))}]"


def describe_range(tensor: Tensor) -> str:
    if not tensor.numel() or tensor.is_complex():
        return "complex" if tensor.numel() else "empty"
    bounds = (tensor.float() if tensor.dtype.itemsize == 1 else tensor).aminmax()
    low, high = (f"{bound.item():.4g}" for bound in bounds)
    return f"all {low}" if low == high else f"from {low} to {high}"
