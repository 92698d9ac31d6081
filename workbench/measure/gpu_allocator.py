"""Finds the statistic in which the CUDA allocator in use counts its bytes."""

from __future__ import annotations

import torch

WHY_NO_COUNTER = "the CUDA allocator in use keeps no statistics"


def byte_counter(device: torch.device) -> str | None:
    """Tries it out, because a statistic that an allocator doesn't keep reads 0.

    torch's caching allocator counts the requested bytes, and cudaMallocAsync only the allocated ones. A
    pluggable allocator counts neither, nor does torch's with PYTORCH_NO_CUDA_MEMORY_CACHING.
    """
    probe = torch.empty(1, dtype=torch.uint8, device=device)
    try:
        stats = torch.cuda.memory_stats(device)
    except RuntimeError:
        return None
    names = ("requested_bytes", "allocated_bytes")
    return next((name for name in names if stats.get(f"{name}.all.current", 0) >= probe.nbytes), None)
