import os
import signal
import sys
import time

import psutil
import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from tests.models import Tower, assert_all_ok, profile
from workbench.backends import spare_process
from workbench.backends.spare_process import SpareProcess
from workbench.compat.inductor import forked_compile
from workbench.measure.candidate import Candidate
from workbench.session import compile_ahead

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="compiling ahead needs Linux")


def has_ended(pid):
    return not psutil.pid_exists(pid)


def test_a_spare_process_gives_its_result_at_the_lowest_priority():
    pid, niceness = SpareProcess(lambda: (os.getpid(), os.nice(0))).result()
    assert niceness == 19 and pid != os.getpid() and has_ended(pid)


@pytest.mark.parametrize(
    "work",
    [lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: time.sleep(1000)],
    ids=["raises", "is killed", "hangs"],
)
def test_a_spare_process_that_fails_gives_nothing(monkeypatch, work):
    monkeypatch.setattr(spare_process, "_STALLED_S", 0.05)
    assert SpareProcess(work).result() is None


@pytest.fixture
def started(monkeypatch):
    """The ids of the processes that compile ahead, which they now do for a small model."""
    pids, init = [], SpareProcess.__init__
    monkeypatch.setattr(compile_ahead, "FEWEST_NODES", 1)
    monkeypatch.setattr(compile_ahead, "has_a_spare_core", lambda: True)
    monkeypatch.setattr(compile_ahead.host_memory, "has_room_for", lambda size_bytes, share: True)
    monkeypatch.setattr(
        SpareProcess, "__init__", lambda self, work: (init(self, work), pids.append(self._pid))[0]
    )
    return pids


@pytest.mark.slow
def test_the_whole_step_is_found_in_the_cache_and_keeps_its_compile_time(started):
    with fresh_cache():
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        run = profile(Tower(layers=2), torch.randn(8, 4), backends=("eager", "inductor"), memory=True)
    assert_all_ok(run)
    assert len(started) == 1 and has_ended(started[0])
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    assert "compile-estimated" in set(run.findings.code) and not run.totals.compile_cached[1]
    phases = run.compiles.query("scope == 'step'").set_index("phase").compile_s
    assert {"tracing", "lowering", "codegen", "kernel_build"} <= set(phases.index)
    assert phases.sum() == pytest.approx(run.totals.compile_s[1], rel=0.1)


def test_the_process_is_stopped_while_anything_is_timed_and_its_failure_costs_nothing(started, monkeypatch):
    def spin(compile):
        while True:
            pass

    seen, time_once = set(), Candidate.time_once

    def noting_status(self):
        if not self.variant.workload.is_whole_step:
            deadline_s = time.monotonic() + 5  # The signal takes effect when the process is next scheduled.
            while (
                status := psutil.Process(started[0]).status()
            ) != "stopped" and time.monotonic() < deadline_s:
                time.sleep(0.01)
            seen.add(status)
        return time_once(self)

    monkeypatch.setattr(forked_compile, "compile_in_child", spin)
    monkeypatch.setattr(SpareProcess, "result", SpareProcess.close)
    monkeypatch.setattr(Candidate, "time_once", noting_status)
    with torch.no_grad():
        run = profile(Tower(layers=2), torch.randn(8, 4), backends=("eager", "inductor"))
    assert_all_ok(run)
    assert seen == {"stopped"} and has_ended(started[0])
    assert "compile-estimated" not in set(run.findings.code)


def test_an_interrupt_ends_the_process(started, monkeypatch):
    def interrupt(self, checker):
        raise KeyboardInterrupt

    monkeypatch.setattr(Candidate, "prepare", interrupt)
    with pytest.raises(KeyboardInterrupt):
        profile(Tower(), torch.randn(8, 4), backends=("eager", "inductor"))
    assert has_ended(started[0])


@pytest.mark.parametrize(
    "options", [{"compile_ahead": False}, {"budget_s": 100}, {"end_to_end": False}], ids=str
)
def test_some_options_start_no_process(started, options):
    with torch.no_grad():
        profile(Tower(layers=2), torch.randn(8, 4), backends=("eager", "inductor"), only="head", **options)
    assert not started
