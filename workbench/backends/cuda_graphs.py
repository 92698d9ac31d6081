"""Replays any backend's compiled code as a CUDA graph, which saves the cost of launching kernels."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.backends.backend import Backend
from workbench.compat.dynamo.tracing import as_traced
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import compilers
from workbench.compat.runtime import autograd
from workbench.errors import UnavailableError
from workbench.split import fingerprint
from workbench.state.layout import Layout

SUFFIX = "+cudagraph"


def graphed(backend: Backend) -> Backend:
    def start(device: torch.device) -> None:
        compilers.require_cuda(device)
        if backend.cuda_graphs:
            raise UnavailableError(
                "This backend already uses CUDA graphs, and one can't be recorded inside another."
            )
        if backend.start is not None:
            backend.start(device)

    def compile(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        is_weight = [graph_meta.is_weight(node) for node in module.graph.find_nodes(op="placeholder")]
        return _Graphed((backend.compile or as_traced)(module, example_inputs), is_weight)

    name = backend.name and backend.name + SUFFIX
    script = backend.script and dataclasses.replace(backend.script, as_cuda_graph=True)
    return Backend(compile, start, cuda_graphs=True, name=name, script=script)


class _Graphed:
    """Records a CUDA graph at the first call with each set of sizes and weights.

    A CUDA graph reads from fixed addresses, so a replay first copies its inputs there. Weights are read from
    their own memory instead, so different weights need their own graph.
    """

    def __init__(self, compiled: Callable[..., Any], is_weight: Sequence[bool]) -> None:
        self._compiled = compiled
        self._is_weight = is_weight
        self._recordings: dict[object, _CudaGraph] = {}

    def __call__(self, *inputs: Any) -> Any:
        marked = list(zip(inputs, self._is_weight, strict=True))
        addresses = tuple(value.data_ptr() for value, is_weight in marked if is_weight)
        key = addresses, tuple(fingerprint.sizes_of([value for value, is_weight in marked if not is_weight]))
        if key not in self._recordings:
            self._recordings[key] = _CudaGraph(self._compiled, inputs, self._is_weight)
        return self._recordings[key].replay(inputs)


class _CudaGraph:
    """Wraps ``make_graphed_callables``, which handles only tensors. Integers are constant in a recording."""

    def __init__(
        self, compiled: Callable[..., Any], inputs: Sequence[Any], is_weight: Sequence[bool]
    ) -> None:
        self._positions = [position for position, value in enumerate(inputs) if isinstance(value, Tensor)]
        if any(not inputs[position].is_cuda for position in self._positions):
            raise UnavailableError("An input is on the CPU, where a CUDA graph would not see it change.")
        self._static = [
            _at_fixed_address(inputs[position], is_weight[position]) for position in self._positions
        ]
        self._constants: list[Any] = []
        numbers = [None if isinstance(value, Tensor) else value for value in inputs]

        def tensors_only(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = compiled(*_filled(numbers, tensors))
            self._constants = [_TENSOR if isinstance(output, Tensor) else output for output in outputs]
            return tuple(output for output in outputs if isinstance(output, Tensor))

        versions = [autograd.version_of(tensor) for tensor in self._static]
        # The warm-up really runs the graph several times, and would update a norm's statistics each time.
        buffers = [
            (t, t.clone())
            for t, at in zip(self._static, self._positions, strict=True)
            if is_weight[at] and not t.requires_grad and t.dim() < 2
        ]
        with _without_autocast_cache():
            self._graph: Any = torch.cuda.make_graphed_callables(
                tensors_only, tuple(self._static), allow_unused_input=True
            )
        self._written = [
            (position, tensor)
            for position, tensor, version in zip(self._positions, self._static, versions, strict=True)
            if not is_weight[position] and autograd.version_of(tensor) != version
        ]
        for tensor, before in buffers:
            tensor.copy_(before)

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        tensors = iter(self._graph(*(inputs[position] for position in self._positions)))
        for position, static in self._written:
            inputs[position].copy_(static)
        return [next(tensors) if constant is _TENSOR else constant for constant in self._constants]


_TENSOR = object()


def _filled(numbers: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if number is None else number for number in numbers]


def _at_fixed_address(tensor: Tensor, is_weight: bool) -> Tensor:
    """Makes a leaf with the tensor's values and strides. A weight keeps its memory, and others are copied."""
    layout = Layout.of(tensor)
    if is_weight:
        return layout.over(tensor.untyped_storage()).requires_grad_(tensor.requires_grad)
    if 0 in layout.strides:
        raise UnavailableError("An input is an expanded tensor, which a CUDA graph's replay can't copy into.")
    copy = torch.empty_strided(layout.shape, layout.strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """A cached cast would be missing from the recording."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
