"""Checks that a profile leaves the user's own `reduce-overhead` loop replaying its CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import MarkStepBox

import workbench as wb
from gpu_check import models, plain_torch, rows, run_tables
from gpu_check.rows import Row
from workbench import units

_WARMUP_CALLS = 5
_CALLS = 50
# A call that records a graph takes many times as long as a replay. An attached CUPTI slows a replay far less.
_MOST_SLOWDOWN = 2


@torch.no_grad()
def run(device: torch.device) -> Iterator[Row]:
    is_cuda = device.type == "cuda"
    width = 2048 if is_cuda else 32
    model, x = models.Mlp(layers=4, width=width).to(device), torch.randn(width, width, device=device)
    compiled, expected = torch.compile(model, mode="reduce-overhead"), model(x).item()
    output = None

    def call() -> None:
        # The last output is alive during a call, as in most loops. Only then does the step counter matter.
        nonlocal output
        output = compiled(x)

    plain_torch.median_us(call, device, _WARMUP_CALLS)
    before_us, counter = plain_torch.median_us(call, device, _CALLS), MarkStepBox.mark_step_counter
    first_recordings = _recordings()
    backend = "inductor-reduce-overhead" if is_cuda else "inductor"
    profiled = wb.profile(model, (x,), backends=("eager", backend), split="graph")
    yield run_tables.statuses(profiled, backend)
    yield rows.equal("The CUDA-graph step counter after the profile", counter, MarkStepBox.mark_step_counter)

    plain_torch.median_us(call, device, _WARMUP_CALLS)
    recordings, reserved_bytes = _recordings(), torch.cuda.memory_reserved(device) if is_cuda else 0
    after_us = plain_torch.median_us(call, device, _CALLS)
    subject = f"Median of {_CALLS} calls after the profile"
    yield rows.timed(rows.at_most(subject, _MOST_SLOWDOWN * before_us, after_us, units.duration), device.type)
    yield rows.near("The loop's result against eager's", expected, compiled(x).item(), 0.01, "{:.5g}".format)
    if not is_cuda:
        yield rows.needs_cuda("CUDA graphs recorded and memory reserved in those calls")
        return
    yield rows.at_least("CUDA graphs that the loop recorded before the profile", 1, first_recordings, str)
    yield rows.equal("CUDA graphs recorded in those calls", 0, _recordings() - recordings)
    yield rows.at_most(
        "Reserved memory after them", reserved_bytes, torch.cuda.memory_reserved(device), units.size
    )


def _recordings() -> int:
    """At each recording, Inductor adds the number of inputs that aren't weights. The model has one."""
    return counters["inductor"]["cudagraph_recorded_non_static_inputs"]
