"""Measures this machine's peak rates: FLOP/s in a large matrix product, and bytes/s in a large copy."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable

import torch

from workbench.measure import clock

_SIDES = {"cpu": 1024, "cuda": 8192}
_COPIED_BYTES = {"cpu": 64 * 2**20, "cuda": 256 * 2**20}
_BATCH_US = 20_000
"""Calls are timed in batches of this length, so that launching them and waiting for them counts little."""
_BATCHES = {"cpu": 4, "cuda": 15}
# A GPU lowers its clock under load, so its first batches are too good. On a CPU, a slow batch was disturbed.
_TYPICAL: dict[str, Callable[[list[float]], float]] = {"cpu": min, "cuda": statistics.median}


@functools.cache
def machine_limits(device: torch.device, dtype: torch.dtype, settings: object) -> dict[str, float]:
    """`settings` is only a cache key. It holds whatever else affects the rates, such as the thread count."""
    side = _SIDES[device.type] // (4 if device.type == "cpu" and dtype.itemsize < 4 else 1)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        # Equal values flip few bits. A GPU then draws less power and runs faster than it does on real data.
        matrix, product = (_random((side, side), dtype, device) for _ in range(2))
        product_s = _seconds(functools.partial(torch.mm, matrix, matrix, out=product), device)
        del matrix, product
        source = _random((_COPIED_BYTES[device.type] // 4,), torch.float32, device)
        copy_s = _seconds(functools.partial(torch.neg, source, out=torch.empty_like(source)), device)
    return {"flops_per_s": 2 * side**3 / product_s, "bytes_per_s": 2 * source.nbytes / copy_s}


def _random(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(0)
    values = torch.empty(shape, dtype=torch.float32, device=device).uniform_(-2, 2, generator=generator)
    return values.to(dtype)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    def time_us(calls: int) -> float:
        with (stopwatch := clock.stopwatch([device]))("work"):
            for _ in range(calls):
                work()
        return stopwatch.read_us()["work"] / calls

    work()
    calls = math.ceil(_BATCH_US / time_us(1))
    return _TYPICAL[device.type]([time_us(calls) for _ in range(_BATCHES[device.type])]) / 1e6
