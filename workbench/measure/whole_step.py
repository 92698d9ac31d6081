"""Runs the user's function as a workload: directly for eager, and under Dynamo for every other backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.backends.backend import Backend
from workbench.compat.dynamo import callbacks, routing, tracing
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import provenance
from workbench.dynamo.step import Step
from workbench.measure.compile_cache import CompileCache
from workbench.measure.workload import Compiled, Context, DriftRule, Results, never
from workbench.state.mutations import MutationTracker
from workbench.state.objects import leaves
from workbench.state.residents import Kinds
from workbench.state.step_counters import MovedCounters


class NotRunError(Exception):
    """Something other than the backend's code ran, so the time wouldn't be the backend's."""


class StepWorkload:
    title = "the whole step"
    is_whole_step = True
    to_trace: Sequence[Any] = ()

    def __init__(
        self, step: Step, cache: CompileCache, *, with_history: bool = False, may_drift: DriftRule = never
    ) -> None:
        self.may_drift = may_drift
        self.with_history = with_history
        self.ambient = step.ambient
        self.seeds = step.seeds
        self._step, self._cache = step, cache

    @property
    def mutations(self) -> MutationTracker:
        return self._step.state.mutations

    @property
    def has_backward(self) -> bool:
        return self._step.has_backward

    def dry_run(self, backend: Backend | None = None) -> None:
        if not self._step.has_dry_run:
            try:
                self._step.dry_run(backend.compile if backend else None)
            finally:
                self._step.state.restore()

    def kinds(self) -> Kinds:
        return self._step.state.kinds()

    def compile(self, backend: Backend, context: Context | None = None) -> Compiled:
        if backend.compile is None:
            return _PlainStep(self._step)
        key = self._step, backend, context
        earlier = self._cache.steps.get(key)
        if (
            isinstance(earlier, _RoutedStep)
            and earlier.is_open
            and (earlier.annotates or not self.with_history)
        ):
            return earlier
        if earlier is not None:
            earlier.close()
        compiled = self._cache.steps[key] = _RoutedStep(
            self._step, backend.compile, annotates=self.with_history
        )
        return compiled


class _CompiledStep(Compiled):
    def __init__(self, step: Step) -> None:
        self._step = step

    def recover(self) -> None:
        self._step.recover()


class _PlainStep(_CompiledStep):
    @contextlib.contextmanager
    def execution(self) -> Iterator[_Execution]:
        with callbacks.all_eager(), self._step.from_the_start():
            yield _Execution(self._step, tracing.uncompiled(self._step.fn))


class _RoutedStep(_CompiledStep):
    """Compiles at its first execution, as ``torch.compile`` does."""

    def __init__(self, step: Step, compiler: tracing.Compiler, *, annotates: bool) -> None:
        self.annotates = annotates
        self._graphs: list[GraphModule] = []
        super().__init__(step)
        self._fn = step.under_dynamo()
        self._compiler = compiler
        self._route = routing.Route(self._compile)
        self._backend_error: Exception | None = None
        self._counters = MovedCounters()
        self._graph_calls = 0
        self._executions = 0
        self._settled_traces = 0

    @property
    def is_open(self) -> bool:
        return self._route.is_open

    def _compile(self, module: GraphModule, examples: Sequence[Any], users: tracing.Compiler) -> Any:
        if self.annotates:
            self._graphs.append(graph_meta.copy_graph(provenance.annotate(module)))
        try:
            compiled = self._compiler(module, examples)
        except Exception as error:
            if not tracing.is_retrace_request(error):
                self._backend_error = error
            raise

        def counted(*inputs: Any) -> Any:
            self._graph_calls += 1
            return compiled(*inputs)

        return counted

    @contextlib.contextmanager
    def execution(self) -> Iterator[_Execution]:
        commenting = provenance.commenting([]) if self._executions < 2 else contextlib.nullcontext()
        with commenting, self._route.active(), self._step.from_the_start(self._counters):
            yield _Execution(self._step, self._fn, self._counters)
        self._executions += 1
        # The second call may still compile: that is when Dynamo learns which values vary.
        if self._executions <= 2:
            self._settled_traces = len(self._route.traces)

    def graphs(self) -> list[GraphModule]:
        return self._graphs

    def confirm(self) -> None:
        # Dynamo runs a frame eagerly after some backend errors, and after any error under suppress_errors.
        if self._backend_error is not None:
            raise self._backend_error
        if not self._graph_calls:
            raise NotRunError("Dynamo gave the backend no graph, and the step ran eagerly")
        if len(self._route.traces) > self._settled_traces:
            raise NotRunError("the step keeps recompiling, so it has no steady time to measure")

    def close(self) -> None:
        self._route.close()


class _Execution:
    def __init__(self, step: Step, fn: Callable[..., Any], counters: MovedCounters | None = None) -> None:
        self._step, self._fn, self._counters = step, fn, counters
        self._output: Any = None
        self._loss: Tensor | None = None

    def forward(self) -> None:
        self._output, self._loss = self._step.forward(self._fn)

    def outputs(self) -> Results:
        if self._counters is not None:
            self._counters.copy_to_own()
        return leaves(self._output, "output", into_objects=True)

    def backward(self) -> Callable[[], object]:
        arguments = self._step.backward_arguments(self._output, self._loss)
        return lambda: torch.autograd.backward(*arguments)

    def gradients(self) -> Results:
        names = self._step.leaf_names()
        for leaf in self._step.state.leaves():
            gradient, leaf.grad = leaf.grad, None
            if gradient is not None:
                yield f"the gradient of {names[id(leaf)]}", gradient
