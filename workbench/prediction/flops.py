"""Counts the FLOPs of one call of an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import flop_registry

from workbench.analysis.missing_flops import does_products
from workbench.compat.runtime.composites import parts_of
from workbench.compat.runtime.dispatch import is_view, named_arguments, operator_name, tensors_in
from workbench.prediction.flop_formulas import FORMULAS, attention, attention_backward

# Apart from ATen's, the operators of these communicate or keep records.
_KNOWN_NAMESPACES = frozenset(
    """aten prim prims profiler c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor fsdp
    streams""".split()  # noqa: SIM905
)
# These move or make data, and compute nothing.
_FREE = frozenset(
    """_local_scalar_dense _to_copy arange cat clone constant_pad_nd copy_ embedding fill_ flip full full_like
    gather index index_select lift_fresh_copy new_full new_ones new_zeros ones ones_like repeat scalar_tensor
    select_backward slice_backward stack zero_ zeros zeros_like""".split()  # noqa: SIM905
)


def touches_no_data(func: Any) -> bool:
    return is_view(func) or "empty" in operator_name(func) or func.namespace in ("prim", "profiler")


def uncounted_name(func: Any) -> str:
    """An operator that may compute anything, such as a custom one, is written with its namespace."""
    name = operator_name(func)
    return name if func.namespace in _KNOWN_NAMESPACES else f"{func.namespace}::{name}"


def flops_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
    """Returns an operator's FLOPs, or None if it has no formula here or in torch's FLOP counter."""
    try:
        return _flops_of(func, args, kwargs, result)
    except Exception:
        if any(tensor.is_nested for tensor in tensors_in(args)):  # Some of its sizes are no numbers.
            return None
        raise


def _flops_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
    name = operator_name(func)
    if func.namespace == "aten":
        if name.startswith("_scaled_dot_product") and "math" not in name:
            return attention_backward(*args[1:4]) if name.endswith("backward") else attention(*args[:3])
        if (formula := FORMULAS.get(name.removesuffix("_"))) is not None:
            return round(formula(args, result))
    if func.namespace == "higher_order" and name.startswith("flex_attention"):
        return attention_backward(*args[:3]) if name.endswith("backward") else attention(*args[:3])
    if (registered := flop_registry.get(getattr(func, "overloadpacket", func))) is not None:
        return int(registered(*args, **kwargs, out_val=result))
    if func.namespace in _KNOWN_NAMESPACES and (name in _FREE or touches_no_data(func)):
        return 0
    if func.namespace == "aten" and does_products(name) and (parts := parts_of(func, args, kwargs)):
        counts = [(uncounted_name(call[0]), flops_of(*call)) for call in parts]
        if not any(count is None and does_products(part) for part, count in counts):
            return sum(count or 0 for _, count in counts)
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
