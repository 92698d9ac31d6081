"""DistributedDataParallel cuts each graph at its gradient buckets before a backend sees it.

A recorder wants the whole graph and the places of the cuts, so the cutting is put off until it has a copy.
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
_waiting: list[DDPOptimizer] = []


@contextlib.contextmanager
def cutting_later() -> Iterator[None]:
    """A route's backend gets whole graphs, and must pass each to `compile_by_bucket`."""

    def compile_fn(cutter: DDPOptimizer, graph: GraphModule, examples: Any, **settings: Any) -> Any:
        if not getattr(getattr(cutter.backend_compile_fn, "route", None), "is_observed", False):
            return patches.original(patches.DDP_COMPILE)(cutter, graph, examples, **settings)
        _waiting.append(cutter)
        try:
            return cutter.backend_compile_fn(graph, examples)
        finally:
            _waiting.clear()

    with patches.replaced(patches.DDP_COMPILE, compile_fn):
        yield


def compile_by_bucket(
    backend: Compiler, graph: GraphModule, examples: Sequence[Any], copy: GraphModule
) -> Callable[..., Any]:
    """``backend(graph, examples)``, cut as DDP would if it is running. The buckets are marked on `copy`."""
    if not _waiting:
        return backend(graph, examples)
    cutter, copies = _waiting.pop(), dict(zip(graph.graph.nodes, copy.graph.nodes, strict=True))
    routed, cutter.backend_compile_fn = cutter.backend_compile_fn, backend
    try:
        compiled: Callable[..., Any] = patches.original(patches.DDP_COMPILE)(cutter, graph, list(examples))
    finally:
        cutter.backend_compile_fn = routed
    for number, bucket in enumerate(cutter.buckets if len(cutter.buckets) > 1 else ()):
        for node in bucket.nodes:
            copies[node].meta[_BUCKET] = number + 1, len(cutter.buckets), bucket.size
    return compiled


def bucket_of(node: Node) -> tuple[int, int, int] | None:
    """Its number from 1, how many there are, and the bytes of its parameters."""
    return node.meta.get(_BUCKET)
