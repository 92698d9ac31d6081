"""Records each graph that Dynamo makes, and the real inputs of its calls."""

from __future__ import annotations

import contextlib
import dataclasses
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from workbench.compat.distributed import ddp
from workbench.compat.dynamo import routing, tracing
from workbench.compat.fx import graph_meta
from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import has_strided_data, unobserved
from workbench.diagnostics import source_lines
from workbench.diagnostics.frame_callers import callers_in_step
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.source_lines import SourceLine
from workbench.dynamo import compile_report, gradients
from workbench.dynamo.captured import Capture, CapturedGraph, Compiles, GraphUse
from workbench.dynamo.compile_observer import CompileObserver
from workbench.record.schema import Finding
from workbench.state.ambient import Ambient
from workbench.state.layout import Layout
from workbench.state.output_capture import OutputCapture
from workbench.state.snapshot import Snapshot
from workbench.state.tensor_store import TensorStore

BorrowRule = Callable[[Tensor, bool], bool]
"""Takes an input and whether it is a weight, and returns whether to use its memory without a copy.

That is safe if its values will be the same when it is replayed.
"""


class GraphRecorder:
    """Compiled code runs without the user's backend: as it was traced, unless there is a `compiler`."""

    def __init__(
        self,
        tensor_store: TensorStore,
        output_capture: OutputCapture,
        borrow: BorrowRule,
        compiler: tracing.Compiler | None = None,
    ) -> None:
        self._compiler = compiler or tracing.as_traced
        self.tensor_store = tensor_store
        self.borrow = borrow
        self.graphs: list[CapturedGraph] = []
        self.observer = CompileObserver(output_capture)
        self.on_traced: Callable[[GraphModule, Sequence[Any]], None] = lambda module, examples: None
        """Is called with each graph as a backend would be."""
        self.calls = self.calls_at_once = 1
        self._callers: Sequence[SourceLine] = ()
        self._dynamo_is_off = tracing.why_dynamo_is_off()
        self._route = routing.Route(self._compile, self.observer)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        announce = autograd.around_backward(lambda roots, _: gradients.trace_backward(roots))
        with (
            contextlib.closing(self._route),
            self._route.active(),
            announce,
            ddp.deferring_split(),
            self.observer.following(self._route.traces),
        ):
            yield

    @contextlib.contextmanager
    def standing_for(
        self, calls: int, callers: Sequence[SourceLine] = (), at_once: int = 1
    ) -> Iterator[None]:
        """Encloses a run that counts as `calls` calls, of which `at_once` came before one backward pass."""
        self.calls, self._callers, self.calls_at_once = calls, callers, max(at_once, 1)
        with self.observer.counting(calls, callers):
            yield

    def _compile(self, module: GraphModule, examples: Sequence[Any], users: tracing.Compiler) -> Any:
        trace = self._route.tracing
        assert trace is not None
        with self.observer.excluding_own_work(trace, module):
            # Copy it first, because a backend may rewrite the graph that it is given.
            copy = graph_meta.copy_graph(module)
            self.on_traced(module, examples)
            source = _source_of(copy, trace)
            # For a built-in layer that is called directly, the line that called it is more useful.
            is_built_in = source_lines.is_torch_file(source.file)
            if is_built_in:
                source = _calling_line(self._callers) or source
                graph_meta.fill_in_source(copy, source)
        run = ddp.compile_by_bucket(self._compiler, module, examples, copy)
        own_backend = users if trace.is_users else None
        return _RecordedGraph(self, trace, copy, source, run, own_backend, is_built_in=is_built_in)

    @property
    def frame_count(self) -> int:
        return len(self._route.traces)

    @property
    def job_callers(self) -> Sequence[SourceLine]:
        """The lines that led to the real call for which the current run stands."""
        return self._callers

    def result(self, when_nothing_ran: str, job: Compiles | None = None) -> Capture:
        """`job` has the real compiles, if the runs were replays of a job's samples."""
        capture = compile_report.report(self.graphs, self.observer.traced(of_samples=job is not None), job)
        if not self.graphs:
            cause = when_nothing_ran
            fix = "Profile code that runs tensor operations which torch.compile can trace."
            if self._dynamo_is_off:
                cause, fix = f"Dynamo is switched off: {self._dynamo_is_off}", "Switch Dynamo on."
            elif any(finding.code == "dynamo-error" for finding in capture.findings):
                cause, fix = "compiling failed before the first graph", "Fix that failure first."
            elif capture.breaks and all(row.cause in ("ddp", "fsdp") for row in capture.breaks):
                cause = "under DDP or FSDP, Dynamo skips checkpoints and directly called built-in layers"
                fix = (
                    "Call the layers from a module of your own, and put checkpoints inside the FSDP wrappers."
                )
            elif capture.breaks:
                cause = "graph breaks left no tensor operation for Dynamo to compile"
                fix = "Fix the graph breaks, starting with any that makes Dynamo skip a function."
            capture.findings.append(Finding("no-graphs", "error", f"No graph was captured: {cause}.", fix))
        return capture


