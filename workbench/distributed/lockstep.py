"""Lets ranks take the same path through a measurement, so that none is left waiting in a collective.

A decision that changes what runs next is a vote. Work that may fail is an `attempt`, which ends the same way
on every rank. Outside a distributed run, every function here does the obvious thing alone.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.compat.inductor.compilers import underlying_error
from workbench.distributed.channel import Channel
from workbench.errors import OtherRankError, RankLostError, describe
from workbench.units import ranks_named

_VOTE, _END, _COLLECTIVE, _PAIRWISE = "vote", "end", "collective", "pairwise"
_BROKEN_CONNECTION = ("connection closed", "connection reset", "broken pipe", "remote process exited")


class _Message(NamedTuple):
    depth: int
    kind: str
    topic: str
    value: Any = None
    error: str | None = None


@dataclass
class Team:
    """The ranks that measure something together. Without a channel, this rank alone."""

    rank: int
    world_size: int
    channel: Channel | None
    depth: int = 0

    @property
    def ranks(self) -> Sequence[int]:
        return [self.rank] if self.channel is None else self.channel.ranks

    def _exchange(self, message: _Message) -> dict[int, _Message]:
        said = [message] if self.channel is None else self.channel.exchange(message)
        return {rank: _Message(*fields) for rank, fields in zip(self.ranks, said, strict=True)}

    def meet(self, kind: str, topic: str, value: Any = None, error: str | None = None) -> list[_Message]:
        """Waits until the others have come to the same point, and raises if they never will.

        Ranks that have parted ways unwind until they all end one attempt.
        """
        mine = _Message(self.depth, kind, topic, value, error)
        while True:
            said = self._exchange(mine)
            messages = list(said.values())
            if kind != _COLLECTIVE and all(message[:3] == mine[:3] for message in messages):
                return messages
            if not any(message.error for message in messages):
                # A send and its receive can't be seen coming, so from the first one on, nothing is held up.
                has_pairs = any(message.kind == _PAIRWISE for message in messages)
                ready = [m for m in messages if m.kind == _COLLECTIVE and all(said[r] == m for r in m.value)]
                if mine in ready or (has_pairs and kind in (_COLLECTIVE, _PAIRWISE)):
                    return messages
                if ready or has_pairs:
                    continue
            outermost = min(message.depth for message in messages)
            ends = {m.topic for m in messages if m.depth == outermost and m.kind == _END}
            if (mine.depth, kind) != (outermost, _END) or len(ends) > 1:
                raise _parted(said, mine)


def _parted(said: dict[int, _Message], mine: _Message) -> OtherRankError:
    for rank, message in said.items():
        if message.error and message.value:
            return OtherRankError.failed_on(rank, message.error)
    rank, theirs = next((rank, message) for rank, message in said.items() if message != mine)
    return OtherRankError(
        f"the ranks parted ways: this one was at {mine.topic}, rank {rank} at {theirs.topic}"
    )


_team: Team | None = None


def team() -> Team | None:
    return _team


@contextlib.contextmanager
def as_member(of: Team | None) -> Iterator[None]:
    global _team
    outer, _team = _team, of
    try:
        yield
    finally:
        _team = outer


def absent_ranks() -> list[int]:
    """Those of the job that take no part in what is being measured."""
    return [] if _team is None else sorted(set(range(_team.world_size)) - set(_team.ranks))


def gather(topic: str, value: Any) -> list[Any]:
    """Every rank's value, as JSON can hold it."""
    return [value] if _team is None else [message.value for message in _team.meet(_VOTE, topic, value)]


def anyone(topic: str, holds: object) -> bool:
    return any(gather(topic, bool(holds)))


def everyone(topic: str, holds: object) -> bool:
    return all(gather(topic, bool(holds)))


def before_collective(summary: str, members: list[int], is_pairwise: bool) -> bool:
    """Returns once all members are about to issue it. Says whether ranks send to one another in pairs."""
    assert _team is not None
    if absent := sorted(set(members) - set(_team.ranks)):
        whose = ranks_named(absent)
        raise OtherRankError(f"it has a collective ({summary}), which nothing on {whose} would answer")
    messages = _team.meet(_PAIRWISE if is_pairwise else _COLLECTIVE, summary, members)
    return any(message.kind == _PAIRWISE for message in messages)


@contextlib.contextmanager
def attempt(topic: str) -> Iterator[None]:
    """If the block raises on any rank, it raises on all: `OtherRankError` on those that were not at fault."""
    if (crew := _team) is None:
        yield
        return
    failure, topic = None, f"the end of {topic}"
    crew.depth += 1
    try:
        try:
            yield
        except RankLostError:
            raise
        except Exception as error:
            failure = error
            if crew.channel is not None and points_to_a_death(error):
                crew.channel.heartbeat.suspect()
        is_own, text = _blame(failure)
        messages = crew.meet(_END, topic, is_own, text)
        if is_own and failure:
            raise failure
        for rank, message in zip(crew.ranks, messages, strict=True):
            if message.value:
                raise OtherRankError.failed_on(rank, message.error)
        if texts := [message.error for message in messages if message.error]:
            raise failure or OtherRankError(texts[0])
    finally:
        crew.depth -= 1
        del failure  # Its traceback holds this frame, and the failed run's tensors.


def _blame(failure: Exception | None) -> tuple[bool, str | None]:
    """Whether this rank is at fault, and the words for the others."""
    if failure is None:
        return False, None
    cause = underlying_error(failure)
    return (False, str(cause)) if isinstance(cause, OtherRankError) else (True, describe(cause))


def points_to_a_death(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _BROKEN_CONNECTION)


def numbered(names: Iterable[str]) -> list[str]:
    """Keys for `schedule`: equal names are told apart by their order."""
    counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    return [f"{name} {next(counts[name])}" for name in names]


def schedule(topic: str, keys: Sequence[str]) -> list[tuple[int, contextlib.AbstractContextManager[None]]]:
    """The positions of some pieces of work in the order to do them, each with the context to do it in.

    What all ranks have comes first, in the first rank's order. The rest a rank does alone.
    """
    lists = gather(topic, list(keys))
    shared = set(lists[0]).intersection(*lists[1:])
    positions = {key: position for position, key in enumerate(keys)}
    return [
        *((positions[key], contextlib.nullcontext()) for key in lists[0] if key in shared),
        *(
            (positions[key], as_member(_team and Team(_team.rank, _team.world_size, None)))
            for key in keys
            if key not in shared
        ),
    ]
