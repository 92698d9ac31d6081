"""Estimates the scratch memory that an operator needs while it runs, which its results' shapes don't show.

The formulas were derived from the CPU allocator's events. Other operators are assumed to need no scratch
memory, and `cuda_scratch` has the formulas for a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import convolution_backend, operator_name

_FEW_CHANNELS = 4
"""oneDNN reads an input with fewer channels than this directly, without copying it."""
_WIDE_KERNEL, _MANY_POSITIONS, _ALIGNMENT_BYTES = 14, 256, 256


def scratch_bytes(func: Any, args: Sequence[Any], results: Sequence[Tensor]) -> int:
    name = operator_name(func)
    if not results or results[0].device.type != "cpu":
        return 0
    if name == "convolution":
        return max(_convolution(args[0], args[1], results[0], args[3:9]) - tensor_bytes(results[0]), 0)
    if name == "convolution_backward":
        peak_bytes = _convolution_backward(args[1], args[2], args[0], args[4:10], args[10])
        return max(peak_bytes - sum(map(tensor_bytes, results)), 0)
    if name == "native_batch_norm_backward":
        return tensor_bytes(args[1]) * bool(args[-1][0])
    return input_copies_bytes(name, args)


def input_copies_bytes(name: str, args: Sequence[Any]) -> int:
    """Returns the size of the inputs that an operator copies for their strides, on the CPU or on a GPU."""
    if name in ("mm", "addmm"):
        return sum(tensor_bytes(matrix) for matrix in args[-2:] if not _blas_can_read(matrix))
    return sum(tensor_bytes(args[n]) for n in _MADE_CONTIGUOUS.get(name, ()) if not args[n].is_contiguous())


_MADE_CONTIGUOUS = {
    **dict.fromkeys(("_softmax", "_log_softmax", "native_layer_norm"), (0,)),
    **dict.fromkeys(
        ("_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm_backward"), (0, 1)
    ),
}


def tensor_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _blas_can_read(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _is_channels_last(*tensors: Tensor) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return any(
        t.dim() in formats and not t.is_contiguous() and t.is_contiguous(memory_format=formats[t.dim()])
        for t in tensors
    )


def _columns(source: Tensor, weight: Tensor, result: Tensor) -> int:
    """Returns the size of the unfolded input of a convolution that doesn't use oneDNN."""
    if math.prod(weight.shape[2:]) == 1 and source.shape[2:] == result.shape[2:]:
        return 0
    return result.numel() // result.shape[1] * math.prod(weight.shape[1:]) * source.element_size()


def _convolution(source: Tensor, weight: Tensor, result: Tensor, settings: Sequence[Any]) -> int:
    """oneDNN works on copies in a layout of its own, and copies its result back."""
    x, w, y = map(tensor_bytes, (source, weight, result))
    if not convolution_backend(source, weight, settings).startswith("Mkldnn"):
        return y + _columns(source, weight, result)
    if _is_channels_last(source, weight):
        return y + w
    return max(x * (source.shape[1] >= _FEW_CHANNELS) + w + y, 2 * y)


def _convolution_backward(
    source: Tensor, weight: Tensor, gradient: Tensor, settings: Sequence[Any], wanted: Sequence[bool]
) -> int:
    x, w, y = map(tensor_bytes, (source, weight, gradient))
    if not convolution_backend(source, weight, settings).startswith("Mkldnn"):
        return x * wanted[0] + w + _columns(source, weight, gradient)
    if _is_channels_last(source, weight):
        return x * wanted[0] + 3 * w
    for_input = max(y + w + x, (3 if max(settings[0]) > 1 else 2) * x)
    for_weight = x * wanted[0] + max(y + x * (source.shape[1] >= _FEW_CHANNELS) + w, 2 * w)
    if _weight_gradient_unfolds(source, weight, settings):
        for_weight = x * wanted[0] + w + max(_unfolding_bytes(source, weight, gradient, settings), w)
    return max(for_input * wanted[0], for_weight * wanted[1])


def _weight_gradient_unfolds(source: Tensor, weight: Tensor, settings: Sequence[Any]) -> bool:
    """Whether oneDNN's AVX2 kernel refuses the shapes, and a matrix product gives the weight's gradient."""
    kernel, (dilations, is_transposed) = weight.shape[2:], settings[2:4]
    if is_transposed or source.dtype != torch.float32 or torch.backends.cpu.get_cpu_capability() == "AVX512":
        return False
    exceeds_input = any(size > length for size, length in zip(kernel, source.shape[2:], strict=True))
    return exceeds_input or kernel[-1] >= _WIDE_KERNEL or max(dilations) > 1


def _unfolding_bytes(source: Tensor, weight: Tensor, gradient: Tensor, settings: Sequence[Any]) -> int:
    """Each thread that takes whole images has one image unfolded, and four times the weight for its sums."""
    positions, threads = math.prod(gradient.shape[2:]), torch.get_num_threads()
    if positions // threads >= _MANY_POSITIONS or (len(source) == 1 and settings[-1] <= 2):
        threads = 1
    image_bytes = positions * math.prod(weight.shape[1:]) * source.element_size()
    return threads * (image_bytes + 4 * tensor_bytes(weight)) + _ALIGNMENT_BYTES
