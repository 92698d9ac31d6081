"""Times an eager step of tiny kernels, which an attached profiler would slow down, against the headline."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

import workbench as wb
from gpu_check import models, plain_torch, rows, run_tables
from gpu_check.rows import Row
from workbench import units

_CALLS = 300
_TOLERANCE = 0.10
_KERNEL_TOLERANCE = 0.25


@torch.no_grad()
def run(device: torch.device) -> Iterator[Row]:
    model = models.Mlp(layers=64 if device.type == "cuda" else 8, width=32).to(device)
    x = torch.randn(8, 32, device=device)
    step = functools.partial(model, x)
    plain_torch.median_us(step, device, _CALLS)  # This is the warm-up.
    fresh_us = plain_torch.median_us(step, device, _CALLS)
    profiled = wb.profile(model, (x,), backends=("eager", "dynamo-eager"), split="graph")
    later_us = plain_torch.median_us(step, device, _CALLS)

    yield run_tables.statuses(profiled, "eager")
    step_us = run_tables.total(profiled, "eager", "step_us")
    subject = "Eager's step_us against a plain loop in a fresh process"
    yield rows.timed(rows.near(subject, fresh_us, step_us, _TOLERANCE, units.duration), device.type)
    # Torch's profiler leaves CUPTI attached, so this slowdown isn't the workbench's to prevent.
    later = f"{units.duration(later_us)} ({later_us / fresh_us - 1:+.1%})"
    yield Row("The plain loop after the profile", units.duration(fresh_us), later, "not judged")

    subject, kernel_us = (
        "Eager's kernel_us against torch's profiler",
        run_tables.total(profiled, "eager", "kernel_us"),
    )
    if device.type == "cuda":
        yield rows.near(
            subject, plain_torch.kernel_us(step, device), kernel_us, _KERNEL_TOLERANCE, units.duration
        )
    else:
        yield rows.needs_cuda(subject)
