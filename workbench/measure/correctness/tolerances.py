"""The tolerances of the check. docs/correctness.md explains them."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from workbench.measure.correctness.distance import absolute_errors, in_float64, spans
from workbench.measure.correctness.results import StoredResult
from workbench.state.ambient import Ambient

_FLOORS = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_RTOLS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def least_precise(dtypes: Collection[torch.dtype], ambient: Ambient, *, with_cudnn: bool) -> torch.dtype:
    """The least precise dtype used, which under autocast isn't the results'. TF32 counts as float16."""
    used = [dtype for dtype in dtypes if dtype in _FLOORS]
    if torch.float32 in dtypes and ambient.uses_tf32(with_cudnn=with_cudnn):
        used.append(torch.float16)
    return max(used, key=_FLOORS.__getitem__, default=torch.float32)


def floor_of(dtype: torch.dtype) -> float:
    """The relative distance that passes without a closer look."""
    return _FLOORS.get(dtype, torch.finfo(dtype).eps if dtype.is_floating_point else 0.0)


def default_rtol(dtype: torch.dtype) -> float:
    """Is used beside an explicit `atol`, and in repro scripts."""
    return _RTOLS[dtype]


def is_close(actual: Tensor, eager: StoredResult, rtol: float, atol: float | None) -> bool:
    """Whether ``|actual - eager| <= atol + rtol * |eager|`` holds for every element."""
    atol = rtol * eager.scale.largest_unmasked if atol is None else atol
    flat = actual.reshape(-1)
    for start, stop in spans(eager.count):
        wanted = in_float64(eager.read(start, stop))
        allowed = atol + rtol * wanted.abs().nan_to_num_(0, 0)
        if not (absolute_errors(in_float64(flat[start:stop]), wanted) <= allowed).all():
            return False
    return True
