"""DistributedDataParallel splits each graph at its gradient buckets before a backend sees it.

The recorder needs the whole graph and the places of the splits, so splitting is deferred until it has a copy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._dynamo.backends.distributed import DDPOptimizer
from torch.fx import GraphModule, Node

from workbench.compat import patches
from workbench.compat.dynamo.tracing import Compiler

_BUCKET = "workbench_bucket"
_deferred: list[DDPOptimizer] = []


@contextlib.contextmanager
def deferring_split() -> Iterator[None]:
    """Gives whole graphs to an observed route's backend, which must pass each to `compile_by_bucket`."""

    def compile_fn(optimizer: DDPOptimizer, graph: GraphModule, examples: Any, **settings: Any) -> Any:
        if not getattr(getattr(optimizer.backend_compile_fn, "route", None), "is_observed", False):
            return patches.original(patches.DDP_COMPILE)(optimizer, graph, examples, **settings)
        _deferred.append(optimizer)
        try:
            return optimizer.backend_compile_fn(graph, examples)
        finally:
            _deferred.clear()

    with patches.replaced(patches.DDP_COMPILE, compile_fn):
        yield


def compile_by_bucket(
    backend: Compiler, graph: GraphModule, examples: Sequence[Any], copy: GraphModule
) -> Callable[..., Any]:
    """Compiles `graph` with `backend`. Under DDP, it splits as DDP would and marks the buckets on `copy`."""
    if not _deferred:
        return backend(graph, examples)
    optimizer, copies = _deferred.pop(), dict(zip(graph.graph.nodes, copy.graph.nodes, strict=True))
    routed, optimizer.backend_compile_fn = optimizer.backend_compile_fn, backend
    try:
        compiled: Callable[..., Any] = patches.original(patches.DDP_COMPILE)(optimizer, graph, list(examples))
    finally:
        optimizer.backend_compile_fn = routed
    for number, bucket in enumerate(optimizer.buckets if len(optimizer.buckets) > 1 else ()):
        for node in bucket.nodes:
            copies[node].meta[_BUCKET] = number + 1, len(optimizer.buckets), bucket.size
    return compiled


def bucket_of(node: Node) -> tuple[int, int, int] | None:
    """Returns the number of the node's bucket (from 1), the number of buckets, and the bucket's bytes."""
    return node.meta.get(_BUCKET)
