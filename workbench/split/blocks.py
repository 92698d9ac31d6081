"""Finds the blocks that a model repeats, from the modules that its nodes ran in."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from workbench.compat.fx import checkpoints, graph_meta
from workbench.compat.fx.graph_meta import ModuleCall
from workbench.split.fx_subgraph import operations

_FEWEST_NODES = 2
_SMALLEST_SHARE = 0.25
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def repeated_blocks(nodes: Sequence[Node]) -> dict[Node, ModuleCall]:
    """Maps each node that is inside a repeated block to that block. The result is empty if nothing repeats.

    A module class counts as a block at some depth if two of its instances there do the same work. Its other
    instances at that depth then count too, such as the first layer of a ResNet stage. If blocks are nested,
    the outermost one is used.
    """
    stacks = {node: modules_around(node) for node in nodes}
    work: dict[tuple[int, ModuleCall], list[tuple[str, str]]] = defaultdict(list)
    for node, stack in stacks.items():
        for depth, call in enumerate(stack):
            work[depth, call] += _work_of(node)
    seen: set[tuple[Any, ...]] = set()
    repeating: set[tuple[int, Any]] = set()
    for (depth, call), done in work.items():
        signature = (depth, call.type, *done)
        if signature in seen and len(done) >= _FEWEST_NODES:
            repeating.add((depth, call.type))
        seen.add(signature)
    blocks = {}
    for node, stack in stacks.items():
        if inside := [call for depth, call in enumerate(stack) if (depth, call.type) in repeating]:
            blocks[node] = inside[0]
    # Blocks must cover enough of the graph. Two equal norms in a one-layer model don't count.
    sizes = {node: len(_contents(node)) for node in nodes}
    return blocks if sum(sizes[node] for node in blocks) >= _SMALLEST_SHARE * sum(sizes.values()) else {}


def top_modules(nodes: Sequence[Node]) -> dict[Node, ModuleCall]:
    """Maps each node to its module, at the outermost depth that has more than one module."""
    stacks = {node: modules_around(node) for node in nodes}
    level: dict[Node, ModuleCall] = {}
    for depth in range(max(map(len, stacks.values()), default=0)):
        deeper = {node: stack[depth] for node, stack in stacks.items() if len(stack) > depth}
        if len(set(deeper.values())) > 1:
            return deeper
        level = level or deeper
    return level


def region_of(node: Node) -> Node | None:
    """Returns the node if it is a checkpointed region, or the region whose result it unpacks."""
    source = node.args[0] if node.target is operator.getitem else node
    return source if isinstance(source, Node) and checkpoints.is_region(source) else None


def modules_around(node: Node) -> list[ModuleCall]:
    """Lists the node's modules, outermost first. A region's are those that hold all of its nodes."""
    region = region_of(node)
    if region is None:
        return graph_meta.module_stack(node)
    levels = zip(*map(modules_around, _contents(region)), strict=False)
    shared = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]
    return shared or graph_meta.module_stack(region)


def _contents(node: Node) -> list[Node]:
    return operations(checkpoints.body_of(node)) if checkpoints.is_region(node) else [node]


def _work_of(node: Node) -> list[tuple[str, str]]:
    """Lists the node's operations, except arithmetic on symbolic sizes, which only the first block does."""
    inner = (each for each in _contents(node) if not isinstance(graph_meta.example_value(each), _SYMBOLS))
    return [(str(each.target), _shape_text(each)) for each in inner]


def _shape_text(node: Node) -> str:
    """Writes all dynamic sizes alike, because each layer's cache has its own symbol."""
    value = graph_meta.example_value(node)
    shape = value.shape if isinstance(value, torch.Tensor) else ()
    return str([size if isinstance(size, int) else None for size in shape])
