import dataclasses
import queue
import signal
import subprocess
import sys
import threading

import pytest
import torch
from torch._dynamo.utils import dynamo_timed

import workbench as wb
from tests.models import assert_all_ok, profile
from workbench.backends import torch_backends, warmup
from workbench.compat.inductor import compilers


@pytest.fixture
def with_warmup(monkeypatch):
    """Profiles under a cheap backend whose warm-up is `job`."""
    create = torch_backends.create
    monkeypatch.setattr(warmup, "has_a_spare_core", lambda: True)

    def run(job, fn=torch.sin, **options):
        changes = {"warmup": lambda: job, "start": lambda device: None}
        monkeypatch.setattr(
            torch_backends, "create", lambda name: dataclasses.replace(create(name), **changes)
        )
        return profile(fn, torch.ones(3), backends=("aot_eager",), **options)

    return run


def test_the_warmup_runs_beside_the_trace_and_ends_before_anything_is_timed(with_warmup):
    is_traced, events = threading.Event(), queue.SimpleQueue()  # A list would be put back.

    def job():
        with dynamo_timed("compile_file"):
            events.put(is_traced.wait(60))
        threading.Event().wait(0.2)
        events.put("done")

    @torch.compiler.disable
    def note():
        if is_traced.is_set():
            events.put("repeated")
        elif any(thread.name == warmup._THREAD for thread in threading.enumerate()):
            is_traced.set()

    def step(x):
        y = x.sin()
        note()
        return y.cos()

    run = with_warmup(job, step)
    assert [events.get_nowait() for _ in range(3)] == [True, "done", "repeated"]
    assert run.meta["backend_startup_s"]["aot_eager"] >= 0.2
    assert "kernel_build" not in set(run.compiles.phase)


def test_an_interrupt_doesnt_reach_the_compilers_of_the_warmup(with_warmup):
    interrupts_itself = "import os, signal; os.kill(os.getpid(), signal.SIGINT)"
    codes = []
    with_warmup(lambda: codes.append(subprocess.run([sys.executable, "-c", interrupts_itself]).returncode))
    assert codes == [0]
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_warmup_that_fails_does_not_affect_the_run(with_warmup):
    assert_all_ok(with_warmup(lambda: 1 / 0))


def test_inductors_warmup_precompiles_the_header_that_its_kernels_use(monkeypatch):
    from torch._inductor import codecache

    precompile, headers = codecache._precompile_header, []

    def noting(*args, **kwargs):
        headers.append(precompile(*args, **kwargs))
        return headers[-1]

    monkeypatch.setattr(codecache, "_precompile_header", noting)
    monkeypatch.setattr(codecache.CppPythonBindingsCodeCache, "cache", {})
    compilers.inductor_warmup()()
    assert len(headers) == 1
    wb.profile(torch.sinh, torch.ones(7), backends=("inductor",), end_to_end=False)
    assert len(headers) > 1 and len(set(headers)) == 1
