"""The ways to split a graph. A strategy gives each operation a group, and `cut` does the rest."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from workbench import units
from workbench.compat.distributed import ddp
from workbench.compat.fx import checkpoints, graph_meta
from workbench.compat.fx.graph_meta import ModuleCall
from workbench.compat.thunder import api as thunder_api
from workbench.errors import UnavailableError
from workbench.record import places
from workbench.split import blocks
from workbench.split.fx_subgraph import FxSubgraph, Group, cut, operations, uncut

Strategy = Callable[[Sequence[Node]], "dict[Node, Group] | str"]
"""Gives the groups, or the reason for leaving the graph whole."""


def split_graph(
    module: GraphModule, split: str | Callable[[Node], object], *, name: str, grad_enabled: bool
) -> list[FxSubgraph]:
    """Splits `module` into subgraphs. If it stays whole, the only subgraph is labelled `name`."""
    nodes = operations(module)
    strategy = _by_function(split) if callable(split) else _STRATEGIES[split]
    groups = strategy(nodes) if nodes else "the graph has no operation"
    if any(map(ddp.bucket_of, nodes)):
        groups = _within_buckets(nodes, {} if isinstance(groups, str) else groups)
    if isinstance(groups, str):
        return [uncut(module, name, groups)]
    return cut(module, groups, grad_enabled=grad_enabled)


def _within_buckets(nodes: Sequence[Node], groups: Mapping[Node, Group]) -> dict[Node, Group]:
    """Adds DDP's cuts. DDP cuts where a gradient bucket is full, to send it while backward continues."""
    found = {}
    for (bucket, group), grouped in itertools.groupby(nodes, lambda n: (ddp.bucket_of(n), groups.get(n))):
        run, (number, count, size_bytes) = list(grouped), bucket or (1, 1, 0)
        reason = f"DDP bucket {number} of {count} ({units.size(size_bytes)} of gradients)"
        is_whole = group is not None and sum(other == group for other in groups.values()) == len(run)
        label = group.label if group and is_whole else _span_label(run)
        joint = Group((number, group and group.key), label, reason + (f"; {group.reason}" if group else ""))
        found.update(dict.fromkeys(run, joint))
    return found


def target_name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def _by_graph(nodes: Sequence[Node]) -> str:
    return "the whole graph, as Dynamo gave it"


def _by_blocks(nodes: Sequence[Node]) -> dict[Node, Group] | str:
    found = blocks.repeated_blocks(nodes)
    if not found:
        return "the whole graph: no block repeats in it"
    return _module_groups(nodes, found, "repeated block")


def _by_module(nodes: Sequence[Node]) -> dict[Node, Group] | str:
    if not isinstance(groups := _by_blocks(nodes), str):
        return groups
    found = blocks.top_modules(nodes)
    if not found:
        return "the whole graph: it calls no module"
    return _module_groups(nodes, found, "module")


def _by_checkpoint(nodes: Sequence[Node]) -> dict[Node, Group] | str:
    if not any(map(checkpoints.is_region, nodes)):
        return "the whole graph: it has no checkpointed region"
    groups = {}
    for position, (region, grouped) in enumerate(itertools.groupby(nodes, blocks.region_of)):
        run = list(grouped)
        if region is None:
            group = Group(position, _span_label(run), "outside the checkpointed regions")
        else:
            group = Group(position, f"checkpoint {_region_label(region)}", "a checkpointed region")
        groups.update(dict.fromkeys(run, group))
    return groups


def _region_label(region: Node) -> str:
    modules = blocks.modules_around(region)
    return modules[-1].path if modules else _span_label(operations(checkpoints.body_of(region)) or [region])


def _by_thunder_support(nodes: Sequence[Node]) -> dict[Node, Group] | str:
    module = nodes[0].graph.owning_module
    assert module is not None
    try:
        unsupported = thunder_api.unsupported_nodes(module)
    except UnavailableError as error:
        return f"the whole graph: {error}"
    for node in nodes:  # A tuple is unpacked in the subgraph that produced it.
        source = node.all_input_nodes[0] if node.target is operator.getitem else None
        if source in unsupported and not isinstance(graph_meta.example_value(source), torch.Tensor):
            unsupported[node] = unsupported[source]
    if not unsupported.keys() & set(nodes):
        return "the whole graph: Thunder supports all of it"
    groups = {}
    for position, (falls_back, grouped) in enumerate(itertools.groupby(nodes, unsupported.__contains__)):
        run = list(grouped)
        if falls_back:
            obstacles = dict(unsupported[node] for node in run)
            reason = "; ".join(f"{_describe_node(culprit)}: {why}" for culprit, why in obstacles.items())
            group = Group(position, f"unsupported: {_span_label(run)}", reason)
        else:
            reason = f"Thunder supports it, from {_describe_node(run[0])}"
            group = Group(position, f"thunder: {_span_label(run)}", reason)
        groups.update(dict.fromkeys(run, group))
    return groups


def _describe_node(node: Node) -> str:
    stack = graph_meta.source_stack(node)
    place = f" at {places.written(stack[-1].file, stack[-1].line, parts=1)}" if stack else ""
    return f"node {node.name} ({target_name(node)}){place}"


def _by_function(label_of: Callable[[Node], object]) -> Strategy:
    name = getattr(label_of, "__name__", "the split function")

    def strategy(nodes: Sequence[Node]) -> dict[Node, Group]:
        labels = {node: str(label_of(node)) for node in nodes}
        return {node: Group(label, label, f"labelled {label!r} by {name}") for node, label in labels.items()}

    return strategy


def _module_groups(nodes: Sequence[Node], modules: Mapping[Node, ModuleCall], kind: str) -> dict[Node, Group]:
    runs = [(call, list(run)) for call, run in itertools.groupby(nodes, modules.get)]
    groups = {}
    for position, (call, run) in enumerate(runs):
        if call is not None:
            label, reason = call.path, f"{kind} {_class_name(call.type)}"
        else:
            label = _span_label(run)
            place = "before the first" if position == 0 else "after the last" if run[-1] is nodes[-1] else ""
            reason = f"{place} {kind}" if place else f"between two {kind}s"
        groups.update(dict.fromkeys(run, Group(position, label, reason)))
    return groups


def _span_label(nodes: Sequence[Node]) -> str:
    """Labels the nodes outside blocks by their first and last module, or else by their operations."""
    paths = [stack[-1].path for node in nodes if (stack := graph_meta.module_stack(node))]
    innermost = [path for path in paths if not any(other.startswith(f"{path}.") for other in set(paths))]
    names = innermost or [target_name(node) for node in nodes]
    return names[0] if names[0] == names[-1] else f"{names[0]} to {names[-1]}"


def _class_name(kind: Any) -> str:
    return getattr(kind, "__name__", str(kind))


_STRATEGIES: dict[str, Strategy] = {
    "auto": _by_blocks,
    "graph": _by_graph,
    "module": _by_module,
    "checkpoint": _by_checkpoint,
    "thunder": _by_thunder_support,
}
