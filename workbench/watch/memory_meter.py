"""Reads how much memory a job's tensors take, without waiting for the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from workbench.compat import patches
from workbench.compat.runtime.allocations import Allocation
from workbench.compat.runtime.cpu_allocator import CpuCounter
from workbench.compat.runtime.dispatch import plain_parts
from workbench.measure import gpu_allocator


class MemoryMeter:
    """This base class is the meter of a device whose memory can't be measured."""

    def close(self) -> None:
        pass

    def current_bytes(self) -> int | None:
        return None

    def take_peak_bytes(self) -> int | None:
        """The peak since this was last called."""
        return None

    def include(self, tensors: Iterable[torch.Tensor]) -> int:
        """Counts tensors that the meter didn't see being allocated. Gives the bytes that this adds."""
        return 0

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """What is allocated inside is the workbench's own, and isn't counted."""
        return contextlib.nullcontext()

    def start_log(self) -> None:
        pass

    def take_log(self, from_profiler: list[Allocation]) -> list[Allocation] | None:
        """The allocations and frees since `start_log`, if they are known."""
        return None


class CpuMeter(MemoryMeter):
    """Counts what is allocated from its creation on, and the older tensors that it is shown."""

    def __init__(self) -> None:
        self._counter = CpuCounter()

    def close(self) -> None:
        self._counter.close()

    def current_bytes(self) -> int:
        return self._counter.current_bytes()

    def take_peak_bytes(self) -> int:
        return self._counter.take_peak_bytes()

    def include(self, tensors: Iterable[torch.Tensor]) -> int:
        parts = (part for tensor in tensors for part in plain_parts(tensor) if part.is_cpu)
        return sum(self._counter.include(part.untyped_storage()) for part in parts)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._counter.paused()

    def start_log(self) -> None:
        self._counter.start_log()

    def take_log(self, from_profiler: list[Allocation]) -> list[Allocation] | None:
        return self._counter.take_log()


class CudaMeter(MemoryMeter):
    """Reads the caching allocator's statistics, and resets their peaks for each step.

    The job may read or reset those peaks too. It gets the values that it would have got without the meter.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._own_bytes = self._unread_peak_bytes = 0
        self._jobs_peaks: dict[tuple[str, str], int] = {}
        self._read_stats = patches.original(patches.CUDA_MEMORY_STATS)
        self._reset_peaks = patches.original(patches.CUDA_RESET_PEAKS)
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(patches.replaced(patches.CUDA_MEMORY_STATS, self._stats_for_the_job))
        self._patches.enter_context(patches.replaced(patches.CUDA_RESET_PEAKS, self._reset_for_the_job))

    def close(self) -> None:
        self._patches.close()

    def current_bytes(self) -> int:
        return (
            int(self._read_stats(self._device.index)["allocated_bytes"]["all"]["current"]) - self._own_bytes
        )

    def take_peak_bytes(self) -> int:
        self._save_peaks()
        peak_bytes, self._unread_peak_bytes = self._unread_peak_bytes, 0
        return peak_bytes

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._save_peaks()
        before_bytes = self.current_bytes()
        try:
            yield
        finally:
            self._own_bytes += self.current_bytes() - before_bytes
            self._reset_peaks(self._device.index)

    def take_log(self, from_profiler: list[Allocation]) -> list[Allocation] | None:
        return from_profiler or None  # cudaMallocAsync tells the profiler nothing.

    def _save_peaks(self) -> None:
        stats = self._read_stats(self._device.index)
        self._reset_peaks(self._device.index)
        peak_bytes = stats["allocated_bytes"]["all"]["peak"] - self._own_bytes
        self._unread_peak_bytes = max(self._unread_peak_bytes, peak_bytes)
        for key, figures in _with_peaks(stats):
            self._jobs_peaks[key] = max(self._jobs_peaks.get(key, 0), figures["peak"])

    def _stats_for_the_job(self, index: int) -> Any:
        stats = self._read_stats(index)
        for key, figures in _with_peaks(stats) if index == self._device.index else ():
            figures["peak"] = max(figures["peak"], self._jobs_peaks.get(key, 0))
        return stats

    def _reset_for_the_job(self, index: int) -> None:
        if index == self._device.index:
            self._save_peaks()
            self._jobs_peaks.clear()
        self._reset_peaks(index)


def meter_of(accelerator: torch.device) -> tuple[MemoryMeter, str | None]:
    """Gives the meter, and the reason if it can't measure anything."""
    if accelerator.type != "cuda":
        return MemoryMeter(), f"memory isn't measured on {accelerator.type}"
    if gpu_allocator.byte_counter(accelerator) is None:
        return MemoryMeter(), gpu_allocator.WHY_NO_COUNTER
    return CudaMeter(accelerator), None


def _with_peaks(stats: dict[str, Any]) -> Iterator[tuple[tuple[str, str], dict[str, int]]]:
    for name, pools in stats.items():
        for pool, figures in pools.items() if isinstance(pools, dict) else ():
            if isinstance(figures, dict):
                yield (name, pool), figures
