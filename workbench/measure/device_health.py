"""Finds out whether a failure has ended the process's CUDA context."""

from __future__ import annotations

import torch

from workbench.errors import DeviceLostError, describe


def require_working_gpu() -> None:
    """After a device-side assert or an illegal memory access, every CUDA call of the process raises."""
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        try:
            torch.cuda.synchronize()  # An error that the context survives is raised only once.
        except RuntimeError as error:
            raise DeviceLostError(describe(error).partition(" Search for ")[0]) from error
