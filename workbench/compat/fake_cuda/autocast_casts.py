"""Casts an operator's arguments as CUDA's autocast does. torch's own kernels cast only tensors on a GPU.

The lists are those of ``ATen/autocast_mode.h``. The dispatcher tells which entries this release has.
"""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
from torch import Tensor

from workbench.compat.fake_cuda.placement import HOST, Placement
from workbench.compat.runtime.dispatch import map_leaves, tensors_in


class Policy(enum.Enum):
    """What autocast does to an operator. Each value lists the operators."""

    LOWER_PRECISION = """_convolution _convolution.deprecated _scaled_dot_product_flash_attention
        _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d
        conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution
        einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell
        rnn_tanh_cell scaled_dot_product_attention"""
    FLOAT32 = """_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits cdist
        cosh cosine_embedding_loss cosine_similarity dist erfinv exp expm1 frobenius_norm.dim group_norm
        hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log log10 log1p log2 logsumexp
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss
        nll_loss2d nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar
        pow.Tensor_Tensor reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan
        triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d upsample_trilinear3d"""
    FLOAT32_RESULT = """cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm
        log_softmax.int prod prod.dim_int softmax.int sum sum.dim_IntList"""
    FLOAT32_OVERLOAD = "norm.Scalar norm.ScalarOpt_dim"
    WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
    REFUSED = "binary_cross_entropy"


@functools.cache
def policies() -> dict[str, Policy]:
    """Returns the policy of each operator that this release of torch autocasts, by name and overload."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return {
        name: policy for policy in Policy for name in policy.value.split() if f"aten::{name}" in registered
    }


class Casts:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    def clear_cache(self) -> None:
        self._cache.clear()

    def apply(self, policy: Policy, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Returns the operator and the arguments that autocast passes on."""
        eligible = list(filter(self._is_eligible, tensors_in((args, kwargs))))
        if not eligible:
            return func, args, kwargs
        if policy is Policy.REFUSED:
            raise RuntimeError(
                "CUDA's autocast refuses binary_cross_entropy and BCELoss, so this step would fail on a GPU. "
                "Use binary_cross_entropy_with_logits, or compute the loss outside autocast."
            )
        if policy is Policy.FLOAT32_RESULT:
            return func, *_with_float32_result(func, args, kwargs)
        if policy is Policy.FLOAT32_OVERLOAD:
            if func is torch.ops.aten.norm.Scalar:
                return torch.ops.aten.norm.ScalarOpt_dtype, (*args, 2)[:2], {"dtype": torch.float32}
            return torch.ops.aten.norm.ScalarOpt_dim_dtype, (*args, False)[:4], {"dtype": torch.float32}
        has_float32 = any(tensor.dtype == torch.float32 for tensor in eligible)
        is_float32 = policy is Policy.FLOAT32 or (policy is Policy.WIDEST and has_float32)
        dtype = torch.float32 if is_float32 else torch.get_autocast_dtype("cuda")
        return func, *map_leaves(functools.partial(self._cast, dtype), (args, kwargs))

    def _is_eligible(self, value: Any) -> bool:
        is_float = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return is_float and self._placement.device_of(value) != HOST

    def _cast(self, dtype: torch.dtype, value: Any) -> Any:
        if not self._is_eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.requires_grad and value.is_leaf and not value._is_view()
        is_caching = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (is_weight and is_caching and value.dtype == torch.float32):
            return value.to(dtype)
        if id(value) not in self._cache:
            self._cache[id(value)] = value, value.to(dtype)
        return self._cache[id(value)][1]


def _with_float32_result(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Sets the `dtype` argument, unless the caller did, as cross_entropy does for its log_softmax."""
    position = [argument.name for argument in func._schema.arguments].index("dtype")
    given = args[position] if position < len(args) else kwargs.get("dtype")
    return (args, kwargs) if given is not None else (args[:position], {**kwargs, "dtype": torch.float32})
