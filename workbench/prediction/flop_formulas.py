"""The FLOPs of ATen operators, by name: two for each multiply-add, unless a formula says otherwise."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from workbench.compat.runtime.dispatch import is_sparse, plain_parts

Formula = Callable[[Sequence[Any], Any], float]
"""Takes an operator's positional arguments and its result."""


def _product(position: int) -> Formula:
    """Returns the formula for a matrix product of the arguments at `position` and `position + 1`."""

    def formula(args: Sequence[Any], result: Any) -> float:
        left, right = args[position : position + 2]
        columns = right.shape[-1] if right.dim() > 1 else 1
        if is_sparse(right) and not is_sparse(left):
            return int(2 * _stored(right) * left.shape[-2])
        return int(2 * _stored(left) * columns)

    return formula


def _stored(matrix: Any) -> int:
    parts = plain_parts(matrix, fakes=True) if is_sparse(matrix) else []
    return int((parts[-1] if parts else matrix).numel())


def _rows_by_result(args: Sequence[Any], result: Any) -> float:
    """Each element of the result takes one row of the first argument, whatever form the second has."""
    return int(2 * result.numel() * args[0].size(-1))


def _matmul(args: Sequence[Any], result: Any) -> float:
    return _product(0)(args, result) if any(map(is_sparse, args[:2])) else _rows_by_result(args, result)


def _grouped_product(args: Sequence[Any], result: Any) -> float:
    """The groups share out one dimension of a 2-D argument. They are taken to cover all of it."""
    left, right = args[:2]
    groups = left.shape[0] if left.dim() == right.dim() == 3 else 1
    return int(2 * groups * math.prod(left.shape[-2:]) * right.shape[-1])


def _trilinear(args: Sequence[Any], result: Any) -> float:
    """Counts the product of the first two tensors, and that of its result and the third."""
    rank, sizes = args[0].dim() + len(args[3]), []
    for tensor, inserted in zip(args[:3], args[3:6], strict=True):
        own = (axis for axis in range(rank) if axis not in {n % rank for n in inserted})
        sizes.append(dict(zip(own, tensor.shape, strict=True)))
    summed, first = {axis % rank for axis in args[6]}, sizes[0] | sizes[1]
    early = summed - sizes[2].keys()
    second = {axis: size for axis, size in first.items() if axis not in early} | sizes[2]
    return 2 * sum(
        math.prod(each.values()) for each, axes in ((first, early), (second, summed - early)) if axes
    )


def _convolution(source: Any, weight: Any, result: Any, transposed: bool) -> int:
    """A weight holds one group's share of the channels, so groups need no term of their own."""
    return int(2 * (source if transposed else result).numel() * math.prod(weight.shape[1:]))


def _convolution_backward(args: Sequence[Any], result: Any) -> float:
    gradient, source, weight, transposed, wanted = *args[:3], args[7], args[10]
    return int(sum(wanted[:2]) * _convolution(source, weight, gradient, transposed))


def attention(query: Any, key: Any, value: Any) -> int:
    """Counts both matrix products in full, whatever the mask."""
    return int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def attention_backward(query: Any, key: Any, value: Any) -> int:
    """Counts four matrix products, and recomputing the scores, which a fused kernel doesn't save."""
    return 2 * attention(query, key, value) + int(2 * query.numel() * key.shape[-2])


def _attention_layer(query: Any, weights: Sequence[Any]) -> int:
    """Counts one of torch's fused inference layers. Its inputs all have one shape, and may be nested."""
    sequences = query.unbind() if query.is_nested else [query]
    rows, width = sum(math.prod(s.shape[:-1]) for s in sequences), query.size(-1)
    pairs = sum(math.prod(s.shape[:-1]) * s.shape[-2] for s in sequences)
    return int(2 * rows * sum(weight.numel() for weight in weights) + 4 * pairs * width)


def _recurrent(source: Any, weights: Sequence[Any]) -> int:
    """Each matrix, of any layer, direction or projection, multiplies one vector for each token."""
    return int(2 * math.prod(source.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2))


def _whole_recurrent(args: Sequence[Any], result: Any) -> float:
    """For a packed sequence, the batch sizes come before the state and the weights."""
    return _recurrent(args[0], args[2] if isinstance(args[3], bool) else args[3])


