"""How the ranks that call `profile` or `capture` find one another, and part again."""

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
    """Arriving waits for nobody: it is common to profile on one rank while the others go on training."""

    def __init__(self, world: World, run_id: str, purpose: tuple[str | None, str | None]) -> None:
        self.world = world
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        job = world.connect(f"workbench/{restarts}")
        # Each rank goes to its next meeting, and past those that were held without it.
        while job.check([f"{(number := job.add(f'next/{world.rank}', 1))}/roster"]):
            pass
        self._store = world.connect(prefix := f"workbench/{restarts}/{number}")
        self._own_id = run_id
        self.run_id: str = self._store.compare_set("id", "", run_id).decode()
        self.heartbeat = Heartbeat(world.connect(prefix), world.rank, range(world.size))
        self.channel = Channel(self._store, world.rank, self.heartbeat)
        self.ranks: list[int] | None = None
        """Those that take part, once that is settled."""
        self._store.set(f"purpose/{world.rank}", json.dumps(purpose))
        self._store.append("here", f"{world.rank} ")

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        with self.heartbeat.beating():
            try:
                yield
            except BaseException as error:
                if isinstance(error, RankLostError):
                    self.heartbeat.leave(error.ranks, error.why)
                else:
                    self.heartbeat.leave([self.world.rank], f"ended on {describe(error)}")
                raise
            # Without a launcher the store lives in rank 0, which must outlast the others' last reads.
            with contextlib.suppress(RuntimeError):
                self._store.add("gone", 1)
                if self.world.rank == 0:
                    wait_until(lambda: self._store.add("gone", 0) >= len(self.channel.ranks), 5)

    def settle(self, limit_s: float | None = None) -> lockstep.Team:
        """Waits for the other ranks for a while, and goes on with those that have come."""
        rank = self.world.rank
        if self.ranks is None:
            self.ranks = [rank]
            roster = self._call_the_roll(patience_s() if limit_s is None else limit_s)
            if rank in roster and self._have_one_purpose(roster):
                self.ranks = roster
            else:
                self.run_id = self._own_id
            self.channel.ranks = self.ranks
            self.heartbeat.watched = [other for other in self.ranks if other != rank]
        return lockstep.Team(rank, self.world.size, self.channel if len(self.ranks) > 1 else None)

    def _call_the_roll(self, limit_s: float) -> list[int]:
        """Every rank gets the same answer."""

        def present() -> list[int]:
            return sorted(map(int, self._store.get("here").split()))

        def is_over() -> bool:
            return bool(
                self.heartbeat.loss or self._store.check(["roster"]) or len(present()) == self.world.size
            )

        wait_until(is_over, limit_s)
        roster: list[int] = json.loads(self._store.compare_set("roster", "", json.dumps(present())))
        return roster

    def _have_one_purpose(self, roster: Sequence[int]) -> bool:
        """Calls from different lines, for different things, only happen to be made at the same time."""
        names, lines = zip(
            *map(json.loads, self._store.multi_get([f"purpose/{n}" for n in roster])), strict=True
        )
        return len(set(names)) == 1 or len(set(lines)) == 1


def patience_s() -> float:
    return 1.5 * silence_s()
