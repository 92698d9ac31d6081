"""Removes the checkpointing from a graph, so that the memory which it saves can be measured."""

from __future__ import annotations

from torch.fx import GraphModule, Node, map_arg

from workbench.compat.fx.checkpoints import body_of, regions_of
from workbench.compat.fx.graph_meta import attribute_of, copy_graph


def without_checkpoints(module: GraphModule) -> GraphModule:
    """Returns a copy in which the nodes of each checkpointed region are inlined."""
    module = copy_graph(module)
    while regions := regions_of(module):
        _inline(module, regions[0])
    module.delete_all_unused_submodules()
    module.recompile()
    return module


def _inline(module: GraphModule, region: Node) -> None:
    graph, body = module.graph, body_of(region).graph
    reference, *arguments = region.args
    copies = dict(zip(body.find_nodes(op="placeholder"), arguments, strict=True))
    with graph.inserting_before(region):
        for node in body.nodes:
            if node.op == "get_attr":
                name = f"{region.name}_{node.name}"
                setattr(module, name, attribute_of(node))
                copies[node] = graph.get_attr(name)
            elif node.op.startswith("call"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
    results = map_arg(body.find_nodes(op="output")[0].args[0], copies.__getitem__)
    for item in list(region.users):  # Dynamo always unpacks a region's results, so each user is a getitem.
        item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(region)
    if isinstance(reference, Node) and not reference.users:
        graph.erase_node(reference)
