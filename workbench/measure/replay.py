"""A subgraph as a workload: its recorded inputs, given to each backend's version of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule

from workbench.analysis.history import PARAMETERS
from workbench.backends import thunder_backends
from workbench.backends.backend import Backend
from workbench.compat import graph_meta, provenance, subclasses
from workbench.compat.dispatch import plain_parts, unobserved
from workbench.compat.standalone import Standalone, compile_standalone
from workbench.compat.trace_log import GeneratedCode
from workbench.compat.tracing import Compiler
from workbench.dynamo.gradients import GradientSeeds
from workbench.measure.workload import Compiled, Results, Runner
from workbench.ranks import lockstep
from workbench.split.subgraphs import Replay, Subgraph
from workbench.state.footprint import Footprint
from workbench.state.objects import leaves
from workbench.state.residents import Kinds
from workbench.state.vault import Vault
from workbench.transforms import ranges

SymbolicCache = dict[tuple[str, Backend, int, object], list[Standalone]]
"""Compiled graphs with open sizes, by family and backend: like Dynamo, we compile once for many sizes."""


class SubgraphWorkload:
    as_one = False

    def __init__(
        self,
        replay: Replay,
        vault: Vault,
        cache: SymbolicCache,
        to_trace: Sequence[Subgraph] = (),
        *,
        with_history: bool = False,
    ) -> None:
        self.subgraph = subgraph = replay.subgraph
        self.title = subgraph.title
        self.to_trace, self.with_history = to_trace, with_history
        self.module = subgraph.piece.module
        if to_trace or with_history:
            self.module = provenance.annotate(graph_meta.copy_graph(self.module))
        self.ambient = subgraph.ambient
        self.has_backward = bool(subgraph.gradient_outputs)
        self.footprint = Footprint(vault)
        self.seeds = GradientSeeds()
        self._snapshot = replay.inputs
        self._cache = cache
        self._surveyed = False
        self.may_wait = lockstep.team() is not None

    def survey(self) -> None:
        if self._surveyed:
            return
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

    def kinds(self) -> Kinds:
        named = zip(self.subgraph.piece.inputs, self.fresh_inputs(), strict=True)
        return {
            id(part.untyped_storage()): (PARAMETERS, graph_meta.input_name(node).rpartition(".")[0] or None)
            for node, value in named
            if graph_meta.is_weight(node)
            for part in plain_parts(value)
        }

    def running(self, call: Callable[..., Any]) -> Runner:
        """With `call` in place of the graph."""
        return Runner(self, _CompiledSubgraph(self, call, GeneratedCode(), Backend(None)))

    def compile(self, backend: Backend) -> _CompiledSubgraph:
        if backend.compile is None:
            return _CompiledSubgraph(self, self.subgraph.piece.eager, GeneratedCode(), backend)
        standalone = self.compile_with(backend.compile, backend)
        return _CompiledSubgraph(self, standalone.call, standalone.code, backend)

    def compile_with(self, compiler: Compiler, backend: Backend) -> Standalone:
        piece, inputs = self.subgraph.piece, self.fresh_inputs()
        is_symbolic = any(graph_meta.is_symbolic(node) for node in piece.inputs)
        names = tuple(provenance.names_in(self.module))
        key = self.subgraph.family, backend, id(compiler), names
        earlier = self._cache.setdefault(key, []) if is_symbolic else []
        standalone = next((candidate for candidate in earlier if candidate.accepts(inputs)), None)
        if standalone is None:
            with self.ambient.applied():
                standalone = compile_standalone(self.module, inputs, compiler)
            earlier.append(standalone)
        return standalone


class _CompiledSubgraph(Compiled):
    def __init__(
        self, workload: SubgraphWorkload, call: Callable[..., Any], code: GeneratedCode, backend: Backend
    ) -> None:
        self._workload = workload
        self._call = call
        self._code = code
        self._backend = backend

    @contextlib.contextmanager
    def execution(self) -> Iterator[_Execution]:
        try:
            yield _Execution(self._workload, self._call)
        finally:
            self._workload.restore()

    def first_call(self) -> contextlib.AbstractContextManager[object]:
        return self._code.listening()

    def graphs(self) -> list[GraphModule]:
        return [self._workload.module]

    def code(self) -> str | None:
        traces = thunder_backends.traces_of(self._call)
        return "\n\n".join(filter(None, [traces, self._code.text(rewritten=traces is None)])) or None

    @contextlib.contextmanager
    def with_ranges(self) -> Iterator[Compiled]:
        if self._backend.with_node_ranges is not None:
            call = self._workload.compile_with(self._backend.with_node_ranges, self._backend).call
        else:
            call = thunder_backends.with_symbol_ranges(self._call)
        twin = _CompiledSubgraph(self._workload, call, self._code, self._backend)
        with provenance.with_call_ranges(self._code.modules, ranges.push_call, ranges.pop):
            yield self if call is self._call else twin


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
        if self._workload.may_wait:
            for output in self._outputs:
                subclasses.arrived(output)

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
