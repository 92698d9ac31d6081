"""Runs a function in a forked process that gets only spare cores, and that can be paused."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Generic, NoReturn, TypeVar

import psutil

_Result = TypeVar("_Result")
_STALLED_S = 10


class SpareProcess(Generic[_Result]):
    """The process and those that it starts are a group of their own, which ends if its parent is killed."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._connection, child_end = multiprocessing.connection.Pipe(duplex=False)
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", DeprecationWarning
            )  # Python warns of a fork beside other threads.
            self._pid: int | None = os.fork()
        if self._pid == 0:
            _serve(work, child_end)
        child_end.close()
        with contextlib.suppress(OSError):  # Both sides do this, so that it has happened when either goes on.
            os.setpgid(self._pid, self._pid)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        try:
            self._signal(signal.SIGSTOP)
            yield
        finally:
            self._signal(signal.SIGCONT)

    def result(self) -> _Result | None:
        """Waits for the end. Gives None if the work has failed, or has stopped using the processor."""
        try:
            used_s = None
            while not self._connection.poll(_STALLED_S):
                if used_s == (used_s := processor_s(self._pid)):
                    return None
            return self._connection.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            return None
        finally:
            self.close()

    def close(self) -> None:
        # On SIGTERM, a C++ compiler deletes its unfinished output, which the cache would take for a kernel.
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        pid, self._pid = self._pid, None
        if pid is not None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        self._connection.close()

    def _signal(self, number: int) -> None:
        if self._pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, number)


def processor_s(pid: int | None) -> float:
    """The processor time that a process and its descendants have used."""
    total_s = 0.0
    with contextlib.suppress(psutil.Error):
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            total_s += sum(process.cpu_times())
    return total_s


def _serve(work: Callable[[], object], connection: multiprocessing.connection.Connection) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.nice(19)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        sys.stdout = sys.stderr = nowhere = open(os.devnull, "w")  # noqa: PTH123, SIM115
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
        connection.send(work())
    finally:
        os._exit(0)
