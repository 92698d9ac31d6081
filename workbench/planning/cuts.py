"""Finds where a graph can be cut into a chain of stages."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.fx import GraphModule, Interpreter, Node

from workbench.compat.dynamo import tracing
from workbench.compat.dynamo.traced_calls import module_calls
from workbench.compat.fx import checkpoints, graph_meta
from workbench.compat.runtime.dispatch import OperatorObserver, storages_in, tensors_in
from workbench.compat.runtime.modules import plain_path
from workbench.errors import WorkbenchError
from workbench.split import blocks
from workbench.split.fx_subgraph import FxSubgraph, Group, cut, operations
from workbench.split.strategies import target_name

_MOST_STAGES = 128


def submodule_names(model: torch.nn.Module) -> dict[int, str]:
    """Maps the id of each submodule to its name, as it would be if nothing were compiled."""
    modules = tracing.uncompiled(model).named_modules()
    return {id(m): plain_path(name) for name, m in modules if name and tracing.uncompiled(m) is m}


def node_keys(nodes: Sequence[Node], names: Mapping[int, str]) -> dict[Node, Hashable]:
    """Gives each tensor operation a key that stays the same when the model is traced again.

    That may be at other sizes, or as a part of a larger graph. `names` is from `submodule_names`.
    """
    seen: collections.Counter[Hashable] = collections.Counter()
    keys: dict[Node, Hashable] = {}
    for node in nodes:
        if tensors_in(graph_meta.example_value(node)):
            kind = next((name for name, _ in reversed(module_calls(node, names))), None), target_name(node)
            keys[node] = *kind, seen[kind]
            seen[kind] += 1
    return keys


def other_operations() -> WorkbenchError:
    return WorkbenchError(
        "This call runs other operations than the call that was planned. Make a new plan for it."
    )


@dataclass(frozen=True)
class Cuts:
    starts: list[Hashable]
    """The key of each stage's first node."""
    written: frozenset[str]
    """The inputs that the graph changes in place, such as BatchNorm's statistics."""
    allocating: frozenset[Hashable]
    """The keys of the nodes that allocate memory."""

    def subgraphs(self, module: GraphModule, names: Mapping[int, str]) -> list[FxSubgraph] | None:
        """Cuts the graph into these stages. Returns None if the graph doesn't have them."""
        subgraphs = _cut_at(module, node_keys(operations(module), names), self.starts)
        return subgraphs if len(subgraphs) == len(self.starts) else None

    def first_nodes(self, nodes: Sequence[Node], names: Mapping[int, str]) -> list[Node] | None:
        """Returns the first node of each stage, or None if `nodes` don't have these stages."""
        firsts: list[Node] = []
        for node, key in node_keys(nodes, names).items():
            if len(firsts) < len(self.starts) and key == self.starts[len(firsts)]:
                firsts.append(node)
        return firsts if len(firsts) == len(self.starts) else None


def _cut_at(
    module: GraphModule, keys: Mapping[Node, Hashable], starts: Sequence[Hashable]
) -> list[FxSubgraph]:
    groups, count = {}, 0
    for node, key in keys.items():
        count += count < len(starts) and key == starts[count]
        groups[node] = Group(count, "", "")
    return cut(module, groups, grad_enabled=True) if groups else []


class _Writes(OperatorObserver):
    """Records which node creates each storage, and which later nodes change it.

    Nodes are identified by their position.
    """

    def __init__(self) -> None:
        super().__init__()
        self.position = -1
        self.fresh: set[int] = set()
        """The nodes that make a new storage."""
        self.saved: set[tuple[int, int]] = set()
        self.spans: list[tuple[int, int]] = []
        self.changed: set[int] = set()
        self._born: weakref.WeakKeyDictionary[UntypedStorage, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()

    def before(self, read: list[Tensor], written: list[Tensor], generator: torch.Generator | None) -> None:
        for storage in storages_in(read):
            self._born.setdefault(storage, (-1, next(self._numbers)))
        for storage in storages_in(written):
            if self._born[storage][0] < 0:
                self.changed.add(id(storage))
            else:
                self.spans.append((self._born[storage][0], self.position))

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        for storage in storages_in(results):
            if storage not in self._born:
                self._born[storage] = self.position, next(self._numbers)
                self.fresh.add(self.position)

    def note_saved(self, tensor: Tensor) -> None:
        self.saved.update(self.identify(tensor))

    def identify(self, value: Any) -> set[tuple[int, int]]:
        """Identifies each of the value's storages by its creating node's position and a unique number."""
        return {self._born.get(storage, (-1, -1)) for storage in storages_in(value)}


def saving_nothing(
    note: Callable[[Tensor], None] = lambda tensor: None,
) -> torch.autograd.graph.saved_tensors_hooks:
    """Makes autograd record operations but save no tensor, as in a checkpoint's first pass."""
    return torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing)


