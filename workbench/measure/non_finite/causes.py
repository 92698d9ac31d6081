"""Says why an operator made NaN or infinity, where its operands show why, and what usually helps."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.measure.non_finite.operations import Operation
from workbench.state.finite import Kind, is_finite

_GROWING = re.compile(
    r"exp(2|m1)?|mul|r?sub|add|addcmul|div|reciprocal|pow|square|cosh|sinh|to_copy|to|copy|(cum)?(sum|prod)"
    r"|mean|var|.*mm|.*mv|dot|matmul|linear|conv.*|linalg_vector_norm|norm|mse_loss"
)
_STAY_IN_RANGE = "Keep the input in the operator's domain, for example with clamp or by adding an epsilon."
_DIVISOR = "Keep the divisor away from 0, for example with clamp_min or by adding an epsilon."


class Cause(NamedTuple):
    words: str
    fix: str
    is_overflow: bool = False


def cause_of(operation: Operation, kind: Kind, values: list[Any], *, has_mask: bool) -> Cause | None:
    """`values` are a pointwise operator's arguments at the first such element."""
    name = operation.name
    if has_mask:
        return _with_a_mask(operation)
    if not all(isinstance(value, int | float) for value in values):
        return None
    if values and (cause := _outside_the_domain(name, values)):
        return cause
    if any(not math.isfinite(number) for number in operation.numbers):
        return Cause("a constant in the code", "Check the constant, and the Python code that computes it.")
    if any(isinstance(a, Tensor) and not a.numel() for a in operation.arguments[:1]):
        return Cause("a reduction over no elements", "Handle the case of an empty selection.")
    if name.startswith("nll_loss") and name.endswith("forward"):
        target, ignored = operation.arguments[1], operation.arguments[4]
        if bool((target == ignored).all()):
            return Cause("a mean over no targets, as all are ignored", "Skip batches that have no target.")
    if name in ("var", "std") and operation.arguments[0].numel() == operation.result.numel():
        return Cause("the variance of one value", "Pass correction=0, or handle the case of one value.")
    if (
        kind == "infinity"
        and _GROWING.fullmatch(name)
        and all(is_finite(o.value) for o in operation.operands)
    ):
        dtype = operation.result.dtype
        words = f"an overflow, as {str(dtype).removeprefix('torch.')} ends at {torch.finfo(dtype).max:.5g}"
        fix = "Scale the values down, or use a stable form such as logsumexp, softplus or log_softmax."
        if dtype == torch.float16:
            fix = "Compute this part in float32 or bfloat16, or scale its values down."
        return Cause(words, fix, is_overflow=True)
    return None


def _with_a_mask(operation: Operation) -> Cause | None:
    name, arguments = operation.name, operation.arguments
    if name in ("softmax", "log_softmax") and bool(arguments[0].isneginf().all(arguments[1]).any()):
        fix = "Leave one position of each row unmasked, or mask with torch.finfo(dtype).min in place of -inf."
        return Cause("a softmax over a row that is wholly masked", fix)
    masks = (o.value.isneginf() for o in operation.operands if not o.value.is_complex())
    if re.search("attention|transformer", name) and any(bool(mask.all(-1).any()) for mask in masks):
        return Cause("attention over a row that is wholly masked", "Leave one position of each row unmasked.")
    fix = "Leave the masked positions out before this operator, for example with masked_fill(mask, 0)."
    return Cause("arithmetic on the infinity of a mask", fix)


def _outside_the_domain(name: str, values: list[float]) -> Cause | None:
    first, last = values[0], values[-1]
    if name in ("log", "log2", "log10", "log1p") and (source := first + (name == "log1p")) <= 0:
        return Cause(f"the logarithm of {'a negative number' if source else '0'}", _STAY_IN_RANGE)
    if name in ("sqrt", "rsqrt") and first < 0:
        return Cause("the square root of a negative number", _STAY_IN_RANGE)
    if name == "pow" and first == 0 and last < 0:
        return Cause("a negative power of 0", _STAY_IN_RANGE)
    if name == "pow" and first < 0 and last % 1:
        return Cause("a fractional power of a negative number", _STAY_IN_RANGE)
    if name in ("acos", "asin", "atanh", "erfinv") and abs(first) >= 1:
        return Cause(f"{name} of a number that isn't between -1 and 1", _STAY_IN_RANGE)
    if name in ("div", "remainder", "fmod", "floor_divide") and last == 0:
        return Cause("a division by 0" if first else "0 divided by 0", _DIVISOR)
    if first == 0 and name in ("reciprocal", "rsqrt"):
        return Cause("a division by 0", _DIVISOR)
    if name == "mul" and sorted(map(abs, values)) == [0, math.inf]:
        return Cause("0 times infinity", "Put a mask's infinity in with masked_fill or torch.where.")
    if name == "addcdiv" and values[2] == 0:
        return Cause("a division by 0" if values[1] else "0 divided by 0", _DIVISOR)
    return None
