"""Measures this machine's peak rates: FLOP/s in a large matrix product, and bytes/s in a large copy."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch

from workbench.measure.clock import HostStopwatch

_ENOUGH_S = 0.1
_SIDES = {"cpu": 1024, "cuda": 4096}
_COPIED_BYTES = {"cpu": 64 * 2**20, "cuda": 256 * 2**20}


@functools.cache
def machine_limits(device: torch.device, dtype: torch.dtype, settings: object) -> dict[str, float]:
    """`settings` is only a cache key. It holds whatever else affects the rates, such as the thread count."""
    side = _SIDES[device.type] // (4 if device.type == "cpu" and dtype.itemsize < 4 else 1)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        matrix, product = torch.ones(2, side, side, dtype=dtype, device=device)
        product_s = _best_s(lambda: torch.mm(matrix, matrix, out=product), device)
        source, target = torch.ones(2, _COPIED_BYTES[device.type] // 4, dtype=torch.float32, device=device)
        copy_s = _best_s(lambda: torch.neg(source, out=target), device)
    return {"flops_per_s": 2 * side**3 / product_s, "bytes_per_s": 2 * source.nbytes / copy_s}


def _best_s(work: Callable[[], object], device: torch.device) -> float:
    times_us: list[float] = []
    end_s = time.perf_counter() + _ENOUGH_S
    while len(times_us) < 3 or time.perf_counter() < end_s:
        with (stopwatch := HostStopwatch(device))("work"):
            work()
        times_us.append(stopwatch.read_us()["work"])
    return min(times_us) / 1e6
