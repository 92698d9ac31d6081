"""A ``torch.utils.checkpoint`` region as Dynamo gives it: one node that calls a nested graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from workbench.compat.fx.graph_meta import attribute_of, copy_graph


def is_region(node: Node) -> bool:
    return node.op == "call_function" and node.target is torch.ops.higher_order.tag_activation_checkpoint


def regions_of(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if is_region(node)]


def body_of(region: Node) -> GraphModule:
    assert isinstance(region.args[0], Node)
    body: GraphModule = attribute_of(region.args[0])
    return body


def policy_of(body: Any) -> Callable[..., Any] | None:
    """The user's ``context_fn``, which selective checkpointing needs."""
    policy: Callable[..., Any] | None = body.meta.get("_checkpoint_context_fn")
    return policy


def as_eager(module: GraphModule) -> GraphModule:
    """`module`, or a copy of it whose regions call ``checkpoint`` as the user's code did.

    Dynamo's node is made to be compiled. Run as it is, it interprets the nested graph under a dispatch mode,
    which is slow, and recomputes with other random numbers, which gives wrong gradients.
    """
    if not any(regions_of(inner) for inner in module.modules() if isinstance(inner, GraphModule)):
        return module
    module = copy_graph(module)
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            for region in regions_of(inner):
                region.target = checkpointed
            inner.recompile()
    return module


def checkpointed(body: Any, *inputs: Any, **options: Any) -> Any:
    # Always the non-reentrant kind, as under every compiler: the other can't serve autograd.grad.
    options.update(use_reentrant=False, context_fn=policy_of(body) or noop_context_fn)
    return checkpoint(body.forward, *inputs, **options)
