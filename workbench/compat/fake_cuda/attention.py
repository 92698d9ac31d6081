"""Calls one of CUDA's attention operators, with the copies and padding that torch makes for it first.

Autograd then saves what it would on a GPU, and torch's meta kernels give the sizes of the results.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from workbench.compat.fake_cuda.attention_choice import AttentionCall

_ALIGNMENT = 8
_aten = torch.ops.aten


def attend(call: AttentionCall, backend: SDPBackend) -> Any:
    mask, settings = _additive(call.attn_mask, call.query.dtype), (call.dropout_p, call.is_causal)
    if backend == SDPBackend.FLASH_ATTENTION:
        size = call.query.size(-1)
        padding = -size % _ALIGNMENT
        inputs = (functional.pad(tensor, (0, padding)) if padding else tensor for tensor in call.inputs)
        result = _aten._scaled_dot_product_flash_attention(*inputs, *settings, scale=call.scale)[0]
        return result[..., :size] if padding else result
    if backend == SDPBackend.MATH:
        return _aten._scaled_dot_product_attention_math(
            *call.inputs, mask, *settings, scale=call.scale, enable_gqa=call.enable_gqa
        )[0]
    operator = _aten._scaled_dot_product_cudnn_attention
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        operator = _aten._scaled_dot_product_efficient_attention
        mask = None if mask is None else _aligned(mask).expand(*call.query.shape[:3], call.key.size(2))
    return operator(*call.inputs, mask, call.needs_gradients, *settings, scale=call.scale)[0]


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=dtype, device=mask.device))


def _aligned(mask: Tensor) -> Tensor:
    if not any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
        return mask
    length = mask.size(-1)
    return functional.pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
