"""Splits every captured graph, and picks one subgraph to represent each set of equal ones."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from workbench.distributed import lockstep
from workbench.dynamo.captured import Capture, CapturedGraph
from workbench.errors import WorkbenchError, describe
from workbench.options import Options
from workbench.record.schema import Finding
from workbench.split.fx_subgraph import FxSubgraph, uncut, with_floats_fixed
from workbench.split.strategies import split_graph
from workbench.split.subgraphs import Replay, SplitGraph, Subgraph
from workbench.state.tensor_store import TensorStore
from workbench.transforms.waits import without_waits


@dataclass
class Partition:
    subgraphs: list[Subgraph] = field(default_factory=list)
    selected: set[Subgraph] = field(default_factory=set)
    replays: dict[str, Replay] = field(default_factory=dict)
    """One replay for each fingerprint among the selected subgraphs."""
    with_inputs: dict[str, dict[Subgraph, Replay]] = field(default_factory=dict)
    """By fingerprint, all the subgraphs and unsplit graphs that have their own inputs, to be checked on."""
    unsplit: list[Replay] = field(default_factory=list)
    """One replay of each whole graph for each set of shapes."""
    subgraphs_of: dict[Subgraph, list[Subgraph]] = field(default_factory=dict)
    """The subgraphs of each unsplit graph."""
    findings: list[Finding] = field(default_factory=list)
    keys: dict[Subgraph, str] = field(default_factory=dict)
    """A name for each subgraph and unsplit graph. Ranks that have the same name can measure it together."""
    work: dict[Subgraph, int] = field(default_factory=dict)
    """The `GraphUse.work` of each unsplit graph."""

    def unsplit_costliest_first(self) -> list[Replay]:
        return sorted(self.unsplit, key=lambda replay: -self.work[replay.subgraph])

    def measured_as(self, subgraph: Subgraph) -> Subgraph:
        """The equal subgraph that is measured in its place, which may be itself."""
        return self.replays[subgraph.fingerprint].subgraph if subgraph in self.selected else subgraph

    def equals(self, fingerprint: str) -> list[Subgraph]:
        """Lists the selected subgraphs with this fingerprint. The first is measured for all of them."""
        return self._selected_by_fingerprint.get(fingerprint, [])

    @functools.cached_property
    def _selected_by_fingerprint(self) -> dict[str, list[Subgraph]]:
        groups: dict[str, list[Subgraph]] = {}
        for subgraph in filter(self.selected.__contains__, self.subgraphs):
            groups.setdefault(subgraph.fingerprint, []).append(subgraph)
        return groups

    def costliest_first(self) -> list[Replay]:
        calls = dict.fromkeys(self.replays, 0)
        for subgraph in self.selected:
            calls[subgraph.fingerprint] += subgraph.calls + 2 * subgraph.backward_calls
        ranked = sorted(self.replays, key=lambda key: -self.replays[key].rough_cost_s * calls[key])
        return [self.replays[key] for key in ranked]


def partition(
    capture: Capture,
    options: Options,
    tensor_store: TensorStore,
    *,
    backward: bool | None,
    checks_equals: bool = False,
) -> Partition:
    """Splits every graph. `backward` overrides what was recorded of the backward pass, unless it is None."""
    result = Partition()
    if options.shapes is not None:
        capture = costliest_shapes(capture, int(options.shapes), result.findings)
    # Ranks with uneven shards may spread their calls over a function's graphs differently, so the keys count
    # uses rather than graphs.
    uses = [graph for graph in capture.graphs for _ in graph.uses]
    keys = lockstep.numbered(f"{graph.source.function}:{graph.source.line}" for graph in uses)
    makers = {graph.id: _split_graphs(graph, options, backward, result.findings) for graph in capture.graphs}
    made = {}
    for position, team in lockstep.schedule("the graphs", keys):
        with team:
            made[position] = next(makers[uses[position].id])
    split_graphs = [made[position] for position in sorted(made)]
    result.subgraphs = [subgraph for split in split_graphs for subgraph in split.subgraphs]
    result.selected = _matching(result.subgraphs, options.only, result.findings)
    for position, team in lockstep.schedule("the graphs", keys):
        split = split_graphs[position]
        wanted = [subgraph for subgraph in split.subgraphs if subgraph in result.selected]
        if not checks_equals:
            firsts = {s.fingerprint: s for s in reversed(wanted) if s.fingerprint not in result.replays}
            wanted = list(reversed(firsts.values()))
        with team:
            replays = split.replays(wanted, tensor_store, without_inputs=not options.backends)
        for subgraph, replay in replays.items():
            result.replays.setdefault(subgraph.fingerprint, replay)
            result.with_inputs.setdefault(subgraph.fingerprint, {})[subgraph] = replay
    for key, split in zip(keys, split_graphs, strict=True):
        for name, subgraph in [("whole", split.unsplit), *enumerate(split.subgraphs)]:
            result.keys[subgraph] = f"{key} {name} {bool(subgraph.gradient_outputs)}"
        result.unsplit.append(Replay(split.unsplit, split.use.inputs, 0.0))
        result.with_inputs.setdefault(split.unsplit.fingerprint, {}).setdefault(
            split.unsplit, result.unsplit[-1]
        )
        result.work[split.unsplit] = split.use.work
        result.subgraphs_of[split.unsplit] = split.subgraphs
    return result


def costliest_shapes(capture: Capture, count: int, findings: list[Finding]) -> Capture:
    """Keeps the `count` costliest uses of each graph, and says what share of the calls they stand for."""
    graphs = []
    for graph in capture.graphs:
        kept = set(map(id, sorted(graph.uses, key=lambda use: -use.work)[:count]))
        graphs.append(dataclasses.replace(graph, uses=[use for use in graph.uses if id(use) in kept]))
    every, measured = ([use for graph in each for use in graph.uses] for each in (capture.graphs, graphs))
    if len(measured) < len(every):
        calls, all_calls = (sum(use.calls for use in uses) for uses in (measured, every))
        message = (
            f"With shapes={count}, {len(measured):,} of {len(every):,} shapes were measured. They stand for "
            f"{calls / all_calls:.0%} of the calls ({calls:,} of {all_calls:,}), and the replays' totals "
            "cover only those."
        )
        findings.append(Finding("shapes-left-out", "info", message, "To measure all, leave shapes out."))
    return dataclasses.replace(capture, graphs=graphs)


def _matching(subgraphs: Sequence[Subgraph], pattern: str | None, findings: list[Finding]) -> set[Subgraph]:
    """Selects the subgraphs whose label matches `pattern` as a glob or, if none does, as a regex search."""
    if pattern is None:
        return set(subgraphs)
    found = {s for s in subgraphs if pattern == s.fx.label or fnmatch.fnmatchcase(s.fx.label, pattern)}
    with contextlib.suppress(re.error):
        found = found or {s for s in subgraphs if re.search(pattern, s.fx.label)}
    if subgraphs and not found:
        labels = list(dict.fromkeys(subgraph.fx.label for subgraph in subgraphs))
        fix = f"The labels are: {', '.join(labels[:20])}{', ...' if len(labels) > 20 else '.'}"
        findings.append(Finding("only-unmatched", "warning", f"only={pattern!r} matches no subgraph.", fix))
    return found


def _split_graphs(
    graph: CapturedGraph, options: Options, backward: bool | None, findings: list[Finding]
) -> Iterator[SplitGraph]:
    """Yields one `SplitGraph` for each use of the graph."""
    name = graph.source.function
    splits: dict[object, tuple[FxSubgraph, list[FxSubgraph]]] = {}
    split_graphs: list[SplitGraph] = []
    for use in graph.uses:
        if use.floats not in splits:
            module = with_floats_fixed(without_waits(graph.module), use.floats)
            try:
                fx_subgraphs = split_graph(
                    module, options.split, name=name, grad_enabled=use.ambient.grad_enabled
                )
            except Exception as error:
                if isinstance(error, WorkbenchError) or callable(options.split):
                    raise
                findings.append(_split_failed(graph, f"cutting it failed: {describe(error)}"))
                fx_subgraphs = [uncut(module, name, "the whole graph: cutting it failed")]
            splits[use.floats] = uncut(module, name, "the whole graph"), fx_subgraphs
        whole, fx_subgraphs = splits[use.floats]
        first_number = sum(len(split.subgraphs) for split in split_graphs)
        split = SplitGraph(graph.id, use, whole, fx_subgraphs, first_number, backward)
        if split.error is not None and lockstep.anyone("the graph as a whole", len(fx_subgraphs) > 1):
            findings.append(_split_failed(graph, f"its subgraphs failed to run: {split.error}"))
            left_whole = dataclasses.replace(whole, reason="the whole graph: its subgraphs failed to run")
            split = SplitGraph(graph.id, use, whole, [left_whole], first_number, backward)
        split_graphs.append(split)
        yield split


def _split_failed(graph: CapturedGraph, why: str) -> Finding:
    message = f"{graph.id} wasn't split, because {why}"
    return Finding("split-failed", "warning", message, None, graph.source.file, graph.source.line)
