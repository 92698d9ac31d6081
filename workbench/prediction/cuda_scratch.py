"""Estimates the scratch memory that an operator needs on a GPU while it runs.

The formulas follow the allocations in the source of torch's CUDA kernels. The workspaces of cuBLAS and of
cuDNN's convolutions depend on the algorithm that those libraries pick, and are left out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from workbench.compat.runtime.dispatch import operator_name
from workbench.prediction.scratch import input_copies_bytes, tensor_bytes

_FLOAT32_BYTES = 4


def cuda_scratch_bytes(func: Any, args: Sequence[Any], results: Sequence[Tensor]) -> int:
    name = operator_name(func)
    if name == "_scaled_dot_product_flash_attention_backward":
        return _copies_by_position(args[0], args[4]) + _flash_workspace(*args[1:4])
    if name == "_scaled_dot_product_cudnn_attention_backward":
        return _flash_workspace(*args[1:4])  # cuDNN's source is closed, and its algorithm is the same.
    if name == "_scaled_dot_product_efficient_attention_backward":
        return _copies_by_position(args[0]) + _query_accumulators(args[1], 64, _rounded(args[1].size(3), 64))
    if name == "_softmax_backward_data":
        return tensor_bytes(args[0])  # The kernel reads the product of the gradient and the output.
    return input_copies_bytes(name, args)


def _rounded(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _copies_by_position(*tensors: Tensor) -> int:
    """The kernels copy a tensor unless it is contiguous in the order batch, position, head."""
    return sum(tensor_bytes(tensor) for tensor in tensors if not _is_ordered_by_position(tensor))


def _is_ordered_by_position(tensor: Tensor) -> bool:
    _, heads, length, size = tensor.shape
    wanted = (length * heads * size, size, heads * size, 1)
    return all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), wanted, strict=True))


def _query_accumulators(query: Tensor, block_rows: int, columns: int) -> int:
    """The query's gradient is summed in float32, in whole blocks, beside one more number for each row."""
    batch, heads, length, _ = query.shape
    return batch * heads * _rounded(length, block_rows) * (columns + 1) * _FLOAT32_BYTES


def _flash_workspace(query: Tensor, key: Tensor, value: Tensor) -> int:
    size, group = query.size(3), query.size(1) // key.size(1)
    accumulators = _query_accumulators(query, 128, _rounded(size, 32) if size <= 192 else 256)
    # With grouped queries, each query head first gets gradients of the key and value of its own.
    return accumulators + (group * (tensor_bytes(key) + tensor_bytes(value)) if group > 1 else 0)
