"""Runs each part of a check in a process of its own, and turns a crash or a hang into a failed row."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_check.catalog import Part
from gpu_check.rows import Row

ROOT = Path(__file__).parents[1]
_POLL_S = 0.1
KILL_LIMIT_S = 1.0
"""A process that is stuck in the GPU's driver may not end even when it is killed."""


@dataclass(frozen=True)
class Result:
    part: Part
    rows: list[Row]
    duration_s: float
    log: Path

    @property
    def has_failed(self) -> bool:
        return any(row.verdict == "fail" for row in self.rows)


def run_parts(
    parts: Sequence[Part], device_type: str, logs: Path, time_factor: float
) -> Generator[Result, None, None]:
    """Yields each result as its process ends. Closing the iterator kills the processes that still run."""
    groups = [[part for part in parts if not part.runs_alone], *([part] for part in parts if part.runs_alone)]
    for group in groups:
        with contextlib.ExitStack() as stack:
            running = [
                stack.enter_context(contextlib.closing(_Process(part, device_type, logs, time_factor)))
                for part in group
            ]
            while running:
                time.sleep(_POLL_S)
                for process in list(running):
                    if (result := process.poll()) is not None:
                        running.remove(process)
                        yield result


class _Process:
    def __init__(self, part: Part, device_type: str, logs: Path, time_factor: float) -> None:
        self._part, self._limit_s = part, part.limit_s * time_factor
        self._scratch = tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True)
        self._rows_path, self._log = Path(self._scratch.name, "rows.jsonl"), logs / f"{part.name}.log"
        self._start_s, self._is_killed = time.monotonic(), False
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "gpu_check.worker", part.function, device_type, self._rows_path],
                cwd=self._scratch.name,
                env={**_environment(device_type, Path(self._scratch.name)), **part.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def poll(self) -> Result | None:
        status, duration_s = self._process.poll(), time.monotonic() - self._start_s
        if status is None:
            if duration_s < self._limit_s:
                return None
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(_POLL_S)
        self._kill()
        rows, end = _read(self._rows_path)
        if cause := self._cause_of_failure(status, rows, end):
            rows.append(Row(f"The process of {self._part.name}", "runs to its end", cause, "fail"))
        return Result(self._part, rows, duration_s, self._log)

    def close(self) -> None:
        self._kill()
        self._scratch.cleanup()

    def _kill(self) -> None:
        """Kills the whole process group, which includes Inductor's compile workers."""
        if not self._is_killed:
            self._is_killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(KILL_LIMIT_S)

    def _cause_of_failure(
        self, status: int | None, rows: list[Row], end: dict[str, str] | None
    ) -> str | None:
        if end is not None and end["error"]:
            return end["error"]
        if status is None:
            return f"It was stopped at its time limit of {self._limit_s:g} s."
        if status < 0:
            return f"It was killed by signal {-status} ({signal.strsignal(-status)})."
        if status > 0:
            return f"It exited with status {status}."
        if end is None:
            return "It exited before the check had ended."
        return None if rows else "It gave no rows."


def _environment(device_type: str, scratch: Path) -> dict[str, str]:
    """Gives a process its own store and cold compile caches, and this clone's package."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))),
        "WORKBENCH_STORE": str(scratch / "store"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
    }
    if device_type == "cpu":
        # Scalar kernels spare each process Inductor's probe of the processor, which takes many seconds.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    return environment


def _read(path: Path) -> tuple[list[Row], dict[str, str] | None]:
    """Returns the worker's rows, and its last record if it got that far. It drops a line that is cut off."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    records = [json.loads(line) for line in lines]
    end = records.pop() if records and "error" in records[-1] else None
    return [Row(**record) for record in records], end
