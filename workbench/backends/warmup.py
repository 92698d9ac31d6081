"""Runs the backends' groundwork on a spare core, while Dynamo traces on the other."""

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

_THREAD = "workbench head start"


class BackgroundWarmup:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self.seconds: dict[str, float] = {}
        """By label. Groundwork that backends share counts for the first."""
        self._labels = {b.warmup: label for label, b in reversed(list(backends.items())) if b.warmup}

    def begin(self, device: torch.device) -> None:
        if self._labels and device.type == "cpu" and _has_a_spare_core():
            jobs = {label: warmup() for warmup, label in self._labels.items()}
            # torch's settings are context variables.
            context = contextvars.copy_context()
            threading.Thread(target=context.run, args=(self._work, jobs), name=_THREAD).start()

    def wait(self) -> None:
        """Nothing may be timed before this returns. An interrupted run's thread may be at work too."""
        for thread in threading.enumerate():
            if thread.name == _THREAD:
                thread.join()

    def _work(self, jobs: Mapping[str, Callable[[], None]]) -> None:
        # Children inherit the mask. Inductor would take a compiler that an interrupt ended for a processor
        # without vector instructions, and build slow kernels for the rest of the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        for label, job in jobs.items():
            start_s = time.perf_counter()
            # The backend's `start` meets the same error, and reports it.
            with compile_phases.unheard(), contextlib.suppress(Exception):
                job()
            self.seconds[label] = time.perf_counter() - start_s


def _has_a_spare_core() -> bool:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores > int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and hasattr(signal, "pthread_sigmask")
