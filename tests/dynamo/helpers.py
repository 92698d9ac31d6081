import contextlib

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import workbench as wb


def captured(fn, *calls, backend="eager", **settings):
    """The run of `fn`, compiled with `settings` and called with each tuple of arguments."""
    compiled = torch.compile(fn, backend=backend, **settings)
    with wb.capture(backends=()) as recording:
        for arguments in calls:
            compiled(*arguments)
    return recording.run


@contextlib.contextmanager
def first_of_two_ranks():
    """A mesh whose collectives do nothing."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (2,))
    finally:
        dist.destroy_process_group()
