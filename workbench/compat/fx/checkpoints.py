"""Handles ``torch.utils.checkpoint`` regions. In Dynamo's graph, each is a node that calls a nested graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from workbench.compat.fx.graph_meta import attribute_of, copy_graph

_higher_order = torch.ops.higher_order
WRITTEN = "workbench_written"
"""In the `meta` of a region that a plan adds: the positions of the inputs that it changes in place."""


def is_region(node: Node) -> bool:
    return node.op == "call_function" and node.target is _higher_order.tag_activation_checkpoint


def regions_of(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if is_region(node)]


def body_of(region: Node) -> GraphModule:
    assert isinstance(region.args[0], Node)
    body: GraphModule = attribute_of(region.args[0])
    return body


def policy_of(body: Any) -> Callable[..., Any] | None:
    """Returns the user's ``context_fn``, which selective checkpointing needs."""
    policy: Callable[..., Any] | None = body.meta.get("_checkpoint_context_fn")
    return policy


def as_eager(module: GraphModule) -> GraphModule:
    """Returns `module`, or a copy of it whose regions call ``checkpoint`` as the user's code did.

    Dynamo's node is meant to be compiled. If it runs uncompiled, it interprets the nested graph under a
    dispatch mode, which is slow. It also recomputes with other random numbers, which gives wrong gradients.
    A ``nested_compile_region`` has no uncompiled backward pass at all, and becomes a plain call.
    """
    if not _replaceable(module):
        return module
    module = copy_graph(module)
    for node in _replaceable(module):
        node.target = checkpointed if is_region(node) else called
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            inner.recompile()
    return module


def _replaceable(module: GraphModule) -> list[Node]:
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    return [node for node in nodes if is_region(node) or node.target is _higher_order.invoke_subgraph]


def called(body: Any, name: str, *inputs: Any) -> Any:
    return body.forward(*inputs)


def checkpointed(body: Any, *inputs: Any, **options: Any) -> Any:
    # As under every compiler, this is never reentrant. A reentrant checkpoint doesn't support autograd.grad.
    options.update(use_reentrant=False, context_fn=policy_of(body) or noop_context_fn)
    if written := [inputs[position] for position in body.meta.get(WRITTEN, ())]:
        options["context_fn"] = functools.partial(changed_once, written)
    # Dynamo passes buffers as inputs too. The region may write to one, as BatchNorm does, and checkpoint
    # refuses that for a tensor among its arguments, unless it is inside a list.
    held = [v if isinstance(v, torch.Tensor) and v.requires_grad else [v] for v in inputs]

    def run(*values: Any) -> Any:
        return body.forward(*(value[0] if isinstance(value, list) else value for value in values))

    return checkpoint(run, *held, **options)


def changed_once(tensors: Sequence[Tensor]) -> tuple[Any, Any]:
    """Returns the contexts for a checkpoint whose code changes `tensors` in place.

    The recomputation sees the values from before the first pass, and its own changes are undone afterwards.
    """
    before = [tensor.detach().clone() for tensor in tensors]

    class Recomputing(contextlib.AbstractContextManager[None]):
        def __enter__(self) -> None:
            self._now = [tensor.detach().clone() for tensor in tensors]
            _assign(tensors, before)

        def __exit__(self, *error: object) -> None:
            _assign(tensors, self._now)

    return contextlib.nullcontext(), Recomputing()


def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value)  # Writing through `data` keeps autograd from counting it as a change.
