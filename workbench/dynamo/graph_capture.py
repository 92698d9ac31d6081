"""Captures graphs in two ways: by calling the user's function, or by watching the user's code run once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from workbench.compat.dynamo import module_calls, tracing
from workbench.compat.fx.graph_meta import example_value
from workbench.compat.runtime.dispatch import storages_in
from workbench.dynamo.captured import Capture
from workbench.dynamo.graph_recorder import GraphRecorder
from workbench.dynamo.step import Step
from workbench.record.schema import Finding
from workbench.state.output_capture import OutputCapture
from workbench.state.tensor_store import TensorStore


def capture_step(
    step: Step,
    tensor_store: TensorStore,
    output_capture: OutputCapture,
    *,
    warm_runs: int = 3,
    decide: Callable[[bool], bool] = bool,
    keep: Callable[[Capture], object] = lambda partial: None,
    settle: Callable[[], None] = lambda: None,
) -> Capture:
    """Runs the step once under Dynamo, and `warm_runs` more times to time its graph breaks, if it has any.

    The step must have had its dry run. `decide` is told whether this rank found breaks, and returns whether
    to repeat, so that ranks can agree. If a failure in Dynamo ends the step, `keep` receives what was
    captured until then. `settle` is called after tracing, before anything is timed.
    """
    mutations = step.state.mutations

    def is_left_alone(tensor: Tensor, is_weight: bool) -> bool:
        storages = storages_in(tensor)
        return all(mutations.has_read(storage) and not mutations.writes_to(storage) for storage in storages)

    recorder = GraphRecorder(tensor_store, output_capture, is_left_alone, users_backends=False)
    when_nothing_ran = "Dynamo found no tensor operation in the function, or was told to skip it"
    try:
        with recorder.recording():
            step.run(compiled := step.under_dynamo())
            settle()
            for _ in range(warm_runs if decide(recorder.observer.has_breaks()) else 0):
                with recorder.observer.repeating():
                    step.run(compiled)
    except Exception:
        if recorder.observer.has_raised():
            keep(recorder.result(when_nothing_ran))
        raise
    capture = recorder.result(when_nothing_ran)
    if step.records_unused_autograd:
        message = (
            "The step has no backward pass, but autograd still recorded a graph, which costs time and memory."
        )
        fix = "To measure inference, profile inside torch.no_grad() or torch.inference_mode()."
        capture.findings.append(Finding("grad-enabled", "warning", message, fix))
    return capture


class Watcher:
    """Records the compiled callables and outermost plain modules that some code calls, as it runs."""

    def __init__(
        self, tensor_store: TensorStore, output_capture: OutputCapture, dynamic: bool | None
    ) -> None:
        self._tensor_store = tensor_store
        self._dynamic = dynamic
        self._recorder = GraphRecorder(tensor_store, output_capture, self._may_borrow, users_backends=True)
        self.modules: dict[int, torch.nn.Module] = {}
        """The outermost uncompiled modules by id, in the order in which they were called."""

    @property
    def name(self) -> str:
        graphs = self._recorder.graphs
        names = [
            *(type(module).__name__ for module in self.modules.values()),
            *(g.source.function for g in graphs),
        ]
        return names[0] if names else "capture"

    @property
    def device(self) -> torch.device:
        """Where the graphs ran: an accelerator, if any input was on one."""
        nodes = (node for graph in self._recorder.graphs for node in graph.module.graph.nodes)
        devices = (value.device for value in map(example_value, nodes) if isinstance(value, Tensor))
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def describe_step(self, backward: bool | None) -> str:
        if backward is None:
            backward = any(use.gradients.passes for graph in self._recorder.graphs for use in graph.uses)
        phases = "forward and backward" if backward else "forward only"
        return f"all that the code ran, {phases}, timed as its unsplit graphs by their call counts"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._recorder.recording(), module_calls.diverted(self._under_dynamo):
            yield

    def _under_dynamo(self, module: torch.nn.Module) -> Callable[..., Any]:
        self.modules[id(module)] = module
        return tracing.compile_as_traced(module, self._dynamic).forward  # type: ignore[attr-defined, no-any-return]

    def _may_borrow(self, tensor: Tensor, is_weight: bool) -> bool:
        # An optimizer may still change any weight, but copying all of them would double the model's memory.
        return is_weight and not self._tensor_store.has_memory_for(2 * tensor.numel() * tensor.element_size())

    def result(self) -> Capture:
        capture = self._recorder.result(
            "the code called no compiled function and no module that runs tensor operations. "
            "A plain function is seen only through torch.compile, wb.profile or %workbench"
        )
        if any(use.inputs.has_changed() for graph in capture.graphs for use in graph.uses):
            message = (
                "Some tensors were too large to copy, and changed after they were recorded (for example, in "
                "an optimizer step). Their graphs were replayed with the later values."
            )
            fix = "If the time depends on their values, use wb.profile, which replays the exact inputs."
            capture.findings.append(Finding("inputs-changed", "info", message, fix))
        return capture
