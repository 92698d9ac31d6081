"""Turns consecutive nodes of Dynamo's graph into a region, as if they had been traced in ``checkpoint``."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from workbench.compat.fx import checkpoints, graph_meta
from workbench.compat.fx.uncompiled_regions import BODY, RUNNER, call_checkpoint_in


def add_region(module: GraphModule, nodes: Sequence[Node], is_written: Callable[[Node], bool]) -> None:
    """Moves `nodes` into a region. `is_written` says which of the graph's inputs they may change in place."""
    graph, inside = module.graph, set(nodes)
    used = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    attributes = [node for node in used if node.op == "get_attr"]
    inputs = [node for node in used if node.op != "get_attr"]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]

    inner = Graph()
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta = _meta_of(node, "example_value")
    for node in (*attributes, *nodes):
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in outputs))
    body = GraphModule(module, inner)
    body.meta[RUNNER] = checkpoints.checkpointed
    body.meta[checkpoints.WRITTEN] = [
        position for position, node in enumerate(inputs) if node.op == "placeholder" and is_written(node)
    ]
    name = next(name for n in itertools.count() if not hasattr(module, name := f"{BODY}_{n}"))
    module.add_module(name, body)

    with graph.inserting_before(nodes[-1].next):
        region = graph.call_function(
            torch.ops.higher_order.tag_activation_checkpoint,
            (graph.get_attr(name), *inputs),
            {"use_reentrant": False},
        )
        place = {**_meta_of(nodes[0], "stack_trace"), "nn_module_stack": _shared_modules(nodes)}
        region.meta = {**place, "example_value": tuple(map(graph_meta.example_value, outputs))}
        for position, node in enumerate(outputs):
            item = graph.call_function(operator.getitem, (region, position))
            item.meta = {**place, **_meta_of(node, "example_value")}
            node.replace_all_uses_with(item, delete_user_cb=lambda user: user not in inside)
    for node in (*reversed(nodes), *attributes):
        if not node.users:
            graph.erase_node(node)
    call_checkpoint_in(graph)
    module.recompile()


def _shared_modules(nodes: Sequence[Node]) -> dict[str, Any]:
    first, *others = (node.meta.get("nn_module_stack") or {} for node in nodes)
    return {key: module for key, module in first.items() if all(key in other for other in others)}


def _meta_of(node: Node, *keys: str) -> dict[str, Any]:
    return {key: node.meta[key] for key in keys if key in node.meta}
