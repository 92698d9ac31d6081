"""Nests a graph's boxes in groups that fold: modules, subgraphs, and sequences of equal blocks.

Modules and subgraphs are both sequences of consecutive nodes. A subgraph goes inside the modules that hold
all of it, so a module that a subgraph's boundary crosses is drawn in parts.
"""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from workbench.views.drawing.boxes import FEW_INPUTS, Edge, Graph

# The time of a layout grows faster than its number of boxes, so a longer sequence is cut into groups.
_MOST_CHILDREN, _CHILDREN_OF_A_PART = 150, 50


@dataclass(eq=False)
class Group:
    nodes: range
    children: list[Group | int]
    """A number is the position of a box."""
    title: str = ""
    module: str | None = None
    subgraph: str | None = None
    """It is set if the group is exactly that subgraph."""
    repeats: int = 0
    """The number of equal blocks, if the group is a sequence of them."""
    has_equals: bool = False


def nested(graph: Graph) -> Group:
    paths, everything = _paths(graph), range(len(graph.nodes))
    root = Group(everything, _children(everything, paths, 0))
    _name(root, graph, "")
    _find_equal_blocks(root, graph)
    _place_inputs_and_outputs(root, graph)
    for group in list(_walk(root)):
        _cut_long_sequence(group, graph)
    return root


def _paths(graph: Graph) -> list[list[tuple[str, str]]]:
    """For each node, the groups that it is in, outermost first."""
    paths = []
    for subgraph, nodes in itertools.groupby(graph.nodes, lambda node: node["subgraph"]):
        modules: list[list[str]] = [node["module"].split(".") if node["module"] else [] for node in nodes]
        shared = len(os.path.commonprefix(modules))  # noqa: RUF071
        for parts in modules:
            path = [("module", ".".join(parts[: depth + 1])) for depth in range(len(parts))]
            if len(graph.subgraphs) > 1:
                path.insert(shared, ("subgraph", subgraph))
            paths.append(path)
    return paths


def _children(nodes: range, paths: Sequence[list[tuple[str, str]]], depth: int) -> list[Group | int]:
    children: list[Group | int] = []
    for key, each in itertools.groupby(nodes, lambda n: paths[n][depth] if depth < len(paths[n]) else None):
        members = list(each)
        if key is None or (
            len(members) == 1 and all(kind == "module" for kind, _ in paths[members[0]][depth:])
        ):
            children += members  # A module of one node is drawn as that node.
            continue
        inside = range(members[0], members[-1] + 1)
        group = Group(inside, _children(inside, paths, depth + 1))
        if len(group.children) == 1 and isinstance(group.children[0], Group):
            group = group.children[0]  # Groups that hold the same nodes become one.
        if key[0] == "subgraph":
            group.subgraph = key[1]
        else:
            group.module = group.module or key[1]
        children.append(group)
    return children


def _within(path: str, outer_module: str) -> str:
    """A module's path from `outer_module`. A leading index says little, so its container's name stays."""
    rest = path.removeprefix(f"{outer_module}.") if outer_module else path
    return f"{outer_module.rpartition('.')[2]}.{rest}" if rest != path and rest[:1].isdigit() else rest


def _name(group: Group, graph: Graph, outer_module: str) -> None:
    labels = (row["label"] for row in graph.subgraphs if row["subgraph"] == group.subgraph)
    name = group.module or next(labels, "")
    group.title = " to ".join(_within(path, outer_module) for path in name.split(" to "))
    for child in _groups_in(group):
        _name(child, graph, group.module or outer_module)


def _find_equal_blocks(root: Group, graph: Graph) -> None:
    incoming: dict[int, list[Edge]] = collections.defaultdict(list)
    for edge in graph.edges:
        incoming[edge.target].append(edge)

    def signature(group: Group) -> Hashable:
        """The operations, their wiring, and the shapes of their inputs and weights."""
        return tuple(
            (
                graph.boxes[n].target,
                tuple(graph.boxes[n].weights),
                frozenset(
                    (edge.source - group.nodes.start if edge.source in group.nodes else None, edge.value)
                    for edge in incoming[n]
                ),
            )
            for n in group.nodes
        )

    for parent in reversed(list(_walk(root))):
        signatures: dict[Group | int, Hashable] = {child: signature(child) for child in _groups_in(parent)}
        counts, children = collections.Counter(signatures.values()), parent.children
        for child in _groups_in(parent):
            child.has_equals = counts[signatures[child]] > 1
        parent.children = []
        for _, each in itertools.groupby(children, lambda child: signatures.get(child, child)):  # noqa: B023
            if len(equal := list(each)) == 1:
                parent.children += equal
                continue
            # A list of equal blocks and nothing else needs no further group, unless it is the whole graph.
            is_whole = len(equal) == len(children) and parent is not root
            sequence = parent if is_whole else _spanning(equal, graph)
            sequence.children, sequence.repeats = equal, len(equal)
            if not is_whole:
                parent.children.append(sequence)


def _place_inputs_and_outputs(root: Group, graph: Graph) -> None:
    """A few go at the top level. Of many, as with a KV cache, each goes in the group that uses it."""
    neighbours = collections.defaultdict(list)
    for edge in graph.edges:
        neighbours[edge.source].append(edge.target)
        neighbours[edge.target].append(edge.source)
    for kind in ("input", "output"):
        boxes = [n for n, box in enumerate(graph.boxes) if box.kind == kind]
        for n in boxes:
            group, first, last = root, min(neighbours[n]), max(neighbours[n])
            while len(boxes) > FEW_INPUTS and (
                inner := next((g for g in _groups_in(group) if first in g.nodes and last in g.nodes), None)
            ):
                group = inner
            neighbour = first if kind == "input" else last
            beside = next(at for at, child in enumerate(group.children) if neighbour in _nodes_of(child))
            group.children.insert(beside if kind == "input" else beside + 1, n)


def _cut_long_sequence(group: Group, graph: Graph) -> None:
    while len(group.children) > _MOST_CHILDREN:
        children, starts = group.children, range(0, len(group.children), _CHILDREN_OF_A_PART)
        group.children = [_spanning(children[at : at + _CHILDREN_OF_A_PART], graph) for at in starts]


def _spanning(children: list[Group | int], graph: Graph) -> Group:
    named = [child for child in children if _nodes_of(child).start < len(graph.nodes)] or children
    first, last = (c.title if isinstance(c, Group) else graph.boxes[c].name for c in (named[0], named[-1]))
    nodes = range(_nodes_of(named[0]).start, _nodes_of(named[-1]).stop)
    return Group(nodes, children, first if first == last else f"{first} to {last}")


def _nodes_of(child: Group | int) -> range:
    return child.nodes if isinstance(child, Group) else range(child, child + 1)


def _groups_in(group: Group) -> list[Group]:
    return [child for child in group.children if isinstance(child, Group)]


def _walk(group: Group) -> Iterator[Group]:
    yield group
    for child in _groups_in(group):
        yield from _walk(child)
