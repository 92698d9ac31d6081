"""Runs candidates in another process, so that a compile which hangs or crashes ends only that process.

The worker is a new interpreter, because a forked one can't use CUDA. It gets a pickled copy of the job.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

from workbench.backends.spare_process import processor_s
from workbench.errors import DeviceLostError, WorkbenchError, describe
from workbench.state import interrupts
from workbench.state.output_capture import OWN_THREADS
from workbench.tuning import job_file
from workbench.variants.isolation import isolated

_LOOK_S, _MOST_IDLE_LOOKS = 4.0, 3
"""A worker has hung if it has used no processor time at so many looks in a row."""
_IDLE_SHARE = 0.02


class WorkerError(WorkbenchError):
    """A call has failed in the worker. If `is_timeout`, it had used up its time."""

    def __init__(self, message: str, *, is_timeout: bool = False) -> None:
        super().__init__(message)
        self.is_timeout = is_timeout


class Worker:
    """Calls the methods of ``kind(job, announce, log)``. After a crash, `start` gives a new process."""

    def __init__(
        self, job_path: Path, kind: type, announce: Callable[[str], None], log: Callable[[str], None]
    ) -> None:
        self._job_path, self._kind, self._listeners = job_path, kind, {"announce": announce, "log": log}
        self._output = job_path.with_name(f"output-{id(self)}.txt")
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @interrupts.deferred()
    def start(self) -> None:
        """In a session of its own, the worker doesn't get the user's Ctrl-C."""
        kind = f"{self._kind.__module__}:{self._kind.__name__}"
        with self._output.open("wb") as output:
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve()", str(self._job_path), kind],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in sys.path)},
                start_new_session=True,
            )
        self._messages = _read_in_background(process.stdout, on_end=lambda: None)

    def call(self, method: str, *args: Any, limit_s: float = math.inf, **kwargs: Any) -> Any:
        self.begin(method, *args, **kwargs)
        return self.result(limit_s)

    def begin(self, method: str, *args: Any, **kwargs: Any) -> None:
        assert self._process is not None and self._process.stdin is not None
        with contextlib.suppress(OSError):  # If it has ended, `result` says how.
            _send(self._process.stdin, (method, args, kwargs))

    def result(self, limit_s: float = math.inf) -> Any:
        process = self._process
        assert process is not None
        end_s, idle_looks, used_s = time.perf_counter() + limit_s, 0, 0.0
        while (left_s := end_s - time.perf_counter()) > 0:
            try:
                message = self._messages.get(timeout=min(left_s, _LOOK_S))
            except queue.Empty:
                earlier_s, used_s = used_s, processor_s(process.pid)
                idle_looks = idle_looks + 1 if abs(used_s - earlier_s) < _IDLE_SHARE * _LOOK_S else 0
                if idle_looks < _MOST_IDLE_LOOKS:
                    continue
                self.stop()
                raise WorkerError(f"it hung, and did nothing for {idle_looks * _LOOK_S:g} s") from None
            if message is None:
                raise WorkerError(f"it ended the worker process {_how(process.wait())}{self.stop()}")
            (kind, value), idle_looks = message, 0
            if kind in self._listeners:
                self._listeners[kind](value)
            elif kind == "result":
                return value
            else:
                if kind == "fatal":
                    self.stop()
                raise WorkerError(value)
        self.stop()
        raise WorkerError(
            f"it was stopped after {limit_s:.0f} s, which was its share of budget_s", is_timeout=True
        )

    @interrupts.deferred()
    def stop(self) -> str:
        """Ends the process and those that it has started. Gives its last line of output, for a message."""
        process, self._process = self._process, None
        if process is None:
            return ""
        with contextlib.suppress(psutil.Error):
            _terminate_children(psutil.Process(process.pid))
        process.kill()
        process.wait()
        with contextlib.suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()
        self._listeners["log"](output := self._output.read_text(errors="replace"))
        return "".join(f" ({line[:200]})" for line in output.strip().splitlines()[-1:])

    def resident_bytes(self) -> int:
        """Gives 0 if it isn't running."""
        with contextlib.suppress(psutil.Error):
            if self._process is not None:
                return psutil.Process(self._process.pid).memory_info().rss
        return 0


def serve() -> None:
    """The worker's main function. It ends as soon as its input does, as when the user's process is killed."""

    def end() -> None:
        _terminate_children(psutil.Process())
        os._exit(0)

    requests = _read_in_background(os.fdopen(os.dup(0), "rb"), on_end=end)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        job, ambient = job_file.load(Path(sys.argv[1]))
    except Exception as error:
        _send(answers, ("fatal", describe(error)))
        return
    runner = pkgutil.resolve_name(sys.argv[2])(
        job, lambda text: _send(answers, ("announce", text)), lambda text: _send(answers, ("log", text))
    )
    with ambient.applied(), isolated():
        while request := requests.get():
            method, args, kwargs = request
            try:
                _send(answers, ("result", getattr(runner, method)(*args, **kwargs)))
            except Exception as error:
                _send(answers, ("log", traceback.format_exc()))
                text = str(error) if isinstance(error, WorkbenchError) else describe(error)
                _send(answers, ("fatal" if isinstance(error, DeviceLostError) else "error", text))


def _send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _read_in_background(stream: IO[bytes] | None, on_end: Callable[[], None]) -> queue.SimpleQueue[Any]:
    """The queue gets each message, and None when the stream has ended."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        assert stream is not None
        with stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(stream))
        on_end()
        messages.put(None)

    threading.Thread(target=read, name=f"{OWN_THREADS} messages", daemon=True).start()
    return messages


def _terminate_children(process: psutil.Process) -> None:
    """On SIGTERM, a C++ compiler deletes its unfinished output, which the cache would take for a kernel."""
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.terminate()


def _how(status: int) -> str:
    return (
        f"with the signal {signal.Signals(-status).name}" if status < 0 else f"with the exit status {status}"
    )
