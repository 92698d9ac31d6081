"""Describes how a tensor is laid out in its storage."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from workbench.compat.runtime.dispatch import has_strided_data


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def span_bytes(self) -> tuple[int, int]:
        """The first byte of the storage that the tensor reaches, and the one after its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)) + 1
        elements = 0 if 0 in self.shape else reach
        return self.offset * self.dtype.itemsize, (self.offset + elements) * self.dtype.itemsize

    def is_plain(self) -> bool:
        """Whether a newly allocated tensor of this shape would have the same layout."""
        return self.offset == 0 and self.strides == torch.empty(self.shape, device="meta").stride()

    def over(self, storage: UntypedStorage) -> Tensor:
        """Makes a tensor on `storage`. Autograd doesn't see it as a view, so it has its own version."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


def place_of(tensor: Tensor) -> tuple[UntypedStorage, Layout] | None:
    return (tensor.untyped_storage(), Layout.of(tensor)) if has_strided_data(tensor) else None
