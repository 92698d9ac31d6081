"""Cuts a graph into subgraphs that, when run in order, do exactly what the graph does.

Each subgraph is a sequence of consecutive nodes, so writes and random draws keep their order.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from workbench.compat.fx import checkpoints, graph_meta, regions


@dataclass(frozen=True)
class Group:
    """The group that a strategy assigns to a node. The graph is cut wherever the group changes."""

    key: object
    label: str
    reason: str


@dataclass(frozen=True, eq=False)
class FxSubgraph:
    module: GraphModule
    label: str
    reason: str
    nodes: list[Node]
    """The operations of the original graph that it holds."""
    inputs: list[Node]
    outputs: list[Any]
    """`inputs` and `outputs` are nodes of the original graph, ordered as `module`'s arguments and results."""

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.eager(*inputs)

    @functools.cached_property
    def eager(self) -> Callable[..., Sequence[Any]]:
        return checkpoints.as_eager(self.module).forward


def operations(module: GraphModule) -> list[Node]:
    """The nodes that compute something."""
    return [n for n in module.graph.nodes if n.op.startswith("call") and not regions.changes_state(n)]


def uncut(module: GraphModule, label: str, reason: str) -> FxSubgraph:
    placeholders = module.graph.find_nodes(op="placeholder")
    outputs = module.graph.find_nodes(op="output")[0].args[0]
    return FxSubgraph(module, label, reason, operations(module), list(placeholders), list(outputs))


def cut(module: GraphModule, groups: Mapping[Node, Group], *, grad_enabled: bool) -> list[FxSubgraph]:
    """Cuts where the group of the operations changes, or at the next place where that is possible."""
    body = _body(module)
    states = regions.regions_before_each(body, grad_enabled)
    starts: list[tuple[int, Group]] = []
    for position, possible in enumerate(_possible_cuts(body, states)):
        group = groups.get(body[position])
        if group is not None and not starts:
            starts.append((0, group))
        elif group is not None and possible and group.key != starts[-1][1].key:
            starts.append((_start_with_contexts(body, position), group))
    if len(starts) == 1:
        group = _spanning_group(starts[0][1], body, groups)
        return [uncut(module, group.label, group.reason)]
    ends = [start for start, _ in starts[1:]] + [len(body) - 1]
    subgraphs = []
    for (start, first), end in zip(starts, ends, strict=True):
        group = _spanning_group(first, body[start:end], groups)
        # The last subgraph restores nothing, because the graph itself may end in another grad mode.
        closing = states[end] if end < len(body) - 1 else None
        subgraphs.append(_extract(module, body[start:end], group, states[start], closing, grad_enabled))
    return subgraphs


def smallest_parts(module: GraphModule, *, grad_enabled: bool) -> list[list[Node]]:
    """Groups the nodes as the finest cut would. It leaves out the changes of state that `extract` repeats."""
    body = _body(module)
    parts: list[list[Node]] = []
    possible = _possible_cuts(body, regions.regions_before_each(body, grad_enabled))
    for node, is_start in zip(body[:-1], possible, strict=False):
        if is_start or not parts:
            parts.append([])
        if not regions.is_repeatable(node):
            parts[-1].append(node)
    return [part for part in parts if not all(map(regions.changes_state, part))]


def extract(
    module: GraphModule, nodes: Sequence[Node], also_returned: Sequence[Node], *, grad_enabled: bool
) -> FxSubgraph:
    """Makes a subgraph of some of the `smallest_parts`. They are in order, but needn't be consecutive."""
    body, chosen = _body(module), set(nodes)
    states = regions.regions_before_each(body, grad_enabled)
    start, end = body.index(nodes[0]), body.index(nodes[-1]) + 1
    held = [node for node in body[start:end] if node in chosen or regions.is_repeatable(node)]
    return _extract(
        module, held, Group(None, "", ""), states[start], states[end], grad_enabled, also_returned
    )


def _body(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op != "placeholder" and node.op != "get_attr"]


