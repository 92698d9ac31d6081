"""Tells an infinity that is there on purpose, as in a mask, from one that is a fault."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from workbench.measure.non_finite.operations import Operation

_ARITHMETIC = frozenset(("add", "sub", "rsub", "mul", "div"))
_CASTS = frozenset(("to_copy", "to", "copy"))
_FILLING = re.compile(r"full|fill|scalar_tensor|where|pad|scatter|index_put|threshold")
_EXTREMES = re.compile(r"a?max|a?min|logsumexp|segment_reduce|scatter_reduce|index_reduce")
_ADDING_UP = re.compile(
    r"(nan)?(sum|mean)|prod|var(_mean)?|std(_mean)?|.*mm|.*mv|v?dot|matmul|linear|.*conv.*|.*norm|.*loss.*"
    r"|.*cross_entropy.*"
)
_SATURATING = re.compile(r".*softmax|.*sigmoid|exp|.*tanh|relu|clamp.*|div")
"""The zeros and ones that these give are probabilities or activations, and no mask."""
_LOWEST = [torch.finfo(dtype).min for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]
_LEAST_MASK = 1e9


def makes_a_mask(operation: Operation, positions: Tensor, makers: list[str]) -> bool:
    """Whether the infinities that an operator has made at `positions`, from finite operands, are meant.

    `makers` are the operators that computed its operands.
    """
    name, operands = operation.name, operation.operands
    has_constant = any(abs(number) == float("inf") for number in operation.numbers)
    if _FILLING.search(name) or _EXTREMES.fullmatch(name):  # The maximum of nothing is -inf.
        return has_constant or not _FILLING.search(name)
    tensors = [a for a in operation.arguments if isinstance(a, Tensor)]
    if name in ("log", "log2", "log10", "log1p"):
        if any(map(_SATURATING.fullmatch, makers)):
            return False
        (source,) = tensors
        source = source + 1 if name == "log1p" else source
        return not tensors[0].requires_grad and _is_binary(source) and bool((source == 1).any())
    if name in _ARITHMETIC and has_constant:
        return all(not tensor.requires_grad and _is_binary(tensor * tensor) for tensor in tensors)
    if name not in _ARITHMETIC | _CASTS or operation.result.is_complex():
        return False
    if not bool((operation.result[positions] < 0).all()):
        return False
    sources = [o.value.expand(positions.shape)[positions] for o in operands if o.is_aligned]
    sources += [torch.tensor(number, dtype=torch.float64, device="cpu") for number in operation.numbers]
    return any(map(_is_mask_value, sources))


def is_given_mask(tensor: Tensor) -> bool:
    """Whether the infinities of a tensor that no operator made are meant: all negative, or a constant."""
    if tensor.is_complex():
        return False
    finite = tensor[tensor.isfinite()]
    return not bool(tensor.isposinf().any()) or (not tensor.requires_grad and not bool(finite.any()))


def adds_up(name: str) -> bool:
    """Whether one infinite element spoils the operator's other elements. No mask is meant to get there."""
    return _ADDING_UP.fullmatch(name) is not None


def _is_binary(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def _is_mask_value(values: Tensor) -> bool:
    """Code that avoids -inf uses ``finfo.min``, or a constant such as -1e9. Sums and casts of it overflow."""
    values = values.cpu().double()
    digits = (-values).log10()
    is_round = (values <= -0.99 * _LEAST_MASK) & ((digits - digits.round()).abs() < 1e-3)
    return bool((is_round | torch.isin(values, values.new_tensor(_LOWEST))).all())
