"""Makes all ranks take the same path through a measurement, so that none is left waiting in a collective.

Ranks vote on every decision that changes what runs next. Work that may fail goes in an `attempt`, which ends
the same way on every rank. Outside a distributed run, the functions here use this process's values alone.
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
    """The ranks that measure something together. With no channel, the team is only this rank."""

    rank: int
    world_size: int
    channel: Channel | None
    depth: int = 0

    @property
    def ranks(self) -> Sequence[int]:
        return [self.rank] if self.channel is None else self.channel.ranks

    def _exchange(self, message: _Message) -> dict[int, _Message]:
        by_rank = [message] if self.channel is None else self.channel.exchange(message)
        return {rank: _Message(*fields) for rank, fields in zip(self.ranks, by_rank, strict=True)}

    def meet(self, kind: str, topic: str, value: Any = None, error: str | None = None) -> list[_Message]:
        """Waits until the other ranks reach the same point, and raises if they never will.

        Ranks that have diverged unwind their stacks until all are at the end of the same attempt.
        """
        mine = _Message(self.depth, kind, topic, value, error)
        while True:
            by_rank = self._exchange(mine)
            messages = list(by_rank.values())
            if kind != _COLLECTIVE and all(message[:3] == mine[:3] for message in messages):
                return messages
            if not any(message.error for message in messages):
                # A send can't be matched with its receive in advance, so from the first one on, no collective
                # is held back.
                has_pairs = any(message.kind == _PAIRWISE for message in messages)
                ready = [
                    m for m in messages if m.kind == _COLLECTIVE and all(by_rank[r] == m for r in m.value)
                ]
                if mine in ready or (has_pairs and kind in (_COLLECTIVE, _PAIRWISE)):
                    return messages
                if ready or has_pairs:
                    continue
            outermost = min(message.depth for message in messages)
            ends = {m.topic for m in messages if m.depth == outermost and m.kind == _END}
            if (mine.depth, kind) != (outermost, _END) or len(ends) > 1:
                raise _divergence_error(by_rank, mine)


def _divergence_error(by_rank: dict[int, _Message], mine: _Message) -> OtherRankError:
    for rank, message in by_rank.items():
        if message.error and message.value:
            return OtherRankError.failed_on(rank, message.error)
    rank, theirs = next((rank, message) for rank, message in by_rank.items() if message != mine)
    return OtherRankError(
        f"the ranks diverged: this one was at {mine.topic}, and rank {rank} at {theirs.topic}"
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
    """Lists the ranks of the job that aren't taking part in the current measurement."""
    return [] if _team is None else sorted(set(range(_team.world_size)) - set(_team.ranks))


def gather(topic: str, value: Any) -> list[Any]:
    """Returns every rank's value. The value must be serialisable as JSON."""
    return [value] if _team is None else [message.value for message in _team.meet(_VOTE, topic, value)]


def anyone(topic: str, holds: object) -> bool:
    return any(gather(topic, bool(holds)))


def everyone(topic: str, holds: object) -> bool:
    return all(gather(topic, bool(holds)))


def before_collective(summary: str, members: list[int], is_pairwise: bool) -> bool:
    """Waits until all members are about to issue the collective. Returns whether any uses send or recv."""
    assert _team is not None
    if absent := sorted(set(members) - set(_team.ranks)):
        whose = ranks_named(absent)
        raise OtherRankError(f"it calls a collective ({summary}) that {whose} wouldn't join")
    messages = _team.meet(_PAIRWISE if is_pairwise else _COLLECTIVE, summary, members)
    return any(message.kind == _PAIRWISE for message in messages)


@contextlib.contextmanager
def attempt(topic: str) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. The ranks that didn't fail get `OtherRankError`."""
    if (current := _team) is None:
        yield
        return
    failure, topic = None, f"the end of {topic}"
    current.depth += 1
    try:
        try:
            yield
        except RankLostError:
            raise
        except Exception as error:
            failure = error
            if current.channel is not None and is_broken_connection(error):
                current.channel.heartbeat.suspect()
        is_own, text = _origin_of(failure)
        messages = current.meet(_END, topic, is_own, text)
        if is_own and failure:
            raise failure
        for rank, message in zip(current.ranks, messages, strict=True):
            if message.value:
                raise OtherRankError.failed_on(rank, message.error)
        if texts := [message.error for message in messages if message.error]:
            raise failure or OtherRankError(texts[0])
    finally:
        current.depth -= 1
        del failure  # Its traceback holds this frame and the failed run's tensors.


def give_up(why: str) -> RankLostError:
    """Tells the other ranks at once that this one can't keep in step, and returns the error to raise.

    No vote could tell them, because they may be waiting in a collective.
    """
    assert _team is not None
    loss = RankLostError([_team.rank], why)
    if _team.channel is not None:
        _team.channel.heartbeat.leave(loss.ranks, why)
        _team.channel.heartbeat.loss = loss  # Any later vote raises it, and doesn't wait.
    return loss


def _origin_of(failure: Exception | None) -> tuple[bool, str | None]:
    """Returns whether the failure began on this rank, and the message to send to the others."""
    if failure is None:
        return False, None
    cause = underlying_error(failure)
    return (False, str(cause)) if isinstance(cause, OtherRankError) else (True, describe(cause))


def is_broken_connection(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _BROKEN_CONNECTION)


def numbered(names: Iterable[str]) -> list[str]:
    """Makes unique keys for `schedule` by numbering the occurrences of each name."""
    counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    return [f"{name} {next(counts[name])}" for name in names]


def schedule(topic: str, keys: Sequence[str]) -> list[tuple[int, contextlib.AbstractContextManager[None]]]:
    """Orders tasks, which `keys` name. Returns the position of each, with the context to run it in.

    The tasks that all ranks have come first, in the first rank's order. Each rank then does its others alone.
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
