"""Describes the value on an edge, in the columns `shape`, `dtype` and `size_bytes` of the table `edges`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TensorType:
    sizes: Sequence[int | str]
    """A size that isn't known, because it depends on a tensor's values, is its symbol."""
    dtype: str
    element_bytes: int | None
    """It is None for a layout whose size doesn't follow from its shape, such as a sparse one."""

    @property
    def size_bytes(self) -> int | None:
        known = [size for size in self.sizes if isinstance(size, int)]
        if self.element_bytes is None or len(known) < len(self.sizes):
            return None
        return math.prod(known) * self.element_bytes


def value_columns(tensors: Sequence[TensorType]) -> dict[str, Any]:
    """The columns for a value that holds these tensors, as in ``[2, 3]``, ``float32`` and 24."""
    sizes = [size for tensor in tensors if (size := tensor.size_bytes) is not None]
    return {
        "shape": ", ".join(f"[{', '.join(map(str, tensor.sizes))}]" for tensor in tensors),
        "dtype": ", ".join(dict.fromkeys(tensor.dtype for tensor in tensors)),
        "size_bytes": sum(sizes) if len(sizes) == len(tensors) else None,
    }
