"""Lets the ranks that call `profile` or `capture` find one another at the start, and leave at the end."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence

from workbench.compat.distributed.collectives import World
from workbench.distributed import lockstep
from workbench.distributed.channel import Channel, wait_until
from workbench.distributed.heartbeat import Heartbeat, silence_s
from workbench.errors import RankLostError, describe


class Rendezvous:
    """Creating one doesn't block, because it is common to profile one rank while the others keep training."""

    def __init__(self, world: World, run_id: str, purpose: tuple[str | None, str | None]) -> None:
        self.world = world
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        job = world.connect(f"workbench/{restarts}")
        # Each rank takes the next rendezvous number, and skips those that were completed without it.
        while job.check([f"{(number := job.add(f'next/{world.rank}', 1))}/roster"]):
            pass
        self._store = world.connect(prefix := f"workbench/{restarts}/{number}")
        self._own_id = run_id
        self.run_id: str = self._store.compare_set("id", "", run_id).decode()
        self.heartbeat = Heartbeat(world.connect(prefix), world.rank, range(world.size))
        self.channel = Channel(self._store, world.rank, self.heartbeat)
        self.ranks: list[int] | None = None
        """The ranks that take part, or None until `settle` has decided."""
        self._store.set(f"purpose/{world.rank}", json.dumps(purpose))
        self._store.append("here", f"{world.rank} ")

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        with self.heartbeat.beating():
            try:
                yield
            except BaseException as error:
                if isinstance(error, RankLostError):
                    self.heartbeat.leave(error.ranks, error.why)
                else:
                    self.heartbeat.leave([self.world.rank], f"ended on {describe(error)}")
                raise
            # Without a launcher, rank 0 hosts the store, so it must stay until the others have finished
            # reading.
            with contextlib.suppress(RuntimeError):
                self._store.add("gone", 1)
                if self.world.rank == 0:
                    wait_until(lambda: self._store.add("gone", 0) >= len(self.channel.ranks), 5)

    def settle(self, limit_s: float | None = None) -> lockstep.Team:
        """Waits a limited time for the other ranks, and returns a team of those that have arrived."""
        rank = self.world.rank
        if self.ranks is None:
            self.ranks = [rank]
            roster = self._arrived_ranks(arrival_timeout_s() if limit_s is None else limit_s)
            if rank in roster and self._are_same_call(roster):
                self.ranks = roster
            else:
                self.run_id = self._own_id
            self.channel.ranks = self.ranks
            self.heartbeat.watched = [other for other in self.ranks if other != rank]
        return lockstep.Team(rank, self.world.size, self.channel if len(self.ranks) > 1 else None)

    def _arrived_ranks(self, limit_s: float) -> list[int]:
        """Lists the ranks that have arrived. Every rank gets the same list."""

        def present() -> list[int]:
            return sorted(map(int, self._store.get("here").split()))

        def is_over() -> bool:
            return bool(
                self.heartbeat.loss or self._store.check(["roster"]) or len(present()) == self.world.size
            )

        wait_until(is_over, limit_s)
        roster: list[int] = json.loads(self._store.compare_set("roster", "", json.dumps(present())))
        return roster

    def _are_same_call(self, roster: Sequence[int]) -> bool:
        """Calls that differ in both their line and what they profile are unrelated, and only coincide."""
        names, lines = zip(
            *map(json.loads, self._store.multi_get([f"purpose/{n}" for n in roster])), strict=True
        )
        return len(set(names)) == 1 or len(set(lines)) == 1


def arrival_timeout_s() -> float:
    return 1.5 * silence_s()
