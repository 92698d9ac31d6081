"""Lists the checks, each with its time limit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

START_LIMIT_S = 30
"""The limit for importing torch and finding the GPU, before any check starts."""
SHARED_LIMIT_S = 240
CPU_TIME_FACTOR = 5
"""The limits are this much longer on the CPU, so that a busy CI machine doesn't reach them."""


@dataclass(frozen=True)
class Part:
    """One process. Most checks have a single part."""

    check: str
    function: str
    """``module:name`` of a function that takes a `torch.device` and yields rows."""
    limit_s: float = SHARED_LIMIT_S
    runs_alone: bool = False
    """A part that compares times has the machine to itself. All the others run at the same time."""
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        function_name = self.function.partition(":")[2]
        return self.check if function_name == "run" else f"{self.check}.{function_name}"


_CHECKS = "gpu_check.checks"
# Torch picks its allocator while it is imported.
_ASYNC_ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}

PARTS = (
    Part("tests", f"{_CHECKS}.tests:cuda_tests"),
    Part("tests", f"{_CHECKS}.tests:doctor"),
    Part("gpt", f"{_CHECKS}.gpt:run"),
    Part("launch-bound", f"{_CHECKS}.launch_bound:run", 40, runs_alone=True),
    Part("reduce-overhead", f"{_CHECKS}.reduce_overhead:run", 70, runs_alone=True),
    Part("cuda-graphs", f"{_CHECKS}.cuda_graphs:run"),
    Part("large-model", f"{_CHECKS}.large_model:run", 100, runs_alone=True),
    Part("kernel-time", f"{_CHECKS}.kernel_time:run", 45, runs_alone=True),
    Part("edge-cases", f"{_CHECKS}.edge_cases:triton_write"),
    Part("edge-cases", f"{_CHECKS}.edge_cases:async_allocator", environment=_ASYNC_ALLOCATOR),
    Part("edge-cases", f"{_CHECKS}.edge_cases:saturated_loss"),
    Part("capture", f"{_CHECKS}.capture:run", 55, runs_alone=True),
)
