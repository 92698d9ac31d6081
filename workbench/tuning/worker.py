"""Runs a `TrialRunner` in another process, so that a compile which hangs or crashes ends only that process.

The worker is a new interpreter, because a forked one can't use CUDA. It gets a pickled copy of the job.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import random
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import psutil
import torch

from workbench.compat import compiler_config
from workbench.compat.inductor import compilers
from workbench.errors import DeviceLostError, WorkbenchError, describe
from workbench.state import interrupts
from workbench.state.ambient import Ambient
from workbench.state.output_capture import OWN_THREADS
from workbench.tuning.trial_runner import TrialRunner, TuningJob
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
    """Raises whatever stops the job from being pickled. After a crash, `start` gives a new process."""

    def __init__(self, job: TuningJob, announce: Callable[[str], None], log: Callable[[str], None]) -> None:
        self._listeners = {"announce": announce, "log": log}
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-")
        self._job, self._output = Path(self._folder.name, "job.pt"), Path(self._folder.name, "output.txt")
        self._process: subprocess.Popen[bytes] | None = None
        config = {
            k: v for k, v in compiler_config.current().items() if isinstance(v, int | float | str | None)
        }
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        surroundings = Ambient.current(), config, random.getstate(), np.random.get_state(), gpu
        with _users_modules_by_value(
            [job.fn, *job.compilers.functions.values(), *job.compilers.registered.values()]
        ):
            torch.save((job, surroundings), self._job, pickle_module=cloudpickle)

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @interrupts.deferred()
    def start(self) -> None:
        """In a session of its own, the worker doesn't get the user's Ctrl-C."""
        with self._output.open("wb") as output:
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve()", str(self._job)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in sys.path)},
                start_new_session=True,
            )
        self._messages = _read_in_background(process.stdout, on_end=lambda: None)

    def call(self, method: str, *args: Any, limit_s: float, **kwargs: Any) -> Any:
        process = self._process
        assert process is not None and process.stdin is not None
        with contextlib.suppress(OSError):  # If it has ended, reading says how.
            _send(process.stdin, (method, args, kwargs))
        end_s, idle_looks, used_s = time.perf_counter() + limit_s, 0, 0.0
        while (left_s := end_s - time.perf_counter()) > 0:
            try:
                message = self._messages.get(timeout=min(left_s, _LOOK_S))
            except queue.Empty:
                earlier_s, used_s = used_s, self._processor_s()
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

    def close(self) -> None:
        with self._folder:
            self.stop()

    def _processor_s(self) -> float:
        assert self._process is not None
        total_s = 0.0
        with contextlib.suppress(psutil.Error):
            for each in (worker := psutil.Process(self._process.pid), *worker.children(recursive=True)):
                total_s += sum(each.cpu_times())
        return total_s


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
        job, (ambient, config, python_state, numpy_state, gpu) = torch.load(sys.argv[1], weights_only=False)
    except Exception as error:
        _send(answers, ("fatal", describe(error)))
        return
    compiler_config.assign(compiler_config.differences(config, compiler_config.current()))
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    for name, backend in job.compilers.registered.items():
        compilers.register(name, backend)
    runner = TrialRunner(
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


@contextlib.contextmanager
def _users_modules_by_value(callables: list[Any]) -> Iterator[None]:
    """Importing the user's file again would run it again, and give a function's globals other values."""
    installed = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib"))
    owners = (getattr(each, "__self__", each) for each in callables)
    modules = {sys.modules.get(getattr(owner, "__module__", None) or "") for owner in owners}
    known = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in filter(None, modules):
            is_users = not str(getattr(module, "__file__", None) or "").startswith(installed)
            if is_users and module.__name__ not in known and not module.__name__.startswith("workbench."):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
