"""What an estimate must know of DDP, FSDP and DTensor, without importing them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from workbench.compat.subclasses import _is_instance, is_distributed

_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    ("torch.distributed.fsdp", "FSDPModule"),
)


def wrapper_of(module: torch.nn.Module) -> str | None:
    return next((name for package, name in _WRAPPERS if _is_instance(module, package, name)), None)


def local_part(tensor: Any) -> Any:
    """What this rank holds of a DTensor. Any other tensor is itself."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def after_this_backward(callback: Callable[[], None]) -> None:
    """As FSDP learns that a backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
