"""Runs code that may hold collectives on all ranks, so that a failure on one can't hang the others.

The first executions are guarded: before each collective its members confirm that they will all issue it.
Once the collectives repeat, executions run free, as timing needs. A rank that then fails issues the rest of
the known collectives with zeros, which lets the others finish.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workbench.compat.distributed import collectives
from workbench.compat.distributed.collectives import Collective
from workbench.compat.runtime.profiling import settled_time_s
from workbench.distributed import lockstep
from workbench.errors import RankLostError

# Collectives that differ each time are no reason to guard for ever.
_MOST_GUARDED = 5


class CollectiveGuard:
    """The collectives of one piece of code, as its executions have shown them."""

    def __init__(self) -> None:
        self.is_free = lockstep.team() is None
        self.communicates = False
        """On any rank."""
        self.has_pairs = False
        self._script: list[tuple[Collective, int]] | None = None
        """Each with the number that its group had issued before it, since the execution began."""
        self._guarded, self._linger_s = 0, 0.0
        self._waited_s: list[float] | None = None

    @contextlib.contextmanager
    def execution(self) -> Iterator[Callable[[], None]]:
        """Gives a function to call when this rank is ready to start. It returns when all are."""
        if self.is_free and not self.communicates:
            yield lambda: None
        elif self.is_free and (self._waited_s is None or not self.has_pairs):
            yield from self._free()
        else:
            yield from self._guard()

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """An execution that has nothing to prepare."""
        with self.execution() as start:
            start()
            yield

    @contextlib.contextmanager
    def waiting(self, linger_s: float = 0) -> Iterator[list[float]]:
        """Executions inside finish each collective at once. Gives the seconds of each, waiting included."""
        self._waited_s, self._linger_s = [], linger_s
        try:
            yield self._waited_s
        finally:
            self._waited_s = None

    @contextlib.contextmanager
    def _clocking(self) -> Iterator[None]:
        if self._waited_s is None:
            yield
            return
        start_s = settled_time_s()
        yield
        self._waited_s.append(settled_time_s() - start_s)

    def _finishing_each(self) -> contextlib.AbstractContextManager[None]:
        """For a free execution inside `waiting`. A guard's votes would count as time in the collective."""
        if self._waited_s is None:
            return contextlib.nullcontext()
        return collectives.intercepting(lambda call, issue: self._finish(issue()), self._clocking)

    def _finish(self, result: Any) -> Any:
        collectives.wait(result)
        if self._linger_s:
            time.sleep(self._linger_s)
        return result

    def _free(self) -> Iterator[Callable[[], None]]:
        assert self._script is not None
        script = [] if self.has_pairs else self._script
        starts: dict[Any, int] = {}

        def start() -> None:
            counts = {call.group: call.issued_so_far() for call, _ in script}
            _align()
            starts.update(counts)

        with lockstep.attempt("an execution"):
            try:
                with self._finishing_each():
                    yield start
            except RankLostError:
                raise
            except Exception:
                with contextlib.suppress(RuntimeError):  # The first error is the one to report.
                    for call, earlier in script if starts else ():
                        if call.issued_so_far() - starts[call.group] <= earlier:
                            call.issue_with_zeros()
                raise

    def _guard(self) -> Iterator[Callable[[], None]]:
        script: list[tuple[Collective, int]] = []
        starts: dict[Any, int] = {}
        is_guarding = True

        def intercept(call: Collective, issue: Callable[[], Any]) -> Any:
            nonlocal is_guarding
            if len(call.members) == 1:
                return issue()
            script.append((call, (count := call.issued_so_far()) - starts.setdefault(call.group, count)))
            if is_guarding:
                is_guarding = not lockstep.before_collective(
                    call.summary, call.members, call.is_point_to_point
                )
            return self._finish(issue()) if self._waited_s is not None and is_guarding else issue()

        with lockstep.attempt("an execution"), collectives.intercepting(intercept, self._clocking):
            yield _align
        repeats = _summaries(script) == _summaries(self._script or ()) and (self._guarded > 0 or not script)
        self._script, self._guarded = script, self._guarded + 1
        votes = lockstep.gather("what an execution showed", [repeats, bool(script), not is_guarding])
        repeating, communicating, pairing = zip(*votes, strict=True)
        self.communicates, self.has_pairs = any(communicating), any(pairing)
        self.is_free = all(repeating) or self._guarded >= _MOST_GUARDED


def _summaries(script: Sequence[tuple[Collective, int]]) -> list[tuple[str, list[int]]]:
    return [(call.summary, call.members) for call, _ in script]


def _align() -> None:
    # After the first vote, a rank that had waited long may still be asleep.
    for _ in range(2):
        lockstep.gather("the start of an execution", None)
