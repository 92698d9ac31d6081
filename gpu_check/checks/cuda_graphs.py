"""Replays a ResNet's modules as CUDA graphs, and then offers a backend that can't be recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

import workbench as wb
from gpu_check import models, plain_torch, rows, run_tables
from gpu_check.rows import Row
from workbench import units

# This is room for cuBLAS's workspaces, which outlive a graph. One activation of the ResNet takes 49 MiB.
_MOST_POOL_BYTES = 192 * 2**20


def run(device: torch.device) -> Iterator[Row]:
    yield from _resnet(device)
    yield from _backend_that_synchronizes(device)


def _resnet(device: torch.device) -> Iterator[Row]:
    is_cuda = device.type == "cuda"
    blocks, channels, batch, side = (4, 64, 64, 112) if is_cuda else (2, 4, 4, 16)
    model = models.ResNet(blocks=blocks, channels=channels).to(device)
    images = torch.randn(batch, 3, side, side, device=device)
    before = plain_torch.host_copy(plain_torch.state_of(model))
    backends = ("eager", "inductor" if is_cuda else "aot_eager")
    profiled = wb.profile(model, (images,), backends=backends, split="module", post_graph=True)

    yield rows.equal("Subgraphs: the stem, the blocks and the head", blocks + 2, len(profiled.subgraphs))
    for backend in backends:
        yield run_tables.statuses(profiled, backend)
        yield run_tables.statuses(profiled, f"{backend}+cudagraph", ["ok" if is_cuda else "unavailable"])
    yield rows.none_of(
        "Weights and buffers that changed", plain_torch.changed(before, plain_torch.state_of(model))
    )
    subject = "Memory still allocated in the pools of CUDA graphs"
    if is_cuda:
        pools = (segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))
        yield rows.at_most(
            subject, _MOST_POOL_BYTES, sum(pool["allocated_size"] for pool in pools), units.size
        )
    else:
        yield rows.needs_cuda(subject)


def _synchronizing(graph: GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    def call(*inputs: Tensor) -> Any:
        outputs = graph(*inputs)
        outputs[0].sum().item()
        return outputs

    return call


def _backend_that_synchronizes(device: torch.device) -> Iterator[Row]:
    x = torch.randn(1024, device=device)
    torch.manual_seed(1)
    expected = torch.rand(4, device=device).tolist()
    torch.manual_seed(1)
    backends = {"eager": None, "item": _synchronizing}
    profiled = wb.profile(lambda x: x.sin() * x, (x,), backends=backends, post_graph=True)

    yield run_tables.statuses(profiled, "item")
    yield run_tables.statuses(profiled, "item+cudagraph", ("failed", "unavailable"))
    is_same = torch.rand(4, device=device).tolist() == expected
    yield rows.equal("torch.rand afterwards gives what it gives without a profile", True, is_same)
    subject = "The default stream is current afterwards"
    if device.type == "cuda":
        yield rows.equal(subject, True, torch.cuda.current_stream() == torch.cuda.default_stream())
    else:
        yield rows.needs_cuda(subject)
