"""Short digests, by which two tensors or two runs are recognised as having the same values."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

_SAMPLE_SIZE = 2**14


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def digest_of_values(tensor: Tensor) -> str:
    """Reads only the start of each axis of a tensor that would have to be copied to be flattened."""
    tensor = tensor.detach().resolve_conj()
    if not tensor.is_contiguous():
        tensor = tensor[tuple(slice(8) for _ in tensor.shape)]
    return digest(strided_sample(tensor.reshape(-1)).contiguous().view(torch.uint8).numpy().tobytes())


def strided_sample(flat: Tensor) -> Tensor:
    """An odd step avoids sampling one column."""
    return flat[:: flat.numel() // _SAMPLE_SIZE | 1].to("cpu", copy=True)
