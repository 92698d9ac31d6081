"""Computes fingerprints, which are equal for subgraphs that do the same work on any names and values."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from workbench.compat.fx import checkpoints, graph_meta
from workbench.compat.runtime import subclasses
from workbench.compat.runtime.dispatch import has_strided_data, plain_parts

_ALIGNMENT_BYTES = 16


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def structure(module: GraphModule) -> str:
    """Hashes the operations, their arguments and constants, nested graphs, and which sizes are dynamic."""
    position = {node: index for index, node in enumerate(module.graph.nodes)}

    def argument(value: Any) -> str:
        return f"%{position[value]}" if isinstance(value, Node) else f"{type(value).__name__}:{value!r}"

    return digest(*((n.op, _target(n), map_aggregate((n.args, n.kwargs), argument)) for n in position))


def kinds_of(values: Sequence[Any]) -> list[Any]:
    """Describes all but the sizes of the inputs: types, devices, requires_grad, and which share memory."""
    first_use: dict[int, int] = {}
    kinds: list[Any] = []
    for index, value in enumerate(values):
        if not isinstance(value, Tensor):
            kinds.append(type(value).__name__)
            continue
        requires_grad, value = value.requires_grad, subclasses.unwrap_async_result(value)
        memory = value.untyped_storage() if has_strided_data(value) else value
        sharing = first_use.setdefault(id(value), index), first_use.setdefault(id(memory), index)
        kind = type(value).__name__, value.dtype, value.device, value.layout, requires_grad, sharing
        kinds.append((*kind, subclasses.settings_of(value)) if subclasses.is_wrapper(value) else kind)
    return kinds


def sizes_of(values: Sequence[Any]) -> list[Any]:
    return [_size(subclasses.unwrap_async_result(value)) for value in values]


def _size(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value if isinstance(value, int | float | None) else type(value).__name__
    if subclasses.is_wrapper(value):
        return str(value.shape), sizes_of(plain_parts(value))
    if not has_strided_data(value):
        return str(value.shape) if not value.is_nested else id(value)
    # The offset differs between the blocks of a flat parameter, but only its alignment affects the kernel.
    return (
        tuple(value.shape),
        value.stride(),
        value.storage_offset() * value.element_size() % _ALIGNMENT_BYTES,
    )


def _target(node: Node) -> Any:
    if node.op == "placeholder":
        value = graph_meta.example_value(node)
        sizes = value.shape if isinstance(value, Tensor) else (value,)
        return graph_meta.is_weight(node), [graph_meta.is_open_size(size) for size in sizes]
    if node.op in ("get_attr", "call_module"):
        return _constant(graph_meta.attribute_of(node))
    if isinstance(node.target, str):
        return node.target
    name = f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__qualname__', node.target)}"
    # Two closures of one function have the same name, but may do different things.
    return (name, id(node.target)) if "<" in name else name


def _constant(value: Any) -> Any:
    if isinstance(value, GraphModule):
        policy = checkpoints.policy_of(value)
        return structure(value), policy and id(policy)
    if isinstance(value, Tensor) and has_strided_data(value):
        content = value.detach().reshape(-1).to("cpu", copy=True).contiguous().view(torch.uint8).numpy()
        return kinds_of([value]), _size(value), hashlib.sha256(content.data).hexdigest()
    return id(value)
