import contextlib
import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from workbench.dynamo.step import Step
from workbench.options import Options
from workbench.record.schema import findings_table
from workbench.session.session import Session
from workbench.session.tables.graphs import capture_tables
from workbench.state.output_capture import OutputCapture
from workbench.state.tensor_store import TensorStore


@contextlib.contextmanager
def watched():
    """Gives the tables of ``wb.capture``, from a cold Dynamo, without the slow splitting and storing."""
    tables = SimpleNamespace()
    torch.compiler.reset()
    with contextlib.closing(Session(Options(backends=(), trace=False, memory=False))) as session:
        with session.watching():
            yield tables
        with session.output_capture.diverted():
            capture = session.trace_samples().capture
    assert "replay-failed" not in [finding.code for finding in capture.findings], (
        session.output_capture.text()
    )
    vars(tables).update(capture_tables(capture), findings=findings_table(capture.findings))


def captured(fn, *calls, backend="eager", **settings):
    """The tables of `fn`, compiled with `settings` and called with each tuple of arguments."""
    compiled = torch.compile(fn, backend=backend, **settings)
    with watched() as tables:
        for arguments in calls:
            compiled(*arguments)
    return tables


def after_dry_run(fn, *args):
    """Does a dry run of `fn`, and returns the first arguments of `capture_step`."""
    tensor_store = TensorStore()
    step = Step(fn, args, {}, Options(), tensor_store)
    step.dry_run()
    return step, tensor_store, OutputCapture()


def passing_on(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def first_of_two_ranks():
    """A mesh whose collectives do nothing."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (2,))
    finally:
        dist.destroy_process_group()
