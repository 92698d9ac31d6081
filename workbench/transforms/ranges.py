"""Named ranges that Nsight (through NVTX) and torch.profiler both see, and graphs that open one per node."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from workbench.compat import autograd, checkpoints, compilers, graph_meta, regions
from workbench.state.objects import leaves

_open: list[Any] = []


@functools.cache
def _nvtx() -> tuple[Callable[[str], object], Callable[[], object]]:
    try:
        import nvtx
    except ImportError:
        if torch.version.cuda is None:
            return lambda name: None, lambda: None
        return torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop
    return nvtx.push_range, nvtx.pop_range


def _push(name: str) -> None:
    _nvtx()[0](name)
    _open.append(torch.profiler.record_function(name).__enter__())


def push(name: str) -> None:
    """Opens a range inside another. Outside any, as when ranged code is warmed up, it does nothing."""
    if _open:
        _push(name)


def pop() -> None:
    if _open:
        _open.pop().__exit__(None, None, None)
        _nvtx()[1]()


@contextlib.contextmanager
def named(name: str, *, outermost: bool = False) -> Iterator[None]:
    """A range. It also closes any that an error has left open inside it."""
    depth = len(_open)
    (_push if outermost else push)(name)
    try:
        yield
    finally:
        while len(_open) > depth:
            pop()


def eager_with_ranges(module: GraphModule, example_inputs: Sequence[Any] = ()) -> Callable[..., Any]:
    """A backend that runs the graph eagerly, with a range for each node and for each part of its backward."""
    return _EagerRanges(checkpoints.as_eager(module)).forward


class _EagerRanges(Interpreter):
    @property
    def meta(self) -> dict[str, Any]:
        return self.module.meta  # type: ignore[return-value]

    def forward(self, *inputs: Any) -> Any:
        # A new one for each call, because a recomputation runs in the middle of a backward pass.
        return _EagerRanges(self.module).run(*inputs)

    def run_node(self, n: Node) -> Any:
        if n.op == "get_attr" and any(user.target is checkpoints.checkpointed for user in n.users):
            return _EagerRanges(super().run_node(n))
        if not n.op.startswith("call") or regions.changes_state(n):
            return super().run_node(n)
        start = autograd.next_position()
        with named(f"node {n.name}"):
            result = super().run_node(n)
        tensors = [
            value for _, value in leaves(result, "", into_objects=False) if isinstance(value, torch.Tensor)
        ]
        for step in autograd.nodes_since(tensors, start):
            if autograd.notes_of(step).setdefault("workbench range", n) is n:
                step.register_prehook(lambda gradients: push(f"node {n.name}"))
                step.register_hook(lambda results, gradients: pop())
        return result


def aot_eager_with_ranges(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """``aot_eager``, with a range for each ATen node, named after the node that it came from."""
    origins: dict[int, str] = {}

    def interpret(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        names = {
            node: graph_meta.origin_of(node, origins)
            for node in graph.graph.nodes
            if node.op == "call_function"
        }
        return compilers.taking_a_list(_AtenRanges(graph, names).boxed_run)

    aot_eager = compilers.registered("aot_eager")
    return aot_eager(module, example_inputs, fw_compiler=interpret, bw_compiler=interpret)  # type: ignore[no-any-return]


class _AtenRanges(Interpreter):
    def __init__(self, module: GraphModule, origins: dict[Node, str | None]) -> None:
        super().__init__(module)
        self._origins = origins

    def run_node(self, n: Node) -> Any:
        if n not in self._origins:
            return super().run_node(n)
        with named(f"node {self._origins[n] or n.name} ({getattr(n.target, '__name__', n.target)})"):
            return super().run_node(n)
