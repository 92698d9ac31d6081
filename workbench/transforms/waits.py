"""Removes a graph's waits for collectives that fill its inputs. In a replay, the inputs are already there."""

from __future__ import annotations

from torch.fx import GraphModule, Node

from workbench.compat.fx import graph_meta
from workbench.compat.runtime import subclasses


def without_waits(module: GraphModule) -> GraphModule:
    if not any(map(_waits_for_an_input, module.graph.nodes)):
        return module
    module = graph_meta.copy_graph(module)
    for node in filter(_waits_for_an_input, module.graph.nodes):
        node.target, node.args = "view_as", node.args * 2
    module.recompile()
    return module


def _waits_for_an_input(node: Node) -> bool:
    if node.op != "call_method" or node.target not in ("wait", "trigger_wait"):
        return False
    source = node.all_input_nodes[0]
    return source.op == "placeholder" and subclasses.is_async_result(graph_meta.example_value(source))
