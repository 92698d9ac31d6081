"""Compares a subgraph's wall time and kernel time with Triton's `do_bench` and with torch's profiler."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

import workbench as wb
from gpu_check import plain_torch, rows, run_tables
from gpu_check.rows import Row
from workbench import units

# A GPU lowers its clock under a long series of matrix products, so two methods differ by more than noise.
_TOLERANCE = 0.25
_GPU_KEYS = ("driver", "sm_clock_mhz", "max_sm_clock_mhz", "memory_clock_mhz", "power_limit_w")


def _product(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b).relu()


@torch.no_grad()
def run(device: torch.device) -> Iterator[Row]:
    is_cuda = device.type == "cuda"
    side, dtype = (8192, torch.bfloat16) if is_cuda else (256, torch.float32)
    a, b = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(2))
    work = functools.partial(_product, a, b)
    bench_us, product_us = _bench_us(work, device), _bench_us(lambda: a @ b, device)
    profiled = wb.profile(_product, (a, b), backends=("eager",))
    median_us, kernel_us = profiled.timings.median_us.item(), profiled.timings.kernel_us.item()

    yield run_tables.statuses(profiled, "eager")
    subject = f"The subgraph's median_us against {'do_bench' if is_cuda else 'a plain loop'}"
    yield rows.timed(rows.near(subject, bench_us, median_us, _TOLERANCE, units.duration), device.type)
    subject = "The machine's limit against a product of random matrices"
    expected, limit = 2 * side**3 / (product_us / 1e6), profiled.meta["limits"]["flops_per_s"]
    yield rows.timed(rows.near(subject, expected, limit, _TOLERANCE, _rate), device.type)

    subject = "Its kernel_us against torch's profiler"
    if not is_cuda:
        yield rows.holds("Its kernel_us without a GPU", "nan", kernel_us, math.isnan(kernel_us))
        yield rows.needs_cuda(subject)
        yield rows.needs_cuda("The recorded driver, clocks, power limit, Triton and cuDNN")
        return
    yield rows.near(subject, plain_torch.kernel_us(work, device), kernel_us, _TOLERANCE, units.duration)
    yield from _recorded_environment(profiled)


def _bench_us(work: plain_torch.Work, device: torch.device) -> float:
    if device.type != "cuda":
        return plain_torch.median_us(work, device, calls=50)
    from triton.testing import do_bench

    return 1e3 * float(do_bench(work, return_mode="median"))


def _rate(flops_per_s: float) -> str:
    return f"{units.flops(flops_per_s)}/s"


def _recorded_environment(profiled: wb.Run) -> Iterator[Row]:
    import triton

    gpu, versions = profiled.meta.get("gpu") or {}, profiled.meta["versions"]
    for key in _GPU_KEYS:
        yield rows.holds(f"The recorded {key}", "a value", gpu.get(key), gpu.get(key))
    yield rows.equal("The recorded version of Triton", triton.__version__, versions.get("triton"))
    yield rows.equal(
        "The recorded version of cuDNN", str(torch.backends.cudnn.version()), str(versions.get("cudnn"))
    )
