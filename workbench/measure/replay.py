"""Replays a subgraph as a workload: each backend compiles it, and runs it on the recorded inputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule

from workbench.backends import thunder_backends
from workbench.backends.backend import EAGER, Backend
from workbench.compat.dynamo.compile_log import GeneratedCode
from workbench.compat.dynamo.standalone import Standalone, compile_standalone
from workbench.compat.dynamo.tracing import Compiler
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import provenance
from workbench.compat.runtime import subclasses
from workbench.compat.runtime.dispatch import plain_parts, unobserved
from workbench.distributed import lockstep
from workbench.dynamo.gradients import GradientSeeds, dense_values
from workbench.dynamo.step import noting_inputs
from workbench.errors import NotApplicableError
from workbench.measure.compile_cache import CompileCache
from workbench.measure.correctness.changes import named_changes, storage_names
from workbench.measure.workload import Compiled, Context, DriftRule, Results, Runner, never
from workbench.record.memory_history import PARAMETERS
from workbench.split.subgraphs import Replay, Subgraph
from workbench.state.mutations import MutationTracker
from workbench.state.objects import leaves
from workbench.state.residents import Kinds
from workbench.state.tensor_store import TensorStore
from workbench.state.user_state import live_tensors
from workbench.transforms import ranges


class SubgraphWorkload:
    is_whole_step = False
    lacking_results = ()

    def __init__(
        self,
        replay: Replay,
        tensor_store: TensorStore,
        cache: CompileCache,
        to_trace: Sequence[Subgraph] = (),
        *,
        with_history: bool = False,
        equal_module: GraphModule | None = None,
        may_drift: DriftRule = never,
    ) -> None:
        """`equal_module` is compiled in place of the subgraph's own, so that its code is found in `cache`."""
        self.subgraph = subgraph = replay.subgraph
        self.title = subgraph.title
        self.to_trace, self.with_history, self.may_drift = to_trace, with_history, may_drift
        self.module = equal_module or subgraph.fx.module
        if to_trace or with_history:
            self.module = provenance.annotate(graph_meta.copy_graph(self.module))
        self.ambient = subgraph.ambient
        self.has_backward = bool(subgraph.gradient_outputs)
        self.mutations = MutationTracker(tensor_store)
        self.seeds = GradientSeeds()
        self._snapshot = replay.inputs
        self._cache, self._tensor_store = cache, tensor_store
        self._has_dry_run = False
        self.may_wait = lockstep.team() is not None

    def dry_run(self, backend: Backend | None = None) -> None:
        if self._has_dry_run:
            return
        self._inputs, self.mutations = self._snapshot.load(), MutationTracker(self._tensor_store)
        if backend is None or backend.compile is None:
            run, tracking = self.running(self.subgraph.fx.eager), self.mutations.dry_running()
        else:
            compiler, inputs = noting_inputs(backend.compile, self.mutations), self.fresh_inputs()
            with self.ambient.applied():
                run = self.running(compile_standalone(self.module, inputs, compiler).call)
            tracking = self.mutations.dry_running_compiled(live_tensors())
        try:
            with tracking:
                run()
            self._has_dry_run = True
        finally:
            self.mutations.restore()

    def fresh_inputs(self) -> list[Any]:
        if not self._has_dry_run:
            with unobserved():
                return self._inputs.fresh()
        return self._inputs.fresh(self.mutations.writes_to)

    def restore(self) -> None:
        if self._has_dry_run:
            self.mutations.restore()

    def kinds(self) -> Kinds:
        named = zip(self.subgraph.fx.inputs, self.fresh_inputs(), strict=True)
        return {
            id(part.untyped_storage()): (PARAMETERS, graph_meta.input_name(node).rpartition(".")[0] or None)
            for node, value in named
            if graph_meta.is_weight(node)
            for part in plain_parts(value)
        }

    def changed_tensors(self) -> Results:
        return named_changes(self.mutations, self._storage_names)

    @functools.cached_property
    def _storage_names(self) -> dict[int, str]:
        names = map(graph_meta.input_name, self.subgraph.fx.inputs)
        return storage_names(zip(names, self.fresh_inputs(), strict=True))

    def running(self, call: Callable[..., Any]) -> Runner:
        """Makes a runner that calls `call` in place of the graph."""
        return Runner(self, _CompiledSubgraph(self, call, GeneratedCode(), EAGER))

    def compile(self, backend: Backend, context: Context | None = None) -> _CompiledSubgraph:
        if why := backend.settings.why_not_on_subgraphs():
            raise NotApplicableError(why)
        if backend.compile is None:
            return _CompiledSubgraph(self, self.subgraph.fx.eager, GeneratedCode(), backend, context)
        standalone = self.compile_with(backend.compile, backend, context)
        return _CompiledSubgraph(self, standalone.call, standalone.code, backend, context)

    def compile_with(self, compiler: Compiler, backend: Backend, context: Context | None) -> Standalone:
        """Compiles the subgraph. As under Dynamo, code with dynamic sizes is reused while its guards pass."""
        subgraph, inputs = self.subgraph, self.fresh_inputs()
        is_symbolic = any(graph_meta.is_symbolic(node) for node in subgraph.fx.inputs)
        names = tuple(provenance.names_in(self.module))
        key = subgraph.family if is_symbolic else subgraph.fingerprint, backend, id(compiler), context, names
        # Inductor's CUDA graphs keep their memory pool for as long as their code lives.
        is_kept = not backend.cuda_graphs or backend.release is not None
        earlier = self._cache.subgraphs[key] if is_kept else []
        standalone = next((code for code in earlier if not is_symbolic or code.accepts(inputs)), None)
        if standalone is None:
            with self.ambient.applied(), (context or contextlib.nullcontext)():
                standalone = compile_standalone(self.module, inputs, compiler)
            earlier.append(standalone)
        return standalone


