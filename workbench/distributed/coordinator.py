"""Coordinates a run with the other ranks, if there are any: from the rendezvous to merging their results."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import units
from workbench.compat.distributed import collectives
from workbench.compat.inductor.compilers import underlying_error
from workbench.diagnostics import source_lines
from workbench.distributed import lockstep, transfer
from workbench.distributed.rendezvous import Rendezvous, arrival_timeout_s
from workbench.errors import OptionError, RankLostError
from workbench.record import folder as layout
from workbench.record import parts
from workbench.record.run import StoredRun
from workbench.record.schema import Finding
from workbench.record.store import new_id

if TYPE_CHECKING:
    from workbench.record.writer import RunWriter

# How long a run that fails at its start waits for the others. They usually fail at about the same time.
_FAILED_START_WAIT_S = 2.0


class Coordinator:
    """`terms` holds the options that must be the same on all ranks."""

    def __init__(self, all_ranks: bool, terms: Mapping[str, Any]) -> None:
        self._all_ranks, self._terms = all_ranks, terms
        self.purpose: str | None = None
        """Names what is being profiled, to tell this call from an unrelated one on another rank."""
        self._rendezvous: Rendezvous | None = None
        self._stack = contextlib.ExitStack()
        self._on_stuck: Callable[[RankLostError], None] | None = None

    @property
    def is_distributed(self) -> bool:
        return self._rendezvous is not None

    @contextlib.contextmanager
    def running(self, on_stuck: Callable[[RankLostError], None]) -> Iterator[None]:
        """Encloses the whole run. `on_stuck` is called before a rank that hangs in a collective exits."""
        self._on_stuck = on_stuck
        with self._stack:
            self._arrive()
            yield

    @contextlib.contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        """Turns the error of a broken connection into one that names the rank."""
        try:
            yield
        except Exception as error:
            cause = underlying_error(error)
            if isinstance(cause, RankLostError) and cause is not error:
                raise cause from None
            heartbeat = self._rendezvous and self._rendezvous.heartbeat
            # A launcher's signal also kills a data loader's workers, and their error may arrive first.
            is_suspect = heartbeat and (
                heartbeat.is_suspicious or heartbeat.loss or lockstep.is_broken_connection(cause)
            )
            if (
                heartbeat
                and is_suspect
                and not isinstance(error, RankLostError)
                and (loss := heartbeat.wait_for_diagnosis())
            ):
                raise loss from error
            raise

    @contextlib.contextmanager
    def as_team(self) -> Iterator[None]:
        self._arrive()  # Without torchrun, the captured block may have just created the process group.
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
                f"This run leaves out {units.ranks_named(absent)}, which didn't make the same call within "
                f"{arrival_timeout_s():g} s. Code that needs them for a collective can't be measured."
            )
            fix = (
                "Make the same call on every rank. To profile one rank without waiting, pass all_ranks=False."
            )
            yield Finding("ranks-absent", "warning", message, fix)

    def new_writer(self, store: Path, name: str, meta: Mapping[str, Any]) -> RunWriter:
        from workbench.record.writer import RunWriter

        if (rendezvous := self._rendezvous) is None:
            return RunWriter(store, name, meta)
        team, world = rendezvous.settle(_FAILED_START_WAIT_S), rendezvous.world
        own = {"rank_id": world.rank, "world_size": world.size, "host": socket.gethostname()}
        writer = RunWriter(store, name, {**meta, **own}, (rendezvous.run_id, world.rank))
        parts.write_manifest(store / writer.id, name, team.ranks, {"created": writer.meta["created"]})
        return writer

    def join_parts(self, store: Path, writer: RunWriter) -> None:
        """Waits for the other ranks' parts and writes the run's headline. This rank's part must be done."""
        from workbench.analysis.ranks import joint_headline

        if (rendezvous := self._rendezvous) is None:
            return
        folder = store / writer.id
        with lockstep.as_member(team := rendezvous.settle()):
            lockstep.gather("the end of the run", None)
            transfer.share(rendezvous.channel, lambda rank: layout.part_path(folder, rank))
            run = StoredRun(folder)
            own = {
                "created": run.meta["created"],
                "headline": joint_headline(run),
            }
            meta = lockstep.gather("the headline", {**own, "status": "complete", "name": run.rank().name})[0]
            parts.write_manifest(folder, meta.pop("name"), team.ranks, meta)

    def _arrive(self) -> None:
        if self._rendezvous is None and self._all_ranks and (world := collectives.world()):
            caller = source_lines.calling_line()
            line = f"{Path(caller.file).name}:{caller.line}" if caller else None
            self._rendezvous = Rendezvous(world, new_id(), (self.purpose, line))
            self._stack.enter_context(self._rendezvous.joined())

    def require_equal_options(self) -> None:
        first, *others = lockstep.gather("the options", self._terms)
        for terms in others:
            for name in (name for name in first if terms[name] != first[name]):
                raise OptionError(f"All ranks need the same {name}, not {first[name]!r} and {terms[name]!r}.")
