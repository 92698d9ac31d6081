"""A job computes the same with and without `capture`, bit for bit, and compiles just as often."""

import contextlib
import multiprocessing
import random
import sys

import numpy as np
import pytest
import torch

import workbench as wb
from tests.dynamo.helpers import watched
from tests.watch.programs import COMPILES, PROGRAMS
from workbench.compat import patches


def as_plain_data(value):
    """Tensors become bytes, so that equality is exact and NaN equals itself."""
    if isinstance(value, torch.nn.Module):
        held = [{k: v for k, v in vars(module).items() if k[0] != "_"} for module in value.modules()]
        return as_plain_data([value.state_dict(), [p.grad for p in value.parameters()], held])
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().contiguous().reshape(-1)
        return value.shape, value.dtype, value.requires_grad, dense.view(torch.uint8).tolist()
    if isinstance(value, dict):
        return {key: as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item) for item in value]
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value if isinstance(value, int | float | str | bytes | None) else type(value).__name__


def outcome(program, context):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    COMPILES.clear()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    results = as_plain_data(program(context))
    return {
        "results": results,
        "next random numbers": (torch.rand(3).tolist(), random.random(), np.random.rand()),
        "compiles": (list(COMPILES), torch._dynamo.utils.counters["stats"]["unique_graphs"]),
    }


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_job_is_not_changed_by_capture(name):
    recording = wb.capture(backends=())
    watched = outcome(PROGRAMS[name], recording)
    assert watched == outcome(PROGRAMS[name], contextlib.nullcontext())
    assert not patches.active()
    run = recording.run
    assert len(run.observed)
    is_scripted = name in ("torchscript", "scripts_a_named_range")
    log = run.path / "log.txt"
    assert ("replay-failed" in set(run.findings.code)) == is_scripted, log.exists() and log.read_text()
    assert len(run.graphs) or is_scripted or name == "recurrent"


@pytest.mark.parametrize("name", ["batch_norm", "own_torch_generator", "compiled_with_state", "closure"])
def test_measuring_the_replays_changes_nothing_either(name):
    recording = wb.capture(backends=("eager", "aot_eager"), steps="1:3")
    assert outcome(PROGRAMS[name], recording) == outcome(PROGRAMS[name], contextlib.nullcontext())
    assert set(recording.run.totals.status) == {"ok"}


def test_the_comparison_notices_a_change():
    @contextlib.contextmanager
    def drawing():
        yield torch.rand(1)

    assert outcome(PROGRAMS["dropout"], drawing()) != outcome(PROGRAMS["dropout"], contextlib.nullcontext())


def test_a_process_that_was_forked_outside_a_capture_can_make_one():
    def job():
        with watched() as tables:
            torch.nn.ReLU()(torch.ones(2))
        sys.exit(len(tables.graphs) + 10)

    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join()
    assert process.exitcode == 11
