"""Makes Thunder's CUDA graph transforms, and frees the graphs that they record."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from workbench.compat.runtime import cuda_capture
from workbench.compat.thunder.api import load


class CudaGraphTransforms:
    """The transforms of one backend. Thunder keeps their graphs in reference cycles, and never frees them."""

    def __init__(self) -> None:
        self._runners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def new(self) -> Any:
        load()
        from thunder.transforms.cudagraph import CUDAGraphTransform

        transform = CUDAGraphTransform()
        runner = transform.cuda_graph_runner
        runner.build_cuda_graph = functools.partial(self._build, runner, runner.build_cuda_graph)
        self._runners.add(runner)
        return transform

    def release(self) -> None:
        """A runner records again when its cache has no graph for a call."""
        for runner in self._runners:
            runner.cuda_graph_cache.clear()
        cuda_capture.destroy(self._graphs)

    def _build(self, runner: Any, build: Any, function: Any, arguments: Any, is_static: Any) -> Any:
        devices = (value.device for value in arguments if isinstance(value, torch.Tensor) and value.is_cuda)
        device = next(devices, None) or torch.device("cuda", torch.cuda.current_device())
        runner.mem_pool = torch.cuda.graph_pool_handle()  # Each graph still has a pool of its own.
        with cuda_capture.failure_contained(device):
            try:
                recorded = build(function, arguments, is_static)
            except BaseException:
                cuda_capture.stop_allocating_to(device, runner.mem_pool)
                raise
        self._graphs.append(recorded[0])
        return recorded
