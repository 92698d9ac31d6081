"""Runs the user's function as a workload: directly for eager, and under Dynamo for every other backend."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.analysis.speedup.attribution import COMPILED_CALL, GRAPH_CALL
from workbench.backends.backend import Backend
from workbench.compat.dynamo import callbacks, routing, tracing
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import compilers, provenance
from workbench.compat.runtime.dispatch import storages_in
from workbench.dynamo.step import Step
from workbench.errors import describe
from workbench.measure.compile_cache import CompileCache
from workbench.measure.correctness.changes import named_changes, storage_names
from workbench.measure.correctness.counterparts import Names, known_names
from workbench.measure.workload import (
    Compiled,
    Context,
    DriftRule,
    Fallback,
    Results,
    never,
)
from workbench.state.mutations import MutationTracker
from workbench.state.objects import leaves
from workbench.state.residents import Kinds
from workbench.state.step_counters import MovedCounters
from workbench.transforms import ranges


class NotRunError(Exception):
    """Something other than the backend's code ran, so the time wouldn't be the backend's."""


class StepWorkload:
    title = "the whole step"
    is_whole_step = True
    to_trace: Sequence[Any] = ()

    def __init__(
        self,
        step: Step,
        cache: CompileCache,
        *,
        with_history: bool = False,
        is_traced: bool = False,
        may_drift: DriftRule = never,
        names: Names | None = None,
        job: Hashable = None,
    ) -> None:
        """`names` is needed if the results are to be compared with those of another step.

        Steps with the same `job` share their compiled code, as the calls of a real job do.
        """
        self._job = job or step
        self.may_drift = may_drift
        self.with_history = with_history
        self._annotates = with_history or is_traced
        self.ambient = step.ambient
        self.seeds = step.seeds
        self.step, self._cache, self._names = step, cache, names

    @property
    def mutations(self) -> MutationTracker:
        return self.step.state.mutations

    @property
    def has_backward(self) -> bool:
        return self.step.has_backward

    @property
    def lacking_results(self) -> Collection[str]:
        return self._names.lacking if self._names else ()

    def dry_run(self, backend: Backend | None = None) -> None:
        if not self.step.has_dry_run:
            try:
                self.step.dry_run(backend.compile if backend else None)
            finally:
                self.step.state.restore()

    def kinds(self) -> Kinds:
        return self.step.state.kinds()

    def changed_tensors(self) -> Results:
        if self._names:
            return self._names.changed.items()
        return named_changes(self.mutations, self._storage_names)

    @functools.cached_property
    def _storage_names(self) -> dict[int, str]:
        known = known_names(self.step)
        return storage_names((known[id(t)], t) for t in self.mutations.existing_tensors() if id(t) in known)

    def compile(self, backend: Backend, context: Context | None = None) -> Compiled:
        if backend.compile is None:
            return _PlainStep(self.step, self._names)
        key = self._job, backend, context
        earlier = self._cache.steps.get(key)
        if (
            isinstance(earlier, _RoutedStep)
            and earlier.is_open
            and (earlier.annotates or not self._annotates)
        ):
            return earlier.running(self.step)
        if earlier is not None:
            earlier.close()
        compiled = self._cache.steps[key] = _RoutedStep(
            self.step, self._names, backend.compile, annotates=self._annotates
        )
        return compiled


class _CompiledStep(Compiled):
    def __init__(self, step: Step, names: Names | None) -> None:
        self._step, self._names = step, names

    def recover(self) -> None:
        self._step.recover()


class _PlainStep(_CompiledStep):
    @contextlib.contextmanager
    def execution(self) -> Iterator[_Execution]:
        with callbacks.all_eager(), self._step.from_the_start():
            yield _Execution(self._step, self._names, tracing.uncompiled(self._step.fn))


