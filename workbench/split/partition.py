"""Splits every captured graph, and picks one subgraph to stand for each set of equal ones."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from workbench.dynamo.captured import Capture, CapturedGraph
from workbench.options import Options
from workbench.ranks import lockstep
from workbench.record.schema import Finding
from workbench.split.pieces import Piece, uncut, with_floats_fixed
from workbench.split.strategies import split_graph
from workbench.split.subgraphs import Chain, Replay, Subgraph
from workbench.state.vault import Vault
from workbench.transforms.waits import without_waits


@dataclass
class Partition:
    subgraphs: list[Subgraph] = field(default_factory=list)
    selected: set[Subgraph] = field(default_factory=set)
    replays: dict[str, Replay] = field(default_factory=dict)
    """By fingerprint, for the selected subgraphs."""
    unsplit: list[Replay] = field(default_factory=list)
    """Each graph, whole, at each set of shapes."""
    pieces_of: dict[Subgraph, list[Subgraph]] = field(default_factory=dict)
    """For each of those, its pieces."""
    findings: list[Finding] = field(default_factory=list)
    keys: dict[Subgraph, str] = field(default_factory=dict)
    """For the pieces and the unsplit graphs: a name shared by the ranks that can measure it together."""

    def stand_in(self, subgraph: Subgraph) -> Subgraph:
        return self.replays[subgraph.fingerprint].subgraph if subgraph in self.selected else subgraph

    def equals(self, fingerprint: str) -> list[Subgraph]:
        """The selected subgraphs that have it. The first stands for the rest."""
        return [s for s in self.subgraphs if s in self.selected and s.fingerprint == fingerprint]

    def costliest_first(self) -> list[Replay]:
        calls = dict.fromkeys(self.replays, 0)
        for subgraph in self.selected:
            calls[subgraph.fingerprint] += subgraph.calls + 2 * subgraph.backward_calls
        ranked = sorted(self.replays, key=lambda key: -self.replays[key].rough_cost_s * calls[key])
        return [self.replays[key] for key in ranked]


def partition(capture: Capture, options: Options, vault: Vault, *, backward: bool | None) -> Partition:
    """Splits every graph. `backward` overrides what was recorded of the backward pass, unless it is None."""
    result = Partition()
    # Ranks with uneven shards share their calls out among a function's graphs in different ways.
    uses = [graph for graph in capture.graphs for _ in graph.uses]
    keys = lockstep.numbered(f"{graph.source.function}:{graph.source.line}" for graph in uses)
    makers = {graph.id: _chains(graph, options, backward, result.findings) for graph in capture.graphs}
    made = {}
    for position, company in lockstep.schedule("the graphs", keys):
        with company:
            made[position] = next(makers[uses[position].id])
    chains = [made[position] for position in sorted(made)]
    result.subgraphs = [subgraph for chain in chains for subgraph in chain.subgraphs]
    result.selected = _matching(result.subgraphs, options.only, result.findings)
    for position, company in lockstep.schedule("the graphs", keys):
        chain = chains[position]
        wanted: dict[str, Subgraph] = {}
        for subgraph in chain.subgraphs:
            if subgraph in result.selected and subgraph.fingerprint not in result.replays:
                wanted.setdefault(subgraph.fingerprint, subgraph)
        with company:
            result.replays.update(chain.replays(list(wanted.values()), vault, for_show=not options.backends))
    for key, chain in zip(keys, chains, strict=True):
        for name, subgraph in [("whole", chain.unsplit), *enumerate(chain.subgraphs)]:
            result.keys[subgraph] = f"{key} {name} {bool(subgraph.gradient_outputs)}"
        result.unsplit.append(Replay(chain.unsplit, chain.use.inputs, 0.0))
        result.pieces_of[chain.unsplit] = chain.subgraphs
    return result


def _matching(subgraphs: Sequence[Subgraph], pattern: str | None, findings: list[Finding]) -> set[Subgraph]:
    """The subgraphs whose whole label fits `pattern` as a glob, or else has it as a regular expression."""
    if pattern is None:
        return set(subgraphs)
    found = {s for s in subgraphs if pattern == s.piece.label or fnmatch.fnmatchcase(s.piece.label, pattern)}
    with contextlib.suppress(re.error):
        found = found or {s for s in subgraphs if re.search(pattern, s.piece.label)}
    if subgraphs and not found:
        labels = list(dict.fromkeys(subgraph.piece.label for subgraph in subgraphs))
        fix = f"The labels are: {', '.join(labels[:20])}{', ...' if len(labels) > 20 else '.'}"
        findings.append(Finding("only-unmatched", "warning", f"only={pattern!r} matches no subgraph.", fix))
    return found


def _chains(
    graph: CapturedGraph, options: Options, backward: bool | None, findings: list[Finding]
) -> Iterator[Chain]:
    """One for each use of the graph."""
    name = graph.source.function
    splits: dict[object, tuple[Piece, list[Piece]]] = {}
    chains: list[Chain] = []
    for use in graph.uses:
        if use.floats not in splits:
            module = with_floats_fixed(without_waits(graph.module), use.floats)
            pieces = split_graph(module, options.split, name=name, grad_enabled=use.ambient.grad_enabled)
            splits[use.floats] = uncut(module, name, "the whole graph"), pieces
        whole, pieces = splits[use.floats]
        first_number = sum(len(chain.subgraphs) for chain in chains)
        chain = Chain(graph.id, use, whole, pieces, first_number, backward)
        if chain.error is not None and lockstep.anyone("the graph as a whole", len(pieces) > 1):
            message = f"{graph.id} is left whole, because its pieces failed to run: {chain.error}"
            findings.append(
                Finding("split-failed", "warning", message, None, graph.source.file, graph.source.line)
            )
            left_whole = dataclasses.replace(whole, reason="the whole graph: its pieces failed to run")
            chain = Chain(graph.id, use, whole, [left_whole], first_number, backward)
        chains.append(chain)
        yield chain
