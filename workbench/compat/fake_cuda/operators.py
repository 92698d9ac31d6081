"""Defines the operators that decompose in another way on CUDA than on the CPU, or return other tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from workbench.compat.fake_cuda.attention import attend
from workbench.compat.fake_cuda.attention_choice import AttentionCall, Capability, choose
from workbench.compat.fake_cuda.notices import Notice, Notify
from workbench.compat.runtime.dispatch import operator_name

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_WITH_STATISTICS = ("native_layer_norm", "native_batch_norm")

Composite = Callable[..., Tensor | None]
"""Takes an operator's arguments. It returns None where CUDA does what the CPU does."""


def composites(capability: Capability, notify: Notify) -> dict[str, Composite]:
    return {
        "scaled_dot_product_attention": functools.partial(_attention, capability, notify),
        "dropout": _dropout,
        "softmax.int": functools.partial(_softmax, _aten._softmax),
        "log_softmax.int": functools.partial(_softmax, _aten._log_softmax),
        "rms_norm": _rms_norm,
    }


def lacks_cpu_kernel(func: Any, args: Sequence[Any]) -> bool:
    name = operator_name(func)
    is_half_to_float = name in ("_softmax", "_log_softmax") and args[2]
    return bool(is_half_to_float) or name.startswith(("_scaled_dot_product", "_fused_rms_norm"))


def as_cuda_returns(func: Any, args: Sequence[Any], result: Any) -> Any:
    """Corrects the results of an operator whose meta kernel answered for the CPU."""
    name = operator_name(func)
    if name in _WITH_STATISTICS and args[0].dtype in _HALVES:
        return result[0], *(statistic.float() for statistic in result[1:])
    if name == "log_sigmoid_forward":
        return result[0], result[1].new_empty(0)
    return result


def _attention(capability: Capability, notify: Notify, *args: Any, **kwargs: Any) -> Any:
    call = AttentionCall(*args, **kwargs)
    # The CPU's own path handles these cases, or raises the same error as CUDA's.
    if any(t.is_nested or t.dim() < 2 or t.numel() == 0 or t.dtype != call.query.dtype for t in call.inputs):
        return None
    backend, refusals = choose(call, capability)
    if backend == SDPBackend.MATH:
        notify(Notice.MATH_ATTENTION, refusals or "it has the first priority")
    return attend(call, backend)


def _dropout(source: Tensor, p: float, train: bool) -> Tensor | None:
    """CUDA's fused dropout saves a mask of booleans, where the CPU's saves one of the input's dtype."""
    return torch.native_dropout(source, p, train)[0] if train and 0 < p < 1 and source.numel() else None


def _softmax(operator: Any, source: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor | None:
    """CUDA goes from float16 to float32 without a copy of the input. It doesn't do so from bfloat16."""
    return operator(source, dim, True) if (source.dtype, dtype) == (torch.float16, torch.float32) else None


def _rms_norm(
    source: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    is_fused = source.is_floating_point() and (weight is None or weight.dtype == source.dtype)
    if not is_fused or source.is_nested or torch._C._are_functorch_transforms_active():
        return None
    return _FusedRmsNorm.apply(source, shape, weight, eps)  # type: ignore[no-any-return]


class _FusedRmsNorm(torch.autograd.Function):
    """Has the derivative of ``_fused_rms_norm``, which torch decomposes for CPU tensors."""

    @staticmethod
    def forward(context: Any, source: Tensor, shape: Any, weight: Tensor | None, eps: float | None) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result, inverse_rms = _aten._fused_rms_norm(source, shape, weight, eps)
        context.shape, context.eps = shape, eps
        context.save_for_backward(source, weight, inverse_rms)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        source, weight, inverse_rms = context.saved_tensors
        wanted = [context.needs_input_grad[0], context.needs_input_grad[2]]
        if torch.is_grad_enabled():  # The fused backward has no derivative, so CUDA doesn't use it here.
            result = _aten._fused_rms_norm(source, context.shape, weight, context.eps)[0]
            inputs = list(itertools.compress((source, weight), wanted))
            found = iter(torch.autograd.grad(result, inputs, gradient, create_graph=True))
            of_source, of_weight = (next(found) if is_wanted else None for is_wanted in wanted)
        else:
            of_source, of_weight = _aten._fused_rms_norm_backward(
                gradient, source, context.shape, inverse_rms, weight, wanted
            )
        return of_source, None, of_weight, None
