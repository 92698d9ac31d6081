"""Warms up the backends on a spare core while Dynamo traces the model."""

from __future__ import annotations

import contextlib
import contextvars
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping

import torch

from workbench.backends.backend import Backend
from workbench.compat.dynamo import compile_phases

_THREAD = "workbench warm-up"


class BackgroundWarmup:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self.seconds: dict[str, float] = {}
        """The warm-up time by backend label. A warm-up that backends share counts for the first of them."""
        self._labels = {b.warmup: label for label, b in reversed(list(backends.items())) if b.warmup}

    def begin(self, device: torch.device) -> None:
        if self._labels and device.type == "cpu" and has_a_spare_core():
            jobs = {label: warmup() for warmup, label in self._labels.items()}
            # torch's settings are context variables.
            context = contextvars.copy_context()
            threading.Thread(target=context.run, args=(self._work, jobs), name=_THREAD).start()

    def wait(self) -> None:
        """Must return before anything is timed. It also waits for a thread left by an interrupted run."""
        for thread in threading.enumerate():
            if thread.name == _THREAD:
                thread.join()

    def _work(self, jobs: Mapping[str, Callable[[], None]]) -> None:
        # Child processes inherit the signal mask. If an interrupt killed the C++ compiler, Inductor would
        # conclude that the processor has no vector instructions, and build slow kernels from then on.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        for label, job in jobs.items():
            start_s = time.perf_counter()
            # The backend's `start` will hit the same error and report it.
            with compile_phases.unreported(), contextlib.suppress(Exception):
                job()
            self.seconds[label] = time.perf_counter() - start_s


def has_a_spare_core() -> bool:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores > int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and hasattr(signal, "pthread_sigmask")
