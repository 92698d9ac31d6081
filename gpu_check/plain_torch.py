"""Measures the expected values with torch alone. Nothing here may use the workbench."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def median_us(work: Work, device: torch.device, calls: int) -> float:
    """Each call starts on an idle device, and ends when the device is idle again."""
    times_us = []
    for _ in range(calls):
        synchronize(device)
        start_s = time.perf_counter()
        work()
        synchronize(device)
        times_us.append(1e6 * (time.perf_counter() - start_s))
    return statistics.median(times_us)


class Timestamp:
    """The moment at which the device gets to this point. Making one doesn't wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._time_s = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def until_us(self, later: Timestamp) -> float:
        if self._event is None or later._event is None:
            return 1e6 * (later._time_s - self._time_s)
        later._event.synchronize()
        return 1e3 * float(self._event.elapsed_time(later._event))


def kernel_us(work: Work, device: torch.device, calls: int = 20) -> float:
    """Returns the mean time of one call's work on the GPU, from torch's profiler."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            work()
            synchronize(device)
    on_gpu = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    return (
        float(sum(event.time_range.elapsed_us() for event in on_gpu if not event.is_user_annotation)) / calls
    )


def peak_bytes(work: Work, device: torch.device, existing: Iterable[Tensor]) -> int:
    """On a GPU this is ``max_memory_allocated``.

    Torch has no such counter for the CPU. There, the allocations that its profiler reports are added to the
    tensors in `existing`, which the work must not free.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device)
    existing_bytes = sum(tensor.nbytes for tensor in existing)
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        work()
    results: Any = profiler.kineto_results
    changes = sorted(
        (event for event in results.events() if event.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return existing_bytes + max(itertools.accumulate((int(event.nbytes()) for event in changes), initial=0))


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> dict[str, Tensor]:
    """Returns the weights, the buffers and the optimizer's state by name."""
    state = dict(model.state_dict())
    if optimizer is not None:
        for name, parameter in model.named_parameters():
            state |= {f"{key} of {name}": value for key, value in optimizer.state[parameter].items()}
    return state


def host_copy(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}


def changed(copy: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> list[str]:
    """Names the tensors that differ from their copy, and those that only one side has."""
    differing = (name for name in copy if name in state and not torch.equal(copy[name], state[name].cpu()))
    return [*differing, *sorted(copy.keys() ^ state.keys())]