def run_subgraphs(
    whole: FxSubgraph,
    subgraphs: Sequence[FxSubgraph],
    inputs: Sequence[Any],
    run: Callable[[FxSubgraph, list[Any]], Sequence[Any]] = FxSubgraph.__call__,
) -> list[Any]:
    """Computes the outputs of `whole` by running `subgraphs`. Each value is freed after its last use."""
    values: dict[Node, Any] = dict(zip(whole.inputs, inputs, strict=True))
    last_user = {node: subgraph for subgraph in subgraphs for node in subgraph.inputs}
    returned = {node for node in whole.outputs if isinstance(node, Node)}
    values.update({n: graph_meta.attribute_of(n) for n in returned if n.op == "get_attr"})
    for subgraph in subgraphs:
        values.update(
            zip(subgraph.outputs, run(subgraph, [values[node] for node in subgraph.inputs]), strict=True)
        )
        for node in subgraph.inputs:
            if last_user[node] is subgraph and node not in returned:
                del values[node]
    return [values[node] if isinstance(node, Node) else node for node in whole.outputs]


def _spanning_group(first: Group, nodes: Sequence[Node], groups: Mapping[Node, Group]) -> Group:
    """Labels a subgraph that extends into other groups as "first to last", not as its first group alone."""
    held = (groups[node] for node in nodes if node in groups and node.target is not operator.getitem)
    if not (others := [group for group in held if group.key != first.key]):
        return first
    label = f"{first.label.partition(' to ')[0]} to {others[-1].label.rpartition(' to ')[2]}"
    return Group(first.key, label, f"{first.reason}, and what follows up to the next possible cut")


def _start_with_contexts(body: Sequence[Node], position: int) -> int:
    """Moves a cut back, so that a context such as autocast stays with the operation that it opens before."""
    while regions.is_reopenable(body[position - 1]):
        position -= 1
    return position


def _possible_cuts(body: Sequence[Node], states: Sequence[regions.OpenRegions]) -> list[bool]:
    """For each node, whether only tensors and integers would cross a cut just before it."""
    position_of = {node: position for position, node in enumerate(body)}
    blocked_through = -1
    possible = []
    for position, node in enumerate(body):
        possible.append(position > blocked_through and states[position].allows_cut)
        if not _can_cross(node):
            blocked_through = max([blocked_through, *(position_of[user] for user in node.users)])
    return possible


def _can_cross(node: Node) -> bool:
    value = graph_meta.example_value(node)
    return regions.is_reopenable(node) or isinstance(value, torch.Tensor | torch.SymInt) or type(value) is int


def _extract(
    module: GraphModule,
    nodes: Sequence[Node],
    group: Group,
    opening: regions.OpenRegions,
    closing: regions.OpenRegions | None,
    grad_enabled: bool,
    also_returned: Sequence[Node] = (),
) -> FxSubgraph:
    inside = set(nodes)
    used = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    inputs = [node for node in used if node.op != "get_attr" and not regions.is_reopenable(node)]
    outputs = [
        n for n in nodes if not regions.is_reopenable(n) and any(user not in inside for user in n.users)
    ]
    outputs += [n for n in also_returned if (n in inside or n in inputs) and n not in outputs]

    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta) if node.op == "placeholder" else _value_meta(node)
    opening.reopen(graph, copies, grad_enabled)
    for node in [*(node for node in used if node.op == "get_attr"), *nodes]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    if closing is not None:
        closing.close(graph, copies, grad_enabled)
    graph.output(tuple(copies[node] for node in outputs))
    computing = [node for node in nodes if not regions.changes_state(node)]
    return FxSubgraph(GraphModule(module, graph), group.label, group.reason, computing, inputs, outputs)


def _value_meta(node: Node) -> dict[str, Any]:
    return {"example_value": graph_meta.example_value(node)}


def with_floats_fixed(module: GraphModule, floats: Sequence[tuple[str, float]]) -> GraphModule:
    """Returns `module` with its float inputs, which Dynamo passes as tensors, replaced by constants.

    If a backend can't take such a float as an input, Dynamo traces the function again with a constant. That
    isn't possible for a graph that is compiled on its own.
    """
    if not floats:
        return module
    module, values = graph_meta.copy_graph(module), dict(floats)
    for placeholder in module.graph.find_nodes(op="placeholder"):
        for item in list(placeholder.users) if placeholder.name in values else ():
            if item.op == "call_method" and item.target == "item":
                for user in list(item.users):
                    _replace_argument(user, item, values[placeholder.name])
                module.graph.erase_node(item)
    module.recompile()
    return module


def _replace_argument(user: Node, old: Node, value: float) -> None:
    def swap(node: Node) -> Any:
        return value if node is old else node

    user.args, user.kwargs = torch.fx.map_arg(user.args, swap), torch.fx.map_arg(user.kwargs, swap)
