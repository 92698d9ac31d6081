"""Runs eager in a more precise dtype, to learn how much of eager's own result is rounding error."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from workbench.compat.distributed import collectives
from workbench.compat.runtime.dispatch import has_strided_data, unobserved
from workbench.compat.runtime.widening import NotWidenedError, widened
from workbench.measure.correctness.distance import Read, in_float64
from workbench.measure.correctness.results import Key, StoredResult, stored_results
from workbench.measure.workload import Runner
from workbench.state.layout import Layout
from workbench.state.tensor_store import TensorStore, bytes_of

_SMALLEST_OFFLOADED_BYTES = 2**18


def precise_dtype(eager: Runner) -> torch.dtype:
    mutations, ambient = eager.workload.mutations, eager.workload.ambient
    has_halves = bool(mutations.dtypes & {torch.float16, torch.bfloat16})
    uses_tf32 = ambient.uses_tf32(with_cudnn=mutations.uses_cudnn)
    return torch.float32 if has_halves and not uses_tf32 else torch.float64


def precise_results(eager: Runner, tensor_store: TensorStore) -> dict[Key, StoredResult]:
    """Raises whatever stops the run, such as an operator that lacks the dtype, or a lack of memory."""
    if not eager.workload.mutations.dtypes & {torch.float16, torch.bfloat16, torch.float32, torch.complex64}:
        raise NotWidenedError("no dtype is more precise than float64")
    # FSDP and DDP keep buffers from one step to the next, which must never get another dtype.
    if eager.guard.communicates or (eager.workload.is_whole_step and collectives.world()):
        raise NotWidenedError("it runs on several ranks")
    with contextlib.closing(TensorStore()) as activations:

        @contextlib.contextmanager
        def around(phase: str) -> Iterator[None]:
            with widened(precise_dtype(eager)), _offloading_saved_tensors(activations):
                yield

        return stored_results(eager, tensor_store, around=around)


def with_eagers_masks(precise: StoredResult, eager: StoredResult) -> Read:
    """Code that masks with ``finfo(x.dtype).min`` gets another value in another dtype."""

    def read(start: int, stop: int) -> Tensor:
        values = in_float64(precise.read(start, stop))
        is_mask = (values.abs() > 1e30) & values.isfinite()
        return in_float64(eager.read(start, stop)).where(is_mask, values) if is_mask.any() else values

    return read


def _offloading_saved_tensors(tensor_store: TensorStore) -> contextlib.AbstractContextManager[object]:
    """Wide activations take twice the memory, so on the CPU they wait for the backward pass in a file."""

    def pack(tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and tensor.is_cpu and has_strided_data(tensor)
        with unobserved():
            if not (is_plain and tensor.is_floating_point() and tensor.nbytes >= _SMALLEST_OFFLOADED_BYTES):
                return tensor.detach()
            return Layout.of(tensor), tensor_store.keep(bytes_of(tensor.untyped_storage()))

    def unpack(packed: Any) -> Any:
        with unobserved():
            return packed if isinstance(packed, Tensor) else packed[0].over(packed[1].load())

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
