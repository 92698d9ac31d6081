"""Counts FLOPs of ATen operators: two for each multiply-add in a matrix product, convolution or attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.flop_counter import flop_registry

from workbench.compat.runtime.dispatch import is_view, named_arguments, operator_name

# These move or make data, and compute nothing.
_FREE = frozenset(
    """_local_scalar_dense _to_copy arange cat clone constant_pad_nd copy_ embedding fill_ flip full full_like
    gather index index_select lift_fresh_copy new_full new_ones new_zeros ones ones_like repeat scalar_tensor
    select_backward slice_backward stack zero_ zeros zeros_like""".split()  # noqa: SIM905
)


def touches_no_data(func: Any) -> bool:
    return is_view(func) or "empty" in operator_name(func) or func.namespace in ("prim", "profiler")


def flops_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
    """Returns an operator's FLOPs, or None if it has no formula here or in torch's FLOP counter."""
    name = operator_name(func)
    if func.namespace == "aten":
        if name.startswith("_scaled_dot_product") and "math" not in name:
            return _attention_backward(*args[1:4]) if name.endswith("backward") else _attention(*args[:3])
        if (formula := _FORMULAS.get(name.removesuffix("_"))) is not None:
            return formula(args, result)
    if name in _FREE or touches_no_data(func):
        return 0
    if (registered := flop_registry.get(getattr(func, "overloadpacket", None))) is not None:
        return int(registered(*args, **kwargs, out_val=result))
    return None


def masked_share(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    """The share of an operator's FLOPs that it skips. Fused causal attention skips the masked scores."""
    name = operator_name(func)
    if func.namespace != "aten" or not name.startswith("_scaled_dot_product") or "math" in name:
        return 0
    named = named_arguments(func, args, kwargs)
    queries, keys = named["query"].shape[-2], named["key"].shape[-2]
    if not (named.get("is_causal") and queries and keys):
        return 0
    side = min(queries, keys)
    return float(1 - (side * (side + 1) / 2 + (queries - side) * keys) / (queries * keys))


def _product(position: int) -> Callable[[Sequence[Any], Any], int]:
    """Returns the formula for a matrix product of the arguments at `position` and `position + 1`."""

    def formula(args: Sequence[Any], result: Any) -> int:
        left, right = args[position : position + 2]
        return int(2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1))

    return formula


def _convolution(source: Any, weight: Any, result: Any, transposed: bool) -> int:
    """A weight holds one group's share of the channels, so groups need no term of their own."""
    return int(2 * (source if transposed else result).numel() * math.prod(weight.shape[1:]))


def _convolution_backward(args: Sequence[Any], result: Any) -> int:
    gradient, source, weight, transposed, wanted = *args[:3], args[7], args[10]
    return sum(wanted[:2]) * _convolution(source, weight, gradient, transposed)


def _attention(query: Any, key: Any, value: Any) -> int:
    """Counts both matrix products in full, whatever the mask."""
    return int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _attention_backward(query: Any, key: Any, value: Any) -> int:
    """Counts four matrix products, and recomputing the scores, which a fused kernel doesn't save."""
    return 2 * _attention(query, key, value) + int(2 * query.numel() * key.shape[-2])


def _attention_layer(query: Any, weights: Sequence[Any]) -> int:
    """Counts one of torch's fused inference layers. Its inputs all have one shape, and may be nested."""
    sequences = query.unbind() if query.is_nested else [query]
    rows, width = sum(math.prod(s.shape[:-1]) for s in sequences), query.size(-1)
    pairs = sum(math.prod(s.shape[:-1]) * s.shape[-2] for s in sequences)
    return int(2 * rows * sum(weight.numel() for weight in weights) + 4 * pairs * width)


_FORMULAS: dict[str, Callable[[Sequence[Any], Any], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), _product(1)),
    **dict.fromkeys(
        ("convolution", "_convolution"), lambda args, y: _convolution(args[0], args[1], y, args[6])
    ),
    "convolution_backward": _convolution_backward,
    "_native_multi_head_attention": lambda args, _: _attention_layer(args[0], [args[5], args[7]]),
    "_transformer_encoder_layer_fwd": lambda args, _: _attention_layer(
        args[0], [args[n] for n in (3, 5, 14, 16)]
    ),
}
