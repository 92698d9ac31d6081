"""Starts and stops torch's profiler quietly, and provides a clock that waits for the GPU."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

_KINETOS_LINE = re.compile(
    rb"(?:[A-Z]+:\d{4}-\d\d-\d\d [\d:]+ \d+:\d+|\[[IWE]\d{3,4} [\d:.]+) \S+\.(?:cpp|h):\d+\].*\n"
)


_has_profiled_gpu = False


def has_profiled_gpu() -> bool:
    """Whether the workbench has attached CUPTI to this process, which slows launches from then on."""
    return _has_profiled_gpu


def profiler_is_busy() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def why_not_profiled(device: torch.device) -> str | None:
    if profiler_is_busy():
        return "another torch profiler is running"
    if device.type == "cuda" and "CUDA_INJECTION64_PATH" in os.environ:
        return "Nsight is profiling the GPU, which allows only one profiler at a time"
    return None


def settled_time_s() -> float:
    """Waits for the GPU to finish its queued work, and then returns the host's time."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def cheap_range(name: str) -> Any:
    """Works like ``record_function`` at a twentieth of its cost. The profiler records it as an operator."""
    return torch._C._profiler._RecordFunctionFast(name)


@contextlib.contextmanager
def profiling(**options: Any) -> Iterator[torch.autograd.profiler.profile]:
    global _has_profiled_gpu
    _has_profiled_gpu |= options.get("use_device") == "cuda"
    profiler = torch.autograd.profiler.profile(use_kineto=True, **options)
    with native_stderr_closed():
        profiler.__enter__()
    try:
        yield profiler
    finally:
        with native_stderr_closed():
            profiler.__exit__(None, None, None)


@contextlib.contextmanager
def native_stderr_closed() -> Iterator[None]:
    """Drops what Kineto prints to stderr at each start and stop. Other output follows afterwards."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as real:  # noqa: PTH123
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.write(_KINETOS_LINE.sub(b"", held.read()))