class _RoutedStep(_CompiledStep):
    """Compiles at its first execution, as ``torch.compile`` does."""

    marks_graphs = True

    def __init__(
        self, step: Step, names: Names | None, compiler: tracing.Compiler, *, annotates: bool
    ) -> None:
        self.annotates = annotates
        self._graphs: list[GraphModule] = []
        self._modules: list[ModuleType] = []
        super().__init__(step, names)
        self._is_as_written = compiler is tracing.as_written
        self._compiler = compiler
        self._route = routing.Route(self._compile)
        self._backend_error: Exception | None = None
        self._fallbacks: list[Fallback] = []
        self._graph_calls = 0
        self._has_ranges = False
        self._start_on(step)

    def _start_on(self, step: Step) -> None:
        self._step, self._counters = step, MovedCounters()
        self._fn = step.fn if self._is_as_written else step.under_dynamo()
        self._executions = self._settled_traces = 0

    def running(self, step: Step) -> _RoutedStep:
        if step is not self._step:
            self._start_on(step)
        return self

    @property
    def is_open(self) -> bool:
        return self._route.is_open

    def _compile(self, module: GraphModule, examples: Sequence[Any], users: tracing.Compiler) -> Any:
        if self.annotates:
            self._graphs.append(graph_meta.copy_graph(provenance.annotate(module)))
        try:
            compiled = (users if self._is_as_written else self._compiler)(module, examples)
        except Exception as error:
            if tracing.is_survived(error) and (frame := self._route.tracing) is not None:
                self._fallbacks.append(Fallback(frame.source, describe(error)))
            elif not tracing.is_retrace_request(error):
                self._backend_error = error
            raise

        def counted(*inputs: Any) -> Any:
            self._graph_calls += 1
            return _in_range(GRAPH_CALL, compiled, *inputs) if self._has_ranges else compiled(*inputs)

        return counted

    @contextlib.contextmanager
    def execution(self) -> Iterator[_Execution]:
        commenting = (
            provenance.commenting(self._modules) if self._executions < 2 else contextlib.nullcontext()
        )
        with commenting, self._route.active(), self._step.from_the_start(self._counters):
            fn = functools.partial(_in_range, COMPILED_CALL, self._fn) if self._has_ranges else self._fn
            yield _Execution(self._step, self._names, fn, self._counters)
        self._executions += 1
        # The second call may still compile: that is when Dynamo learns which values vary.
        if self._executions <= 2:
            self._settled_traces = len(self._route.traces)

    def graphs(self) -> list[GraphModule]:
        return self._graphs

    @contextlib.contextmanager
    def with_ranges(self) -> Iterator[Compiled]:
        with provenance.with_call_ranges(self._modules, ranges.push_call, ranges.pop):
            yield self

    @contextlib.contextmanager
    def with_call_ranges(self) -> Iterator[None]:
        self._has_ranges = True
        try:
            with self.with_ranges():
                yield
        finally:
            self._has_ranges = False

    def constants_bytes(self) -> int:
        mutations = self._step.state.mutations
        return sum(
            compilers.constant_bytes(constant)
            for constant in compilers.frozen_constants(self._modules)
            if not any(map(mutations.has_read, storages_in(constant)))
        )

    def fallbacks(self) -> list[Fallback]:
        return list(dict.fromkeys(self._fallbacks))

    def confirm(self) -> None:
        # Under suppress_errors, Dynamo runs a frame eagerly after any error of the backend.
        if self._backend_error is not None:
            raise self._backend_error
        if not self._graph_calls and not self._is_as_written:
            why = "".join(f": {fallback.error}" for fallback in self._fallbacks[:1])
            what = "the backend compiled no graph" if why else "Dynamo gave the backend no graph"
            raise NotRunError(f"{what}, and the step ran eagerly{why}")
        if len(self._route.traces) > self._settled_traces:
            raise NotRunError("the step keeps recompiling, so it has no steady time to measure")

    def close(self) -> None:
        self._route.close()
        self._modules.clear()


def _in_range(name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    ranges.push(name)
    try:
        return fn(*args, **kwargs)
    finally:
        ranges.pop()


class _Execution:
    def __init__(
        self, step: Step, names: Names | None, fn: Callable[..., Any], counters: MovedCounters | None = None
    ) -> None:
        self._step, self._names, self._fn, self._counters = step, names, fn, counters
        self._output: Any = None
        self._loss: Tensor | None = None

    def forward(self) -> None:
        self._output, self._loss = self._step.forward(self._fn)

    def returned(self) -> Any:
        return self._output

    def outputs(self) -> Results:
        if self._counters is not None:
            self._counters.copy_to_own()
        # Two different functions can also disagree in what torch doesn't compute.
        also = (np.ndarray, np.generic, str) if self._names else ()
        return leaves(self._output, "output", into_objects=True, also=also)

    def backward(self) -> Callable[[], object]:
        arguments = self._step.backward_arguments(self._output, self._loss)
        return lambda: torch.autograd.backward(*arguments)

    def gradients(self) -> Results:
        if self._names is not None:
            names = self._names.gradients
        else:
            names = {key: f"the gradient of {name}" for key, name in self._step.leaf_names().items()}
        for leaf in self._step.state.leaves():
            gradient, leaf.grad = leaf.grad, None
            if gradient is not None and id(leaf) in names:
                yield names[id(leaf)], gradient
