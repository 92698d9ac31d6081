"""A Triton kernel that writes to a tensor. Torch's dispatcher sees neither its launch nor its write."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _add_one(pointer, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_inside = offsets < count
    tl.store(pointer + offsets, tl.load(pointer + offsets, mask=is_inside) + 1, mask=is_inside)


def add_one(tensor: Tensor) -> None:
    blocks = (tensor.numel() + _BLOCK - 1) // _BLOCK
    _add_one[(blocks,)](tensor, tensor.numel(), BLOCK=_BLOCK)
