"""Picks the kernel that ``scaled_dot_product_attention`` runs on a GPU, by the rules of ``sdp_utils.cpp``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

Capability = tuple[int, int]
_HALVES = (torch.float16, torch.bfloat16)
_DEFAULT_ORDER = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.CUDNN_ATTENTION,
]
_PREFER_CUDNN = ((9, 0), (10, 0), (10, 3))


@dataclass(frozen=True)
class AttentionCall:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.inputs)


def choose(call: AttentionCall, capability: Capability) -> tuple[SDPBackend, str]:
    """Returns the kernel, and in words why the fused kernels that come before it refuse the call."""
    refusals: dict[str, list[str]] = {}
    for backend in _order(capability):
        if backend == SDPBackend.MATH:
            if torch.backends.cuda.math_sdp_enabled():
                return backend, _in_words(refusals)
            continue
        name, is_enabled, refusal = _FUSED[backend]
        why = (_refusal_of_all(call) or refusal(call, capability)) if is_enabled() else "it is turned off"
        if why is None:
            return backend, _in_words(refusals)
        refusals.setdefault(why, []).append(name)
    raise RuntimeError(f"On a GPU, no attention kernel would take this call: {_in_words(refusals)}.")


def _in_words(refusals: dict[str, list[str]]) -> str:
    return "; ".join(f"not {' or '.join(names)}, because {why}" for why, names in refusals.items())


def _order(capability: Capability) -> list[SDPBackend]:
    by_number = {backend.value: backend for backend in _DEFAULT_ORDER}
    order = [by_number[number] for number in torch._C._get_sdp_priority_order() if number in by_number]
    if order == _DEFAULT_ORDER and capability in _PREFER_CUDNN:
        return [order[-1], *order[:-1]]
    return order


def _refusal_of_all(call: AttentionCall) -> str | None:
    if any(tensor.dim() != 4 for tensor in call.inputs):
        return "the inputs don't have four dimensions"
    if len({tensor.size(0) for tensor in call.inputs}) > 1:
        return "the batch sizes differ"
    if not call.enable_gqa and len({tensor.size(1) for tensor in call.inputs}) > 1:
        return "the numbers of heads differ without enable_gqa"
    if any(call.query.size(1) % tensor.size(1) for tensor in call.inputs):
        return "the heads of the key or value don't divide the query's"
    if call.query.size(-1) > 1 and any(tensor.stride(-1) != 1 for tensor in call.inputs):
        return "the last dimension of an input isn't contiguous"
    if call.attn_mask is not None and call.attn_mask.stride(-1) != 1:
        return "the last dimension of the mask isn't contiguous"
    return None


def _refusal_of_halves(call: AttentionCall, capability: Capability) -> str | None:
    if capability < (8, 0):
        return "the GPU is older than Ampere"
    return None if call.query.dtype in _HALVES else f"the dtype is {call.query.dtype}"


def _refusal_of_flash(call: AttentionCall, capability: Capability) -> str | None:
    size = call.query.size(-1)
    if call.attn_mask is not None:
        return "there is a mask"
    if any(tensor.size(-1) != size for tensor in call.inputs) or size > 256:
        return "the head sizes differ or exceed 256"
    if call.key.size(1) != call.value.size(1):
        return "the key and value have different numbers of heads"
    if call.is_causal and call.query.size(2) != call.key.size(2):
        return "is_causal is set and the lengths differ"
    has_less_shared_memory = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    if has_less_shared_memory and call.needs_gradients and size > 192 and (size <= 224 or call.dropout_p > 0):
        return f"this GPU can't train with a head size of {size}"
    return _refusal_of_halves(call, capability)


def _refusal_of_efficient(call: AttentionCall, capability: Capability) -> str | None:
    dtype = call.query.dtype
    if dtype not in (*_HALVES, torch.float32) or (dtype == torch.bfloat16 and capability < (8, 0)):
        return f"the dtype is {dtype}"
    if len({tensor.size(1) for tensor in call.inputs}) > 1:
        return "the query has more heads than the key"
    uses_tensor_cores = capability >= (8, 0) or (capability >= (7, 0) and dtype in _HALVES)
    alignment = 16 // dtype.itemsize if uses_tensor_cores else 1
    if any(tensor.size(-1) % alignment for tensor in call.inputs):
        return f"the head size isn't a multiple of {alignment}"
    return None


def _refusal_of_cudnn(call: AttentionCall, capability: Capability) -> str | None:
    if any(tensor.size(-1) > 128 or tensor.size(-1) % 8 for tensor in call.inputs):
        return "the head size exceeds 128 or isn't a multiple of 8"
    if call.key.size(2) == 1 or (call.query.size(2) == 1 and call.dropout_p > 0):
        return "a sequence has one element"
    if call.attn_mask is not None and (call.attn_mask.requires_grad or call.attn_mask.dim() not in (2, 4)):
        return "the mask needs gradients, or has neither two nor four dimensions"
    if torch.get_deterministic_debug_mode() == 2:
        return "deterministic algorithms are on"
    return _refusal_of_halves(call, capability)


_Refusal = Callable[[AttentionCall, Capability], str | None]
_FUSED: dict[SDPBackend, tuple[str, Callable[[], bool], _Refusal]] = {
    SDPBackend.FLASH_ATTENTION: ("flash", torch.backends.cuda.flash_sdp_enabled, _refusal_of_flash),
    SDPBackend.EFFICIENT_ATTENTION: (
        "memory-efficient",
        torch.backends.cuda.mem_efficient_sdp_enabled,
        _refusal_of_efficient,
    ),
    SDPBackend.CUDNN_ATTENTION: ("cuDNN", torch.backends.cuda.cudnn_sdp_enabled, _refusal_of_cudnn),
}
