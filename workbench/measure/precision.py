"""Finds the precision in which a step computes, to tell whether a variant has lowered it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from workbench.compat.runtime.dispatch import plain_parts
from workbench.dynamo.step import Step

RESOLUTIONS = {
    "TF32": 2**-10,
    "float16": 2**-10,
    "bfloat16": 2**-7,
    "int8": 2**-5,
    "float8": 2**-4,
    "int4": 2**-3,
}
"""The relative error that each precision gives a few operations."""


def name_of(dtype: torch.dtype | None) -> str | None:
    """Gives None for a dtype that is at least as precise as float32."""
    name = str(dtype).removeprefix("torch.").partition("_")[0]
    return name if name in RESOLUTIONS and name.startswith(("float", "bfloat")) else None


def lowest_used(step: Step) -> str | None:
    """Counts every result of the dry run, so even a cast in passing."""
    return _lowest(*_set_for(step), *map(name_of, step.state.mutations.dtypes))


def lowest_chosen(step: Step) -> str | None:
    """Counts only what takes a decision: autocast, TF32, and weights in a lower precision."""
    return _lowest(*_set_for(step))


def is_lower(precision: str | None, than: str | None) -> bool:
    return RESOLUTIONS.get(precision or "", 0) > RESOLUTIONS.get(than or "", 0)


def _lowest(*names: str | None) -> str | None:
    return max(filter(None, names), key=RESOLUTIONS.__getitem__, default=None)


def _set_for(step: Step) -> Iterator[str | None]:
    mutations = step.state.mutations
    yield from map(name_of, mutations.autocast_dtypes)
    if step.ambient.uses_tf32(with_cudnn=False):
        yield "bfloat16" if "bf16" in dict(step.ambient.fp32_precisions).values() else "TF32"
    modules = [inner for outer in step.state.outermost_modules() for inner in outer.modules()]
    # Operators may see only the tensors inside a quantised weight.
    weights = (weight for module in modules for weight in module.parameters(recurse=False))
    for tensor in (*mutations.existing_tensors(), *weights):
        if isinstance(tensor, torch.nn.Parameter):
            yield from (_of_weight(part, tensor) for part in plain_parts(tensor))
    for module in modules:
        if type(module).__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")):
            yield "int8"  # Its weights are packed into an object that no operator shows.


def _of_weight(part: torch.Tensor, weight: torch.Tensor) -> str | None:
    """`part` is the weight, or one of the tensors inside a quantised one."""
    if part.dtype in (torch.int8, torch.uint8, torch.int32) and part.numel() >= weight.numel() / 8:
        return "int4" if part.nbytes < weight.numel() or "4" in type(weight).__name__ else "int8"
    return name_of(part.dtype)
