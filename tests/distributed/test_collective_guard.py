"""A step that fails on one rank once its collectives are no longer guarded."""

import weakref

import pytest
import torch
import torch.distributed as dist

from tests.distributed.wrappers import on_one_worker
from workbench.compat.distributed.collectives import Collective
from workbench.distributed.collective_guard import CollectiveGuard
from workbench.distributed.coordinator import Coordinator
from workbench.errors import OtherRankError

pytestmark = on_one_worker


def _run_out_of_memory(rank):
    storages, alive_at_zeros = [], []

    def allocate():
        activations = [torch.ones(4)]
        activations.append(activations)  # Only the garbage collector frees this.
        storages.append(weakref.ref(activations[0].untyped_storage()))
        raise torch.OutOfMemoryError("out of memory")

    def step(fails):
        try:
            if fails:
                allocate()
        except torch.OutOfMemoryError as error:
            raise RuntimeError("the backend failed") from error
        dist.all_reduce(torch.ones(4))

    def issue_with_zeros(call, issue=Collective.issue_with_zeros):
        alive_at_zeros.append(storages[0]() is not None)
        issue(call)

    coordinator = Coordinator(True, {})
    with coordinator.running(lambda loss: None), coordinator.as_team(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Collective, "issue_with_zeros", issue_with_zeros)
        guard = CollectiveGuard()
        while not guard.is_free:
            with guard.started():
                step(False)
        with pytest.raises(RuntimeError if rank else OtherRankError, match="backend failed"), guard.started():
            step(rank == 1)
    return alive_at_zeros


def test_a_failed_steps_tensors_are_freed_before_zeros_are_allocated(on_two_ranks):
    assert on_two_ranks(_run_out_of_memory) == [[], [False]]
