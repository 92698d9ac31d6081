"""A subgraph as a workload: its recorded inputs, given to each backend's version of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from workbench.backends.backend import Backend
from workbench.compat import graph_meta
from workbench.compat.dispatch import unobserved
from workbench.compat.standalone import Standalone, compile_standalone
from workbench.compat.trace_log import GeneratedCode
from workbench.dynamo.gradients import GradientSeeds
from workbench.measure.workload import Compiled, Results, Runner
from workbench.split.subgraphs import Replay
from workbench.state.footprint import Footprint
from workbench.state.objects import leaves
from workbench.state.vault import Vault

SymbolicCache = dict[tuple[str, Backend], list[Standalone]]
"""Compiled graphs with open sizes, by family and backend: like Dynamo, we compile once for many sizes."""


class SubgraphWorkload:
    as_one = False

    def __init__(self, replay: Replay, vault: Vault, cache: SymbolicCache) -> None:
        self.subgraph = subgraph = replay.subgraph
        self.title = f"{subgraph.id} ({subgraph.piece.label})"
        self.ambient = subgraph.ambient
        self.has_backward = bool(subgraph.gradient_outputs)
        self.footprint = Footprint(vault)
        self.seeds = GradientSeeds()
        self._snapshot = replay.inputs
        self._cache = cache
        self._surveyed = False

    def survey(self) -> None:
        self._inputs = self._snapshot.load()
        try:
            with self.footprint.surveying():
                Runner(self, self.compile(Backend(None)))()
        finally:
            self._surveyed = True
            self.footprint.restore()

    def fresh_inputs(self) -> list[Any]:
        if not self._surveyed:
            with unobserved():
                return self._inputs.fresh()
        return self._inputs.fresh(self.footprint.writes_to)

    def restore(self) -> None:
        if self._surveyed:
            self.footprint.restore()

    def compile(self, backend: Backend) -> _CompiledSubgraph:
        module = self.subgraph.piece.module
        if backend.compile is None:
            return _CompiledSubgraph(self, module.forward, GeneratedCode())
        inputs = self.fresh_inputs()
        is_symbolic = any(graph_meta.is_symbolic(node) for node in self.subgraph.piece.inputs)
        earlier = self._cache.setdefault((self.subgraph.family, backend), []) if is_symbolic else []
        standalone = next((candidate for candidate in earlier if candidate.accepts(inputs)), None)
        if standalone is None:
            with self.ambient.applied():
                standalone = compile_standalone(module, inputs, backend.compile)
            earlier.append(standalone)
        return _CompiledSubgraph(self, standalone.call, standalone.code)


class _CompiledSubgraph(Compiled):
    def __init__(self, workload: SubgraphWorkload, call: Callable[..., Any], code: GeneratedCode) -> None:
        self._workload = workload
        self._call = call
        self._code = code

    @contextlib.contextmanager
    def execution(self) -> Iterator[_Execution]:
        try:
            yield _Execution(self._workload, self._call)
        finally:
            self._workload.restore()

    def first_call(self) -> contextlib.AbstractContextManager[object]:
        return self._code.listening()

    def code(self) -> str | None:
        return self._code.text()


class _Execution:
    def __init__(self, workload: SubgraphWorkload, call: Callable[..., Any]) -> None:
        self._workload = workload
        self._call = call
        self._inputs = workload.fresh_inputs()
        self._outputs: Sequence[Any] = ()
        self._gradients: list[Tensor | None] = []
        named = zip(workload.subgraph.piece.inputs, self._inputs, strict=True)
        # Edges, taken now: a tensor that the graph writes to has another history afterwards.
        self._edges = {
            graph_meta.input_name(node): get_gradient_edge(value)
            for node, value in (named if workload.has_backward else ())
            if isinstance(value, Tensor) and value.requires_grad
        }

    def forward(self) -> None:
        self._outputs = self._call(*self._inputs)

    def outputs(self) -> Results:
        return leaves(self._outputs, "output", into_objects=False)

    def backward(self) -> Callable[[], object]:
        roots = [self._outputs[index] for index in self._workload.subgraph.gradient_outputs]
        seeds, edges = self._workload.seeds.matching(roots), list(self._edges.values())
        return lambda: self._gradients.extend(torch.autograd.grad(roots, edges, seeds, allow_unused=True))

    def gradients(self) -> Results:
        for name in list(self._edges)[: len(self._gradients)]:
            if (gradient := self._gradients.pop(0)) is not None:
                yield f"the gradient of {name}", gradient
