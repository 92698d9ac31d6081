"""The rows of `compiles` for the compiles that the comparisons made."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from workbench.measure.outcome import Outcomes
from workbench.session.results import Results
from workbench.split.subgraphs import Subgraph


def measured_compile_rows(results: Results) -> Iterator[dict[str, Any]]:
    """Lists each compile once: equal subgraphs share theirs."""
    yield from compile_rows(results.step or {}, "step", None)
    for fingerprint, (scope, subgraph) in scopes(results).items():
        yield from compile_rows(results.by_fingerprint.get(fingerprint, {}), scope, subgraph)


def scopes(results: Results) -> dict[str, tuple[str, Subgraph]]:
    """For each fingerprint, the scope and the subgraph under which its compiles are listed."""
    graphs = results.partition.unsplit if results.replays_graphs else []
    found: dict[str, tuple[str, Subgraph]] = {}
    for scope, replays in (("graph", graphs), ("subgraph", results.partition.replays.values())):
        for replay in replays:
            found.setdefault(replay.subgraph.fingerprint, (scope, replay.subgraph))
    return found


def compile_rows(outcomes: Outcomes, scope: str, subgraph: Subgraph | None) -> Iterator[dict[str, Any]]:
    keys = {
        "scope": scope,
        "graph": subgraph.graph if subgraph else None,
        "subgraph": subgraph.id if subgraph and scope == "subgraph" else None,
    }
    for backend, outcome in outcomes.items():
        phases_s = dict(outcome.compile_phases)
        rest_s = sum(m.compile_s or 0 for m in outcome.phases.values()) - sum(phases_s.values())
        if rest_s > 0:
            phases_s["other"] = rest_s
        for phase, time_s in phases_s.items():
            yield {**keys, "backend": backend, "phase": phase, "compile_s": time_s}