class _CompiledSubgraph(Compiled):
    def __init__(
        self,
        workload: SubgraphWorkload,
        call: Callable[..., Any],
        code: GeneratedCode,
        backend: Backend,
        context: Context | None = None,
    ) -> None:
        self._workload = workload
        self._call = call
        self._code = code
        self._backend = backend
        self._context = context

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

    def with_call_ranges(self) -> contextlib.AbstractContextManager[object]:
        return provenance.with_call_ranges(self._code.modules, ranges.push_call, ranges.pop)

    @contextlib.contextmanager
    def with_ranges(self) -> Iterator[Compiled]:
        if self._backend.with_node_ranges is not None:
            call = self._workload.compile_with(
                self._backend.with_node_ranges, self._backend, self._context
            ).call
        else:
            call = thunder_backends.with_symbol_ranges(self._call)
        ranged = _CompiledSubgraph(self._workload, call, self._code, self._backend, self._context)
        with self.with_call_ranges():
            yield self if call is self._call else ranged


class _Execution:
    def __init__(self, workload: SubgraphWorkload, call: Callable[..., Any]) -> None:
        self._workload = workload
        self._call = call
        self._inputs = workload.fresh_inputs()
        self._outputs: Sequence[Any] = ()
        self._gradients: list[Tensor | None] = []
        named = zip(workload.subgraph.fx.inputs, self._inputs, strict=True)
        differentiable = {
            graph_meta.input_name(node): value
            for node, value in (named if workload.has_backward else ())
            if isinstance(value, Tensor) and value.requires_grad
        }
        # Take the gradient edges now, because a tensor that the graph writes to gets a new autograd history.
        self._edges = {name: [get_gradient_edge(value)] for name, value in differentiable.items()}
        self._leaves = {name: value for name, value in differentiable.items() if value.is_leaf}

    def forward(self) -> None:
        self._outputs = self._call(*self._inputs)
        if self._workload.may_wait:
            for output in self._outputs:
                subclasses.awaited(output)

    def returned(self) -> Any:
        return self._outputs

    def outputs(self) -> Results:
        return leaves(self._outputs, "output", into_objects=False)

    def backward(self) -> Callable[[], object]:
        roots = [dense_values(self._outputs[index]) for index in self._workload.subgraph.gradient_outputs]
        # An assignment to a leaf's `data`, as by Module.to(), gives the operators after it a new edge.
        for name, leaf in self._leaves.items():
            if leaf.requires_grad and (edge := get_gradient_edge(leaf)).node is not self._edges[name][0].node:
                self._edges[name].append(edge)
        seeds, edges = self._workload.seeds.matching(roots), list(itertools.chain(*self._edges.values()))
        return lambda: self._gradients.extend(torch.autograd.grad(roots, edges, seeds, allow_unused=True))

    def gradients(self) -> Results:
        for name, edges in self._edges.items():
            parts = [part for part in self._gradients[: len(edges)] if part is not None]
            del self._gradients[: len(edges)]
            if parts:
                yield f"the gradient of {name}", functools.reduce(torch.add, parts)
