"""What a search finds out about one backend's mismatch or failure."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.backends.backend import Backend
from workbench.measure.outcome import Measurement, Outcome
from workbench.record.schema import SearchResult
from workbench.split.subgraphs import Replay, Subgraph


@dataclass(frozen=True)
class Problem:
    """A phase in which a backend went wrong."""

    phase: str
    measurement: Measurement

    @classmethod
    def all_in(cls, outcome: Outcome) -> list[Problem]:
        return [cls(phase, m) for phase, m in outcome.phases.items() if m.status != "ok"]


@dataclass
class Fault:
    """It is filled in as the search goes on, so that a search that is stopped keeps what it has found."""

    label: str
    backend: Backend
    problem: Problem
    """That of `excerpt`, once there is one."""
    subgraph: Subgraph | None = None
    """The subgraph or unsplit graph that was searched. None if only the whole step has gone wrong."""
    excerpt: Replay | None = None
    """The fewest nodes that have gone wrong so far."""
    result: SearchResult = "out-of-time"
    stage: str | None = None
    stage_detail: str | None = None
    compiles: int = 0
    search_s: float = 0
