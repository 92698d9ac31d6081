"""Finds the node of a captured graph that corresponds to an origin in an eager run."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from workbench.compat.fx import checkpoints, graph_meta
from workbench.compat.runtime.frames import place_of
from workbench.measure.compile_cache import CompileCache
from workbench.measure.non_finite.origins import Origin
from workbench.measure.non_finite.tracer import NonFiniteTracer
from workbench.measure.replay import SubgraphWorkload
from workbench.split.partition import Partition
from workbench.split.subgraphs import Replay
from workbench.state.tensor_store import TensorStore


class _Interpreter(Interpreter):
    def __init__(self, module: GraphModule, tracer: NonFiniteTracer) -> None:
        super().__init__(checkpoints.as_eager(module))
        self._tracer = tracer

    def run_node(self, n: Node) -> Any:
        self._tracer.node = n
        return super().run_node(n)


def node_in_words(origin: Origin, partition: Partition) -> str | None:
    """Names the node and its subgraph. Gives None if the line has nodes, but none can be told to be it.

    A line may have several nodes, and may run several times. So each graph with such a node is replayed, to
    see which node makes the same values.
    """
    place, is_in_a_graph = origin.call.place, False
    for whole in partition.unsplit:
        holders = {
            node.name: subgraph
            for subgraph in partition.subgraphs_of[whole.subgraph]
            for node in subgraph.fx.nodes
            if (place.file, place.line) in _lines_of(node)
        }
        is_in_a_graph |= bool(holders)
        for other in _origins_in(whole) if holders else ():
            if (node := other.call.node) is not None and node.name in holders and _is_same(origin, other):
                return f"node `{node.name}` of {holders[node.name].id}"
    return None if is_in_a_graph else "in no graph"


def _lines_of(node: Node) -> set[tuple[str | None, int | None]]:
    """A checkpoint is one node, which stands for all the lines of its nested graph."""
    nested = [graph_meta.attribute_of(n) for n in node.all_input_nodes if n.op == "get_attr"]
    inner = (n for body in nested if isinstance(body, GraphModule) for n in body.graph.nodes)
    return {place_of(node)[1:]}.union(*map(_lines_of, inner))


def _is_same(origin: Origin, other: Origin) -> bool:
    """A replayed backward pass starts from other gradients, so only the forward values must agree."""
    call = origin.call
    if (origin.given is None, origin.is_mask) != (other.given is None, other.is_mask):
        return False
    if call.backward_of is not None:
        return other.call.backward_of is not None and other.call.operator == call.operator
    return origin.facts == other.facts


def _origins_in(whole: Replay) -> list[Origin]:
    tracer = NonFiniteTracer()
    with contextlib.closing(TensorStore()) as tensor_store, contextlib.closing(CompileCache()) as cache:
        workload = SubgraphWorkload(whole, tensor_store, cache)
        workload.dry_run()
        workload.running(_Interpreter(whole.subgraph.fx.module, tracer).run)(lambda phase: tracer)
    return tracer.origins
