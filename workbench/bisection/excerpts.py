"""Takes some nodes out of a subgraph, as a graph of their own with the inputs that eager gives them."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.compat.fx import graph_meta, regions
from workbench.compat.runtime.dispatch import storages_in
from workbench.dynamo.captured import GraphUse
from workbench.split import fx_subgraph
from workbench.split.fx_subgraph import FxSubgraph
from workbench.split.subgraphs import Replay, SplitGraph
from workbench.state.mutations import MutationTracker
from workbench.state.snapshot import Snapshot
from workbench.state.tensor_store import TensorStore


class Excerpts:
    """`module` takes the inputs of `replay`. The excerpts have a backward pass only with `backward`."""

    def __init__(self, replay: Replay, module: GraphModule, *, backward: bool) -> None:
        self._replay, self._backward = replay, backward
        self._module = graph_meta.copy_graph(module)
        self._grad_enabled = replay.subgraph.ambient.grad_enabled
        self.parts = fx_subgraph.smallest_parts(self._module, grad_enabled=self._grad_enabled)
        """The operations, in the smallest groups that a cut allows. Most groups are one node."""

    def of(self, parts: Iterable[int]) -> Replay:
        nodes = [node for part in parts for node in self.parts[part]]
        fx = self._extract(nodes, also_returned=_only_written(nodes))
        return self._replay_of(fx.module, self._inputs_of(fx))

    def without_operators(self) -> Replay | None:
        """A graph that only returns the tensors that the whole computes, or None if there are none."""
        (output,) = self._module.graph.find_nodes(op="output")
        results = [n for n in output.all_input_nodes if isinstance(graph_meta.example_value(n), Tensor)]
        if not results:
            return None
        graph = Graph()
        for node in results:
            graph.placeholder(node.name).meta["example_value"] = graph_meta.example_value(node)
        graph.output(tuple(graph.nodes))
        values = self._values_of(results, [node for part in self.parts for node in part])
        return self._replay_of(GraphModule({}, graph), values)

    def _extract(self, nodes: Sequence[Node], also_returned: Sequence[Node]) -> FxSubgraph:
        return fx_subgraph.extract(self._module, nodes, also_returned, grad_enabled=self._grad_enabled)

    def _inputs_of(self, fx: FxSubgraph) -> Snapshot:
        """All earlier nodes run, for their writes. Of the later ones, those run that give an input."""
        starts = next(n for n, part in enumerate(self.parts) if fx.nodes[0] in part)
        needed, earlier = set(fx.inputs), list[Node]()
        for position, part in reversed(list(enumerate(self.parts))):
            if position < starts or needed.intersection(part):
                earlier[:0] = part
                needed.update(source for node in part for source in node.all_input_nodes)
        return self._values_of(fx.inputs, earlier)

    def _values_of(self, wanted: Sequence[Node], nodes: Sequence[Node]) -> Snapshot:
        """Runs `nodes` eagerly, and then undoes their writes and their random draws."""
        inputs = self._replay.inputs.load().fresh()
        values: dict[Node, Any] = dict(
            zip(self._module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        )
        values |= {node: graph_meta.attribute_of(node) for node in wanted if node.op == "get_attr"}
        copies = TensorStore()
        with contextlib.closing(TensorStore()) as originals:
            mutations = MutationTracker(originals)
            try:
                if nodes:
                    earlier = self._extract(nodes, also_returned=wanted)
                    with self._replay.subgraph.ambient.applied(), mutations.dry_running():
                        results = earlier([values[node] for node in earlier.inputs])
                    values.update(zip(earlier.outputs, results, strict=True))
                snapshot = Snapshot(
                    [values[node] for node in wanted],
                    copies,
                    lambda tensor: not any(map(mutations.writes_to, storages_in(tensor))),
                )
            finally:
                mutations.restore()
        weakref.finalize(snapshot, copies.close)
        return snapshot

    def _replay_of(self, module: GraphModule, inputs: Snapshot) -> Replay:
        whole = self._replay.subgraph
        fx = fx_subgraph.uncut(module, f"part of {whole.id}", "")
        use = GraphUse(inputs, whole.ambient, floats=(), elements=0, calls=1)
        return Replay(SplitGraph(whole.graph, use, fx, [fx], 0, self._backward).unsplit, inputs, 0.0)


def computing(nodes: Iterable[Node]) -> list[Node]:
    """Leaves out the nodes that only change a setting, or take one result from a node that has several."""
    return [node for node in nodes if not regions.changes_state(node) and not _only_unpacks(node)]


def _only_unpacks(node: Node) -> bool:
    if node.target is not operator.getitem or not isinstance(source := node.args[0], Node):
        return False
    return source.op != "placeholder" and not isinstance(graph_meta.example_value(source), Tensor)


def _only_written(nodes: Sequence[Node]) -> list[Node]:
    """The tensors that a statement such as ``x[0] = y`` or ``x.add_(y)`` may change. They have gradients."""
    statements = (node for node in nodes if not node.users)
    firsts = (n.all_input_nodes[0] for n in statements if n.all_input_nodes and not regions.changes_state(n))
    return [node for node in dict.fromkeys(firsts) if isinstance(graph_meta.example_value(node), Tensor)]
