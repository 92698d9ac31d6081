"""Reads the shapes and types of traced values, and turns dynamic sizes into those of one real call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from workbench.compat.runtime.dispatch import tensors_in
from workbench.compat.runtime.subclasses import local_part
from workbench.record.edges import TensorType, value_columns

Symbols = Mapping[sympy.Symbol, sympy.Integer]
_NUMBERS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


def bind_symbols(pairs: Iterable[tuple[Any, Sequence[int] | int]]) -> Symbols:
    """Finds the value of each symbol, from pairs of a traced tensor or size and its real shape or value."""
    symbols = {}
    for traced, real in pairs:
        sizes = traced.shape if isinstance(traced, torch.Tensor) and not traced.is_nested else [traced]
        for size, number in zip(sizes, [real] if isinstance(real, int) else real, strict=False):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                symbols[size.node.expr] = sympy.Integer(number)
    return symbols


def describe_value(value: Any, symbols: Symbols) -> dict[str, Any]:
    """The columns of `edges` for a value. A DTensor counts as this rank's part. No guard is added."""
    if tensors := tensors_in(value):
        return value_columns([_type_of(local_part(tensor), symbols) for tensor in tensors])
    return {"dtype": None if value is None else _NUMBERS.get(type(value), type(value).__name__)}


def _type_of(tensor: torch.Tensor, symbols: Symbols) -> TensorType:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_nested:
        return TensorType(["nested"], dtype, None)
    element_bytes = tensor.dtype.itemsize if tensor.layout == torch.strided else None
    return TensorType([_size(size, symbols) for size in tensor.shape], dtype, element_bytes)


def _size(size: int | torch.SymInt, symbols: Symbols) -> int | str:
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr.xreplace(symbols)
    return int(expression) if expression.is_number else str(expression)
