"""Backends that fuse nothing, and put a profiler range around each node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from workbench.compat.fx import checkpoints, regions
from workbench.compat.inductor import compilers, provenance
from workbench.compat.runtime import autograd
from workbench.state.objects import leaves
from workbench.transforms import ranges


def eager_with_ranges(module: GraphModule, example_inputs: Sequence[Any] = ()) -> Callable[..., Any]:
    """A backend that runs the graph eagerly, with a range for each node and for each part of its backward."""
    return _EagerRanges(checkpoints.as_eager(module)).forward


class _EagerRanges(Interpreter):
    @property
    def meta(self) -> dict[str, Any]:
        return self.module.meta  # type: ignore[return-value]

    def forward(self, *inputs: Any) -> Any:
        # Each call gets a new interpreter, because a recomputation runs in the middle of a backward pass.
        return _EagerRanges(self.module).run(*inputs)

    def run_node(self, n: Node) -> Any:
        if n.op == "get_attr" and any(user.target is checkpoints.checkpointed for user in n.users):
            return _EagerRanges(super().run_node(n))
        if not n.op.startswith("call") or regions.changes_state(n):
            return super().run_node(n)
        origin = provenance.name_of(n) or n.name
        name = f"node {ranges.renamed(origin) if origin == n.name else n.name}"
        start = autograd.next_position()
        with ranges.named(name, [origin]):
            result = super().run_node(n)
        tensors = [
            value for _, value in leaves(result, "", into_objects=False) if isinstance(value, torch.Tensor)
        ]
        for step in autograd.nodes_since(tensors, start):
            if autograd.notes_of(step).setdefault("workbench range", n) is n:
                step.register_prehook(lambda gradients: ranges.push(name, [origin], is_autograd_step=True))
                step.register_hook(lambda results, gradients: ranges.pop())
        return result


def aot_eager_with_ranges(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """``aot_eager``, with a range for each ATen node, named after the node that it came from."""

    def interpret(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        return compilers.taking_a_list(_AtenRanges(graph).boxed_run)

    aot_eager = compilers.registered("aot_eager")
    return aot_eager(module, example_inputs, fw_compiler=interpret, bw_compiler=interpret)  # type: ignore[no-any-return]


class _AtenRanges(Interpreter):
    def run_node(self, n: Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        origin = provenance.origin_of(n)
        name = (
            f"node {ranges.renamed(origin) if origin else n.name} ({getattr(n.target, '__name__', n.target)})"
        )
        with ranges.named(name, [origin] if origin else []):
            return super().run_node(n)
