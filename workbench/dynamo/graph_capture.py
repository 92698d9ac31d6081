"""Captures the graphs of one step, by calling the user's function under Dynamo."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from workbench.compat.runtime.dispatch import storages_in
from workbench.diagnostics import source_lines
from workbench.distributed import lockstep
from workbench.dynamo.captured import Capture
from workbench.dynamo.graph_recorder import GraphRecorder
from workbench.dynamo.step import Step
from workbench.errors import WorkbenchError, describe
from workbench.record.schema import Finding
from workbench.state import interrupts
from workbench.state.output_capture import OutputCapture
from workbench.state.step_counters import MovedCounters
from workbench.state.tensor_store import TensorStore
from workbench.state.user_state import lost_change_findings


def capture_step(
    step: Step,
    tensor_store: TensorStore,
    output_capture: OutputCapture,
    *,
    warm_runs: int = 3,
    decide: Callable[[bool], bool] = bool,
    keep: Callable[[Capture], object] = lambda partial: None,
    quiet: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    on_traced: Callable[[GraphModule, Sequence[Any]], None] | None = None,
) -> Capture:
    """Runs the step once under Dynamo, and `warm_runs` more times to time its graph breaks, if it has any.

    The step must have had its dry run. `decide` is told whether this rank found breaks, and returns whether
    to repeat, so that ranks can agree. If a failure in Dynamo ends the step, `keep` receives what was
    captured until then. Whatever is timed runs inside `quiet`.
    """
    mutations = step.state.mutations

    def is_left_alone(tensor: Tensor, is_weight: bool) -> bool:
        storages = storages_in(tensor)
        return all(mutations.has_read(storage) and not mutations.writes_to(storage) for storage in storages)

    recorder = GraphRecorder(tensor_store, output_capture, is_left_alone, step.fits_under)
    recorder.on_traced = on_traced or recorder.on_traced
    when_nothing_ran = "Dynamo found no tensor operation in the function, or was told to skip it"
    failures = []
    try:
        with recorder.recording():
            with recorder.standing_for(1):
                step.run(compiled := step.under_dynamo(), counters := MovedCounters())
            for _ in range(warm_runs if decide(recorder.observer.has_reached_breaks) else 0):
                with quiet(), recorder.observer.repeating():
                    step.run(compiled, counters)
    except Exception as error:
        if recorder.observer.has_raised():
            keep(recorder.result(when_nothing_ran))
            raise
        interrupts.check()
        # Ranks can't agree on another run here, because the step may have failed on only some of them.
        if isinstance(error, WorkbenchError) or lockstep.team() is not None or not step.runs_eagerly():
            raise
        output_capture.add("".join(traceback.format_exception(error)))
        failures.append(_fails_when_traced(error, recorder))
        when_nothing_ran = "the step failed under Dynamo before its first graph"
    capture = recorder.result(when_nothing_ran)
    capture.findings.extend(failures)
    capture.findings.extend(lost_change_findings(step.lost_changes()))
    if step.records_unused_autograd:
        message = (
            "The step has no backward pass, but autograd still recorded a graph, which costs time and memory."
        )
        fix = "To measure inference, profile inside torch.no_grad() or torch.inference_mode()."
        capture.findings.append(Finding("grad-enabled", "warning", message, fix))
    return capture


def _fails_when_traced(error: Exception, recorder: GraphRecorder) -> Finding:
    last = recorder.graphs[-1] if recorder.graphs else None
    frames = traceback.extract_tb(error.__traceback__)
    stack = [source_lines.SourceLine(frame.filename, frame.lineno or 0, frame.name) for frame in frames]
    where = last.source if last else source_lines.innermost_own(stack)
    place = f", in or after {last.id}" if last else ""
    message = (
        f"The step runs eagerly, but fails with the graphs that Dynamo made of it{place}: "
        f"{describe(error)}. What would have run after that point wasn't captured."
    )
    fix = "Keep that part out of the graphs with torch.compiler.disable. The traceback is in log.txt."
    return Finding("replay-failed", "error", message, fix, *((where.file, where.line) if where else ()))
