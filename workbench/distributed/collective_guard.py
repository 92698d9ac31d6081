"""Runs code that may call collectives on all ranks, so that a failure on one rank can't hang the others.

The first executions are guarded: before each collective, its members confirm that they will all issue it.
Once the same collectives repeat, executions run unguarded, which timing requires. A rank that fails after
that issues the remaining known collectives with zeros, so that the others can finish. If it can't, it
tells them through the heartbeat, and the run ends.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from workbench.compat.distributed import collectives
from workbench.compat.distributed.collectives import Collective
from workbench.compat.runtime.profiling import settled_time_s
from workbench.distributed import lockstep
from workbench.errors import RankLostError, describe

# Guarding ends after this many executions, even if the collectives differ each time.
_MOST_GUARDED = 5


class CollectiveGuard:
    """Learns which collectives some code issues, and guards its executions until they repeat."""

    def __init__(self) -> None:
        self.is_free = lockstep.team() is None
        self.communicates = False
        """Whether the code issues a collective on any rank."""
        self.has_pairs = False
        self._sequence: list[tuple[Collective, int]] | None = None
        """Each collective, with the number that its group had issued before it in the same execution."""
        self._guarded, self._pause_s = 0, 0.0
        self._waited_s: list[float] | None = None

    @contextlib.contextmanager
    def execution(self) -> Iterator[Callable[[], None]]:
        """Yields a function to call when this rank is ready to start. The call returns when all ranks are."""
        if self.is_free and not self.communicates:
            yield lambda: None
        elif self.is_free and (self._waited_s is None or not self.has_pairs):
            yield from self._unguarded()
        else:
            yield from self._guard()

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Like `execution`, for code that is ready to start at once."""
        with self.execution() as start:
            start()
            yield

    @contextlib.contextmanager
    def waiting(self, pause_s: float = 0) -> Iterator[list[float]]:
        """Makes executions wait for each collective to finish, and yields a list of the seconds of each."""
        self._waited_s, self._pause_s = [], pause_s
        try:
            yield self._waited_s
        finally:
            self._waited_s = None

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        if self._waited_s is None:
            yield
            return
        start_s = settled_time_s()
        yield
        self._waited_s.append(settled_time_s() - start_s)

    def _finishing_each(self) -> contextlib.AbstractContextManager[None]:
        """Times collectives in an unguarded execution, where the guard's votes can't add to their time."""
        if self._waited_s is None:
            return contextlib.nullcontext()
        return collectives.intercepting(lambda call, issue: self._finish(issue()), self._timing)

    def _finish(self, result: Any) -> Any:
        collectives.wait(result)
        if self._pause_s:
            time.sleep(self._pause_s)
        return result

    def _unguarded(self) -> Iterator[Callable[[], None]]:
        assert self._sequence is not None
        sequence = [] if self.has_pairs else self._sequence
        starts: dict[Any, int] = {}

        def start() -> None:
            counts = {call.group: call.issued_so_far() for call, _ in sequence}
            _align()
            starts.update(counts)

        handled_outside = sys.exc_info()[1]
        with lockstep.attempt("an execution"):
            try:
                with self._finishing_each():
                    yield start
            except RankLostError:
                raise
            except Exception as error:
                if starts:
                    _free_tensors_of(error, handled_outside)
                    _issue_remaining(sequence, starts, error)
                raise

    def _guard(self) -> Iterator[Callable[[], None]]:
        sequence: list[tuple[Collective, int]] = []
        starts: dict[Any, int] = {}
        is_guarding = True

        def intercept(call: Collective, issue: Callable[[], Any]) -> Any:
            nonlocal is_guarding
            if len(call.members) == 1:
                return issue()
            sequence.append((call, (count := call.issued_so_far()) - starts.setdefault(call.group, count)))
            if is_guarding:
                is_guarding = not lockstep.before_collective(
                    call.summary, call.members, call.is_point_to_point
                )
            return self._finish(issue()) if self._waited_s is not None and is_guarding else issue()

        with lockstep.attempt("an execution"), collectives.intercepting(intercept, self._timing):
            yield _align
        repeats = _summaries(sequence) == _summaries(self._sequence or ()) and (
            self._guarded > 0 or not sequence
        )
        self._sequence, self._guarded = sequence, self._guarded + 1
        votes = lockstep.gather("the collectives of an execution", [repeats, bool(sequence), not is_guarding])
        repeating, communicating, pairing = zip(*votes, strict=True)
        self.communicates, self.has_pairs = any(communicating), any(pairing)
        self.is_free = all(repeating) or self._guarded >= _MOST_GUARDED


def _free_tensors_of(error: BaseException, handled_outside: BaseException | None) -> None:
    """The tracebacks' frames hold the failed step's tensors, and the step may have run out of memory."""
    pending, seen = [error], {id(error), id(handled_outside)}
    while pending:
        traceback.clear_frames((current := pending.pop()).__traceback__)
        for earlier in (current.__cause__, current.__context__):
            if earlier is not None and id(earlier) not in seen:
                seen.add(id(earlier))
                pending.append(earlier)
    gc.collect()


def _issue_remaining(
    sequence: Sequence[tuple[Collective, int]], starts: Mapping[Any, int], failure: Exception
) -> None:
    """Issues the collectives that `failure` cut off. If that fails too, it ends the run on all ranks."""
    try:
        for call, earlier in sequence:
            if call.issued_so_far() - starts[call.group] <= earlier:
                call.issue_with_zeros()
    except Exception as error:
        # A broken connection means that another rank has died, and the heartbeat will name it.
        if not (lockstep.is_broken_connection(failure) or lockstep.is_broken_connection(error)):
            raise lockstep.give_up(
                f"failed with {describe(failure)}, and then couldn't join the collectives that the other "
                f"ranks wait in ({describe(error)})"
            ) from error


def _summaries(sequence: Sequence[tuple[Collective, int]]) -> list[tuple[str, list[int]]]:
    return [(call.summary, call.members) for call, _ in sequence]


def _align() -> None:
    # The vote is held twice, because a rank that waited long for the first may still be sleeping.
    for _ in range(2):
        lockstep.gather("the start of an execution", None)
