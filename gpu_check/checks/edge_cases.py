"""Tries three programs that can leave a wrong weight, a peak of zero or a ruined CUDA context."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn import functional

import workbench as wb
from gpu_check import plain_torch, rows, run_tables
from gpu_check.rows import Row
from workbench import units

_PEAK_TOLERANCE = 0.05


def triton_write(device: torch.device) -> Iterator[Row]:
    """A step updates a weight with a Triton kernel. On the CPU, NumPy does that."""
    if device.type == "cuda":
        from gpu_check.triton_kernel import add_one
    else:
        yield rows.needs_cuda("The write by a Triton kernel")

        def add_one(tensor: Tensor) -> None:
            torch.compiler.disable(lambda: tensor.numpy().__iadd__(1))()

    # The weight is too large to be among the small tensors that the workbench copies as a precaution.
    model = nn.Linear(4096, 2048, bias=False, device=device).requires_grad_(False)
    x = torch.randn(8, 4096, device=device)

    def step(x: Tensor) -> Tensor:
        add_one(model.weight)
        result: Tensor = model(x)
        return result

    expected = model.weight + 1
    step(x)
    yield rows.equal("A plain call adds 1 to the weight", True, torch.equal(model.weight, expected))
    before = plain_torch.host_copy(plain_torch.state_of(model))
    backends = ("eager", "inductor" if device.type == "cuda" else "aot_eager")
    profiled = wb.profile(step, (x,), backends=backends)
    for backend in backends:
        yield run_tables.statuses(profiled, backend)
    yield rows.none_of(
        "Weights that the profile changed", plain_torch.changed(before, plain_torch.state_of(model))
    )


def async_allocator(device: torch.device) -> Iterator[Row]:
    """Under cudaMallocAsync, the peak must be right, or be missing with a finding that says why."""
    if device.type == "cuda":
        yield rows.equal("The allocator", "cudaMallocAsync", torch.cuda.get_allocator_backend())
    else:
        yield rows.needs_cuda("The allocator cudaMallocAsync")

    def step(x: Tensor) -> Tensor:
        return x.sin().cos().exp()

    x = torch.randn(2**24 if device.type == "cuda" else 2**16, device=device)
    expected_bytes = plain_torch.peak_bytes(lambda: step(x), device, [x])
    profiled = wb.profile(step, (x,), backends=("eager",))
    yield run_tables.statuses(profiled, "eager")
    subject, peak_bytes = "Eager's peak against torch's", run_tables.total(profiled, "eager", "peak_bytes")
    if device.type == "cuda" and math.isnan(peak_bytes):
        codes = sorted(set(profiled.findings.code))
        yield rows.holds("Findings, as the peak is missing", "include no-peak", codes, "no-peak" in codes)
    else:
        yield rows.near(subject, expected_bytes, peak_bytes, _PEAK_TOLERANCE, units.size)
    yield rows.equal("Subgraphs with a peak of zero", 0, int((profiled.timings.peak_bytes == 0).sum()))


def _slightly_wrong(graph: GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    return lambda *inputs: [1.01 * output for output in graph(*inputs)]


def saturated_loss(device: torch.device) -> Iterator[Row]:
    """A mismatch makes the workbench disturb eager's values. A probability above 1 is a device assert."""

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy(logits.sigmoid(), targets)

    logits = torch.linspace(-20, 20, 4096, device=device)
    targets = (logits > 0).float()
    expected = loss(logits, targets).item()
    profiled = wb.profile(loss, (logits, targets), backends={"eager": None, "wrong": _slightly_wrong})
    yield run_tables.statuses(profiled, "eager")
    yield run_tables.statuses(profiled, "wrong", ["mismatch"])
    if device.type == "cuda":
        yield run_tables.no_findings(profiled, "device-lost")
    else:
        yield rows.needs_cuda("Findings device-lost")
    yield rows.equal("The loss after the profile", expected, loss(logits, targets).item())