class _RecordedGraph:
    """Wraps a compiled graph and records its calls.

    It is added to the capture only at its first call, because Dynamo discards some graphs without running
    them.
    """

    def __init__(
        self,
        recorder: GraphRecorder,
        trace: FrameTrace,
        module: GraphModule,
        source: SourceLine,
        run: Any,
        own_backend: tracing.Compiler | None,
        *,
        is_built_in: bool,
    ) -> None:
        self._recorder = recorder
        self._trace = trace
        self._module = module
        self._source = source
        self._job_callers = recorder.job_callers
        self._source, self._is_built_in = source, is_built_in
        self._run, self._own_backend = run, own_backend
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._varying = [i for i, node in enumerate(self._placeholders) if graph_meta.is_symbolic(node)]
        self._uses: dict[tuple[Any, ...], GraphUse] = {}
        self._graph: CapturedGraph | None = None

    def __call__(self, *inputs: Any) -> Any:
        observer = self._recorder.observer
        observer.clock.start_graph()
        try:
            return self._run(*inputs) if observer.is_repeating else self._record(inputs)
        finally:
            observer.clock.resume()

    def _record(self, inputs: Sequence[Any]) -> Any:
        shapes = tuple(_shape_of(inputs[position]) for position in self._varying)
        if shapes not in self._uses:
            with unobserved():
                self._add_use(shapes, inputs)
        use = self._uses[shapes]
        use.calls += self._recorder.calls
        use.gradients.waiting += self._recorder.calls_at_once - 1
        start = autograd.next_position()
        outputs = self._run(*inputs)
        gradients.mark_outputs(outputs, start, use.gradients)
        return outputs

    def _add_use(self, shapes: tuple[Any, ...], inputs: Sequence[Any]) -> None:
        recorder, named = self._recorder, list(zip(self._placeholders, inputs, strict=True))
        weights = {id(value) for node, value in named if graph_meta.is_weight(node)}
        snapshot = Snapshot(
            inputs, recorder.tensor_store, lambda tensor: recorder.borrow(tensor, id(tensor) in weights)
        )
        floats = tuple(
            (node.name, float(value)) for node, value in named if graph_meta.is_wrapped_float(node)
        )
        if self._graph is None:
            callers = callers_in_step(self._trace, self._job_callers)
            if self._is_built_in and (name := self._trace.naming.function):  # known only after compiling
                self._source = dataclasses.replace(self._source, function=name)
            self._graph = CapturedGraph(
                f"g{len(recorder.graphs)}", self._module, self._source, [], self._own_backend, callers
            )
            recorder.graphs.append(self._graph)
            recorder.observer.graph_ids[self._trace] = self._graph.id
        elements = sum(v.numel() for v in inputs if isinstance(v, Tensor) and id(v) not in weights)
        self._uses[shapes] = GraphUse(snapshot, Ambient.current(), floats, elements)
        self._graph.uses.append(self._uses[shapes])


def _shape_of(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.shape, Layout.of(value).strides) if has_strided_data(value) else value.shape


def _source_of(module: GraphModule, trace: FrameTrace) -> SourceLine:
    """Finds the line where the graph starts, skipping any wrappers that a library put around the function."""
    computing = (node for node in module.graph.nodes if node.op.startswith("call"))
    stacks = [stack for node in computing if (stack := graph_meta.source_stack(node))]
    start = trace.source
    for depth, start in enumerate(stacks[0] if stacks else ()):
        only_passes_on = all(len(stack) > depth + 1 and stack[depth] == start for stack in stacks)
        if not (only_passes_on and _is_library(start.file)):
            break
    return start


def _calling_line(callers: Sequence[SourceLine]) -> SourceLine | None:
    if not callers:
        return source_lines.calling_line()
    return source_lines.innermost([*callers, *source_lines.inside_the_replay(source_lines.current_stack())])


def _is_library(file: str) -> bool:
    return any(Path(file).is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "stdlib"))
