"""The other ranks, if there are any, as one run meets them: from the first sign to the joined run."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from workbench import units
from workbench.analysis.ranks import joint_headline
from workbench.compat.distributed import collectives
from workbench.compat.inductor.compilers import underlying_error
from workbench.diagnostics import source_lines
from workbench.distributed import lockstep, transfer
from workbench.distributed.rendezvous import Rendezvous, patience_s
from workbench.errors import OptionError, RankLostError
from workbench.record import folder as layout
from workbench.record import parts
from workbench.record.run import StoredRun
from workbench.record.schema import Finding
from workbench.record.writer import RunWriter, new_id

# Ranks that fail as they start seldom do so far apart.
_LAST_CALL_S = 2.0


class Coordinator:
    """`terms` is what all ranks must have been asked for alike."""

    def __init__(self, all_ranks: bool, terms: Mapping[str, Any]) -> None:
        self._all_ranks, self._terms = all_ranks, terms
        self.purpose: str | None = None
        """What is being profiled, to tell this call from another that a rank makes at the same time."""
        self._rendezvous: Rendezvous | None = None
        self._stack = contextlib.ExitStack()
        self._on_stuck: Callable[[RankLostError], None] | None = None

    @property
    def is_distributed(self) -> bool:
        return self._rendezvous is not None

    @contextlib.contextmanager
    def kept(self, on_stuck: Callable[[RankLostError], None]) -> Iterator[None]:
        """Around the whole run. `on_stuck` has the last word if this rank hangs in a collective."""
        self._on_stuck = on_stuck
        with self._stack:
            self._arrive()
            yield

    @contextlib.contextmanager
    def explaining_losses(self) -> Iterator[None]:
        """Turns the error of a broken connection into one that names the rank."""
        try:
            yield
        except Exception as error:
            cause = underlying_error(error)
            if isinstance(cause, RankLostError) and cause is not error:
                raise cause from None
            heartbeat = self._rendezvous and self._rendezvous.heartbeat
            # A launcher's signal also ends a data loader's workers, whose error may come first.
            is_suspect = heartbeat and (
                heartbeat.is_suspicious or heartbeat.loss or lockstep.points_to_a_death(cause)
            )
            if (
                heartbeat
                and is_suspect
                and not isinstance(error, RankLostError)
                and (loss := heartbeat.inquire())
            ):
                raise loss from error
            raise

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        self._arrive()  # Without torchrun, a captured block may only now have made a process group.
        if self._rendezvous is None:
            world = collectives.world()
            team = None if world is None else lockstep.Team(world.rank, world.size, None)
        else:
            team, self._rendezvous.heartbeat.on_stuck = self._rendezvous.settle(), self._on_stuck
        with lockstep.as_member(team):
            yield

    def findings(self) -> Iterator[Finding]:
        if (rendezvous := self._rendezvous) and (
            absent := sorted(set(range(rendezvous.world.size)) - set(rendezvous.ranks or ()))
        ):
            message = (
                f"This run is without {units.ranks_named(absent)}, which didn't make the same call within "
                f"{patience_s():g} s. What has a collective with them can't be measured."
            )
            fix = (
                "Call it on every rank. To profile one rank alone, and wait for nobody, pass all_ranks=False."
            )
            yield Finding("ranks-absent", "warning", message, fix)

    def new_writer(self, store: Path, name: str, meta: Mapping[str, Any]) -> RunWriter:
        if (rendezvous := self._rendezvous) is None:
            return RunWriter(store, name, meta)
        team, world = rendezvous.settle(_LAST_CALL_S), rendezvous.world
        own = {"rank_id": world.rank, "world_size": world.size, "host": socket.gethostname()}
        writer = RunWriter(store, name, {**meta, **own}, (rendezvous.run_id, world.rank))
        parts.write_cover(store / writer.id, name, team.ranks, {"created": writer.meta["created"]})
        return writer

    def join_parts(self, store: Path, writer: RunWriter) -> None:
        """Once this rank's part is complete: waits for the others', and gives the run its headline."""
        if (rendezvous := self._rendezvous) is None:
            return
        folder = store / writer.id
        with lockstep.as_member(team := rendezvous.settle()):
            lockstep.gather("the end of the run", None)
            transfer.share(rendezvous.channel, lambda rank: layout.part_path(folder, rank))
            run = StoredRun(folder)
            own = {
                "created": run.meta["created"],
                "headline": joint_headline(run.totals, len(run.graphs)),
            }
            meta = lockstep.gather("the headline", {**own, "status": "complete", "name": run.rank().name})[0]
            parts.write_cover(folder, meta.pop("name"), team.ranks, meta)

    def _arrive(self) -> None:
        if self._rendezvous is None and self._all_ranks and (world := collectives.world()):
            caller = source_lines.calling_line()
            line = f"{Path(caller.file).name}:{caller.line}" if caller else None
            self._rendezvous = Rendezvous(world, new_id(), (self.purpose, line))
            self._stack.enter_context(self._rendezvous.attended())

    def require_equal_terms(self) -> None:
        first, *others = lockstep.gather("the options", self._terms)
        for terms in others:
            for name in (name for name in first if terms[name] != first[name]):
                raise OptionError(f"All ranks need the same {name}, not {first[name]!r} and {terms[name]!r}.")