def find_cuts(
    module: GraphModule, inputs: Sequence[Any], names: Mapping[int, str]
) -> tuple[Cuts, Sequence[Any]]:
    """Finds the cuts, and also returns the graph's outputs.

    It runs the graph once, in little memory, to see what the graph changes in place.
    """
    nodes, writes = list(keys := node_keys(operations(module), names)), _Writes()
    positions = {node.name: position for position, node in enumerate(nodes)}

    storages: dict[str, set[Any]] = {}

    class Numbering(Interpreter):
        def run_node(self, n: Node) -> Any:
            writes.position = positions.get(n.name, writes.position)
            storages[n.name] = writes.identify(value := super().run_node(n))
            return value

    with writes, saving_nothing(writes.note_saved):
        outputs = Numbering(checkpoints.as_eager(module)).run(*inputs)
    named = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    written = frozenset(
        graph_meta.input_name(node)
        for node, value in named
        if writes.changed & set(map(id, storages_in(value)))
    )
    starts = [keys[nodes[position]] for position in _thinned(*_starts(nodes, writes, storages))]
    # A cut inside vmap or a similar region is moved, so the final starts are read from the subgraphs.
    subgraphs = _cut_at(module, keys, starts)
    firsts = (next((keys[node] for node in subgraph.nodes if node in keys), None) for subgraph in subgraphs)
    allocating = frozenset(keys[nodes[position]] for position in writes.fresh if position >= 0)
    return Cuts([key for key in firsts if key is not None], written, allocating), outputs


def _starts(
    nodes: Sequence[Node], writes: _Writes, storages: Mapping[str, set[Any]]
) -> tuple[list[int], list[int]]:
    """Returns the required and the optional positions at which a stage may start.

    The edges of repeated blocks are required, whatever crosses them. Any other position is optional if only
    one activation crosses it, and that activation is saved for backward anyway. So a residual connection
    keeps its branch in one stage, while masks and the like may cross any cut.
    """
    position_of = {node: position for position, node in enumerate(nodes)}
    block_of = blocks.repeated_blocks(nodes)
    edges = [n for n in range(1, len(nodes)) if block_of.get(nodes[n]) != block_of.get(nodes[n - 1])]
    crossing, unsaved = np.zeros((2, len(nodes) + 1), int)
    for position, node in enumerate(nodes):
        last_use = max((position_of.get(user, position) for user in node.users), default=position)
        is_shared = sum(position < edge <= last_use for edge in edges) > 2
        if any(t.requires_grad for t in tensors_in(graph_meta.example_value(node))) and not is_shared:
            crossing[position + 1 : last_use + 1] += 1
            unsaved[position + 1 : last_use + 1] += not storages[node.name] & writes.saved
    forbidden: set[int] = set()
    # A checkpoint recomputes from its saved input, so nothing may change that input afterwards.
    for born, changed in writes.spans:
        forbidden.update(range(born + 1, changed + 1))
    required, optional, has_work = [0], list[int](), False
    first_saved = min((born for born, _ in writes.saved if born >= 0), default=0)
    for position in range(1, max(writes.fresh, default=0) + 1):
        has_work |= position - 1 in writes.fresh
        is_narrow = crossing[position] == 1 and not unsaved[position]
        if position in edges and not has_work and optional and optional[-1] > required[-1]:
            optional.pop()  # Only views lie between that cut and this edge.
            has_work = True
        if (
            has_work
            and position > first_saved
            and position not in forbidden
            and (position in edges or is_narrow)
        ):
            (required if position in edges else optional).append(position)
            has_work = False
    return required, optional


def _thinned(required: list[int], optional: list[int]) -> list[int]:
    """Limits the number of stages, because the dynamic program takes time cubic in that number."""

    def evenly(positions: list[int], most: int) -> list[int]:
        return (
            positions
            if len(positions) <= most
            else [positions[n * len(positions) // most] for n in range(most)]
        )

    required = evenly(required, _MOST_STAGES)
    return sorted(required + evenly(optional, _MOST_STAGES - len(required)))
