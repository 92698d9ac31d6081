"""One small model under each kind of parallelism."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.models import Block, Tower

# One pair of ranks serves all of these tests.
on_one_worker = pytest.mark.xdist_group("two ranks")


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def wrapped(kind, layers=2, width=8):
    torch.manual_seed(0)
    model = Tower(layers, width)
    if kind.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, static_graph=kind == "ddp-static")
    if kind.startswith("fsdp1"):
        return FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            use_orig_params=kind == "fsdp1",
            auto_wrap_policy=ModuleWrapPolicy({Block}),
        )
    if kind.startswith("fsdp2"):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = checkpoint_wrapper(block) if kind == "fsdp2-checkpointed" else block
            fully_shard(model.blocks[index], mesh=mesh())
        return fully_shard(model, mesh=mesh())
    assert kind == "tensor-parallel"
    blocks = [nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4)) for _ in range(layers)]
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return nn.Sequential(*(parallelize_module(block, mesh(), plan) for block in blocks))


def batch(kind, rank, size=3):
    generator = torch.Generator().manual_seed(0 if kind == "tensor-parallel" else rank)
    return torch.randn(size, 4, generator=generator)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def train(model, x):
    """Takes a step, on top of whatever gradients there are."""
    model(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def assert_same_weights(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(local(ours), local(theirs), rtol=0, atol=0)