def _gpu_recurrent_backward(args: Sequence[Any], result: Any) -> float:
    """It always computes the gradients of the input and the state, and those of the weights on request."""
    return (1 + bool(args[-1][3])) * _recurrent(args[0], args[1])


def _fft(per_point: float, signal: Callable[[Sequence[Any], Any], Any]) -> Formula:
    """By convention, a transform of n points takes 5 n log2(n) FLOPs, and half of that if they are real."""

    def formula(args: Sequence[Any], result: Any) -> float:
        points = signal(args, result)
        return float(
            per_point * points.numel() * math.log2(max(math.prod(points.shape[d] for d in args[1]), 1))
        )

    return formula


def _cubic(factor: float) -> Formula:
    """Gives `factor` times n³ for each square matrix: the leading term of LAPACK's count."""
    return lambda args, _: float(factor * args[0].numel() * args[0].shape[-1])


def _lu(args: Sequence[Any], result: Any) -> float:
    short, long = sorted(args[0].shape[-2:])
    return float(math.prod(args[0].shape[:-2]) * short**2 * (long - short / 3))


def _substitution(triangles: int, position: int = 0) -> Formula:
    """Each triangular matrix of side n takes n FLOPs for each element of the solution."""

    def formula(args: Sequence[Any], result: Any) -> float:
        solution = result[0] if isinstance(result, tuple) else result
        return int(triangles * solution.numel() * args[position].shape[-1])

    return formula


def _each(names: str, formula: Formula) -> dict[str, Formula]:
    return dict.fromkeys(names.split(), formula)


FORMULAS: dict[str, Formula] = {
    **_each("mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2", _product(0)),
    **_each("addmm baddbmm addbmm addmv _addmm_activation _sparse_addmm", _product(1)),
    **_each("linear mkldnn_linear _euclidean_dist _cdist_forward _pdist_forward", _rows_by_result),
    **_each("_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu", _rows_by_result),
    **_each("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2", _grouped_product),
    "matmul": _matmul,
    "addr": lambda _, result: 2 * result.numel(),
    "_trilinear": _trilinear,
    "_cdist_backward": lambda args, _: 2 * args[0].numel() * args[1].shape[-1],
    "_pdist_backward": lambda args, _: 4 * args[0].numel() * args[1].shape[-1],
    **_each("convolution _convolution", lambda args, y: _convolution(args[0], args[1], y, args[6])),
    "convolution_backward": _convolution_backward,
    "conv_tbc": lambda args, result: 2 * result.numel() * math.prod(args[1].shape[:2]),
    "scaled_dot_product_attention": lambda args, _: attention(*args[:3]),
    "_native_multi_head_attention": lambda args, _: _attention_layer(args[0], [args[5], args[7]]),
    "_transformer_encoder_layer_fwd": lambda args, _: _attention_layer(
        args[0], [args[n] for n in (3, 5, 14, 16)]
    ),
    **_each("lstm gru rnn_tanh rnn_relu", _whole_recurrent),
    "mkldnn_rnn_layer": lambda args, _: _recurrent(args[0], args[1:3]),
    "mkldnn_rnn_layer_backward": lambda args, _: 2 * _recurrent(args[0], args[1:3]),
    **_each("_cudnn_rnn miopen_rnn", lambda args, _: _recurrent(args[0], args[1])),
    **_each("_cudnn_rnn_backward miopen_rnn_backward", _gpu_recurrent_backward),
    "_fft_c2c": _fft(5, lambda args, _: args[0]),
    "_fft_r2c": _fft(2.5, lambda args, _: args[0]),
    "_fft_c2r": _fft(2.5, lambda _, result: result),
    **_each("cholesky linalg_cholesky_ex", _cubic(1 / 3)),
    **_each("_linalg_det _linalg_slogdet cholesky_inverse", _cubic(2 / 3)),
    "linalg_inv_ex": _cubic(2),
    **_each("linalg_lu linalg_lu_factor_ex", _lu),
    "linalg_solve_triangular": _substitution(1),
    "triangular_solve": _substitution(1, 1),
    "linalg_lu_solve": _substitution(2),
    "cholesky_solve": _substitution(2, 1),
    "_linalg_solve_ex": lambda args, result: _lu(args, result) + _substitution(2)(args, result),
}
