"""Stopwatches for the phases of one execution: the host's clock on the CPU, and events on CUDA."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

_FINEST_US = 0.001


class Stopwatch(Protocol):
    def __call__(self, phase: str) -> contextlib.AbstractContextManager[None]:
        """Times one interval of `phase`. Several intervals of the same phase add up."""

    def read_us(self) -> dict[str, float]: ...


def stopwatch(devices: Sequence[torch.device], *, flushes_cache: bool = False) -> Stopwatch:
    """With `flushes_cache`, each phase on a GPU starts with nothing of its own in the L2 cache."""
    if len(devices) == 1 and devices[0].type == "cuda":
        return _EventStopwatch(devices[0], flushes_cache)
    return HostStopwatch(devices)  # Events would time the work of only one GPU.


def flush_cache(device: torch.device) -> None:
    """Overwrites a GPU's L2 cache. In a real step, the other subgraphs do that between two calls of one."""
    size_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    torch.zeros(size_bytes // 4, dtype=torch.int32, device=device)


class HostStopwatch:
    """Measures wall time. On an accelerator, it synchronises each device at the start and at the end."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self._elapsed_us: dict[str, float] = defaultdict(float)

    def __call__(self, phase: str) -> HostStopwatch:
        self._phase = phase
        return self

    def __enter__(self) -> None:
        self._wait()
        self._start_ns = time.perf_counter_ns()

    def __exit__(self, *error: object) -> None:
        self._wait()
        self._elapsed_us[self._phase] += max((time.perf_counter_ns() - self._start_ns) / 1000, _FINEST_US)

    def _wait(self) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)

    def read_us(self) -> dict[str, float]:
        return dict(self._elapsed_us)


class _EventStopwatch:
    """Each phase starts on an idle device, so its time includes the cost of launching its kernels."""

    def __init__(self, device: torch.device, flushes_cache: bool) -> None:
        self._device, self._flushes_cache = device, flushes_cache
        self._intervals: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Within a whole step the host may run ahead from forward into backward, as it does in training.
        if not self._intervals or self._intervals[-1][0] != phase:
            if self._flushes_cache:
                flush_cache(self._device)
            torch.cuda.synchronize(self._device)
        start.record(stream)
        yield
        end.record(stream)
        self._intervals.append((phase, start, end))

    def read_us(self) -> dict[str, float]:
        torch.cuda.synchronize(self._device)
        elapsed_us: dict[str, float] = defaultdict(float)
        for phase, start, end in self._intervals:
            elapsed_us[phase] += max(1000 * start.elapsed_time(end), _FINEST_US)
        return dict(elapsed_us)
