"""The two ways to get graphs: call the user's function, or watch the user's code run once."""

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
    """Runs a surveyed step once under Dynamo, and `warm_runs` times more to time its breaks, if it has any.

    `decide` is asked once whether it has, so that ranks can agree. If Dynamo's failure ends the step, `keep`
    gets what came before. `settle` is called between the trace and anything that is timed.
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
    if step.records_for_nothing:
        message = "The step has no backward pass, but autograd recorded one, at a cost in time and memory."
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
        """The outermost plain modules by id, in the order of calling."""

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
        # An optimizer may yet change any weight, but a copy of them all would double the model.
        return is_weight and not self._tensor_store.has_memory_for(2 * tensor.numel() * tensor.element_size())

    def result(self) -> Capture:
        capture = self._recorder.result(
            "the code called no compiled function and no module that runs tensor operations. "
            "A plain function is seen only through torch.compile, wb.profile or %workbench"
        )
        if any(use.inputs.has_drifted() for graph in capture.graphs for use in graph.uses):
            message = (
                "Tensors too large to copy were changed after they were recorded, as by an optimizer. "
                "Their graphs were replayed on the later values."
            )
            fix = "If their values decide the cost, use wb.profile, which replays exactly."
            capture.findings.append(Finding("inputs-changed", "info", message, fix))
        return capture
