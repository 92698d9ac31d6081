"""Detects a dead rank, and exits this process if it is stuck waiting for that rank.

A thread on each rank increments a counter in the job's key-value store. A rank whose counter stops is lost.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workbench.errors import OptionError, RankLostError

_BEAT_S = 0.5
_SILENCE_S = 20.0
# The timeout is shorter when something else suggests that a rank has died.
_SUSPECT_SILENCE_S = 3.0
_GRACE_S = 5.0


def silence_s() -> float:
    text = os.environ.get("WORKBENCH_RANK_TIMEOUT_S", str(_SILENCE_S))
    with contextlib.suppress(ValueError):
        if float(text) >= 1:
            return float(text)
    raise OptionError(f"WORKBENCH_RANK_TIMEOUT_S must be a number of seconds, 1 or more, not {text!r}.")


class Heartbeat:
    """`store` must be a connection that nothing else uses. `on_stuck` is called before the process exits."""

    def __init__(self, store: Any, rank: int, ranks: Sequence[int]) -> None:
        self.watched = [other for other in ranks if other != rank]
        self.loss: RankLostError | None = None
        self.on_stuck: Callable[[RankLostError], None] | None = None
        self._store, self._rank, self._silence_s = store, rank, silence_s()
        self._last_seen: dict[int, tuple[int, float]] = {}
        self._suspects_until_s = 0.0
        self._has_raised = self._is_silent = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="workbench heartbeat", daemon=True)
        self._publish(0)

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        # A launcher sends SIGTERM to the other ranks as soon as one dies. Without a handler, they couldn't
        # record which rank died first.
        is_main = threading.current_thread() is threading.main_thread()
        takes_signal = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        handler = self._terminated
        if takes_signal:
            signal.signal(signal.SIGTERM, handler)
        self._pid = os.getpid()
        self._thread.start()
        try:
            yield
        finally:
            self._stop.set()
            if takes_signal and signal.getsignal(signal.SIGTERM) is handler:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def check(self) -> None:
        if self.loss is not None:
            self._has_raised = True
            raise self.loss.with_traceback(None)

    @property
    def is_suspicious(self) -> bool:
        return time.monotonic() < self._suspects_until_s

    def suspect(self) -> None:
        """Notes a sign that a rank may have died, such as a signal or a broken connection."""
        self._suspects_until_s = time.monotonic() + 2 * _SUSPECT_SILENCE_S

    def wait_for_diagnosis(self) -> RankLostError | None:
        """Waits until it is clear whether a rank has just died, and returns the error if one has."""
        self.suspect()
        start_s = time.monotonic()
        while self.loss is None and time.monotonic() < start_s + _SUSPECT_SILENCE_S + 2 * _BEAT_S:
            if all(seen_s > start_s + _BEAT_S for _, seen_s in list(self._last_seen.values())):
                break
            with contextlib.suppress(RuntimeError):  # A data loader raises this if its workers were killed.
                time.sleep(0.05)
        self._has_raised = self.loss is not None
        return self.loss

    def leave(self, lost: Sequence[int], why: str) -> None:
        """Tells the other ranks why the run can't continue, and which ranks are the cause."""
        self._stop.set()
        self._thread.join(1)
        with contextlib.suppress(RuntimeError):
            self._publish(-1, lost, why)

    def _publish(self, count: int, lost: Sequence[int] = (), why: str = "") -> None:
        self._store.set(f"heartbeat/{self._rank}", json.dumps([count, list(lost), why]))

    def _watch(self) -> None:
        count, lost_at_s = 0, None
        while not self._stop.wait(_BEAT_S):
            try:
                self._publish(count := count + 1)
                self.loss = self._poll()
            except RuntimeError:
                self.loss = self.loss or self._store_gone()
            lost_at_s = self.loss and (lost_at_s or time.monotonic())
            # A rank that exited cleanly may soon close its connections, which would end this rank's wait.
            grace_s = _GRACE_S if self._is_silent else self._silence_s
            if self.loss and lost_at_s and time.monotonic() > lost_at_s + grace_s and not self._has_raised:
                self._exit_process(self.loss)

    def _poll(self) -> RankLostError | None:
        now_s = time.monotonic()
        ranks = [
            rank
            for rank in self.watched
            if rank in self._last_seen or self._store.check([f"heartbeat/{rank}"])
        ]
        values = self._store.multi_get([f"heartbeat/{rank}" for rank in ranks]) if ranks else []
        for rank, (count, lost, why) in zip(ranks, map(json.loads, values), strict=True):
            if lost:
                return RankLostError(lost, why)
            if rank not in self._last_seen or self._last_seen[rank][0] != count:
                self._last_seen[rank] = count, now_s
        limit_s = min(self._silence_s, _SUSPECT_SILENCE_S) if self.is_suspicious else self._silence_s
        silent = [rank for rank in ranks if now_s - self._last_seen[rank][1] > limit_s]
        self._is_silent = bool(silent)
        return RankLostError(silent, f"died, or sent no heartbeat for {limit_s:g} s") if silent else None

    def _store_gone(self) -> RankLostError:
        host = [0] if self._rank else self.watched
        return RankLostError(host, "can't be reached: the connection to the job's store is broken")

    def _exit_process(self, loss: RankLostError) -> None:
        """Exits the process, because the main thread is waiting in a collective that can't be interrupted."""
        if self.on_stuck is not None:
            with contextlib.suppress(Exception):
                self.on_stuck(loss)
            with contextlib.suppress(OSError, ValueError):
                print(f"workbench, rank {self._rank}: {loss}", file=sys.__stderr__, flush=True)
            os._exit(1)

    def _terminated(self, number: int, frame: object) -> None:
        if os.getpid() == self._pid:  # A forked worker of a data loader inherits the handler.
            if self._has_raised:
                return
            if loss := self.wait_for_diagnosis():
                raise loss
            self.leave([self._rank], "was terminated")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
