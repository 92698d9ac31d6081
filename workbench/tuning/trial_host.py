"""Chooses where the candidates run: in a worker if the job can be copied into one, and otherwise here."""

from __future__ import annotations

import contextlib
import math
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.errors import DeviceLostError, WorkbenchError, describe
from workbench.record.schema import Finding
from workbench.state import interrupts
from workbench.state.output_capture import OutputCapture
from workbench.tuning import job_file
from workbench.tuning.step_facts import StepFacts, is_same_step
from workbench.tuning.trial_runner import TrialRunner, TuningJob
from workbench.tuning.worker import Worker, WorkerError


class TrialHost:
    def __init__(self, job: TuningJob, announce: Callable[[str], None], output: OutputCapture) -> None:
        self._job, self._announce, self._output = job, announce, output
        self._worker: Worker | None = None
        self._local: TrialRunner | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-")
        self._job_path = Path(self._folder.name, "job.pt")
        self.findings: list[Finding] = []

    def start(self) -> StepFacts:
        """The step first runs here, so its errors are the user's own, and its copy can be checked."""
        try:
            self._worker = Worker(self._job_path, TrialRunner, self._announce, self._output.add)
            job_file.save(self._job, self._job_path)
            self._worker.start()
        except Exception as error:
            interrupts.check()
            self._do_without_a_worker(f"it can't be pickled: {describe(error)}")
        facts = self._start_here()
        if self._worker is None:
            return facts
        self._close_local()
        self._announce("starting a worker process")
        try:
            if is_same_step(facts, self._worker.call("start")):
                return facts
            self._do_without_a_worker("its copy gave other results: it may read something that wasn't copied")
        except WorkerError as error:
            self._do_without_a_worker(f"its copy failed there: {error}")
        return self._start_here()

    def call(self, method: str, *args: Any, limit_s: float = math.inf, **kwargs: Any) -> Any:
        """Calls a method of `TrialRunner`, and raises `WorkerError` if it fails. The limit needs a worker."""
        if self._worker is None:
            try:
                with self._output.diverted():
                    return getattr(self._local, method)(*args, **kwargs)
            except DeviceLostError:
                raise
            except Exception as error:
                interrupts.check()
                self._output.add(traceback.format_exc())
                raise WorkerError(
                    str(error) if isinstance(error, WorkbenchError) else describe(error)
                ) from error
        if not self._worker.is_running:
            self._announce("starting another worker process")
            self._worker.start()
            self._worker.call("start")
        return self._worker.call(method, *args, limit_s=limit_s, **kwargs)

    def fresh_workers(self, kind: type, count: int) -> list[Worker]:
        """Gives workers that are yet to be started, or none if the job or the memory doesn't allow them."""
        if self._worker is None or count * self._worker.resident_bytes() > psutil.virtual_memory().available:
            return []
        return [Worker(self._job_path, kind, self._announce, self._output.add) for _ in range(count)]

    def close(self) -> None:
        with self._folder, contextlib.ExitStack() as stack:
            stack.callback(self._close_local)
            if self._worker is not None:
                stack.callback(self._worker.stop)

    def _start_here(self) -> StepFacts:
        self._local = TrialRunner(self._job, self._announce, self._output.add)
        with self._output.diverted():
            return self._local.start()

    def _close_local(self) -> None:
        local, self._local = self._local, None
        if local is not None:
            local.close()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # The worker needs that memory.

    def _do_without_a_worker(self, why: str) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.stop()
        message = f"The candidates ran in this process, and not in a worker, because {why}"
        fix = (
            "The figures are unaffected, but a compile that hangs or crashes would take this process with it."
        )
        self.findings.append(Finding("no-worker", "info", message, fix))
