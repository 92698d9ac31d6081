"""Replays the samples of a job under Dynamo to get their graphs, and leaves the job's state as it was.

A sample runs forward only: once eagerly, to learn what it changes, and then under Dynamo. Its graphs, breaks
and backward passes count as often as the calls that it stands for.
"""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from workbench import units
from workbench.compat.dynamo import callbacks, cure_settings, job_compiles, tracing
from workbench.compat.dynamo.compile_ids import compile_id_of
from workbench.compat.runtime.dispatch import storages_in
from workbench.diagnostics.source_lines import innermost_own
from workbench.distributed import lockstep
from workbench.distributed.collective_guard import CollectiveGuard
from workbench.dynamo import gradients
from workbench.dynamo.captured import Capture
from workbench.dynamo.graph_recorder import GraphRecorder
from workbench.errors import OtherRankError, RankLostError, describe
from workbench.options import Options
from workbench.record.schema import Finding
from workbench.state import interrupts
from workbench.state.finite import are_finite
from workbench.state.output_capture import OutputCapture
from workbench.state.tensor_store import TensorStore
from workbench.state.user_state import UserState, live_leaves, lost_change_findings
from workbench.watch.models import Model, weights_of
from workbench.watch.observation import Observation
from workbench.watch.samples import BackwardOf, Sample, output_tensors

_NOTHING_RAN = (
    "the code called no compiled function and no module that runs tensor operations. "
    "A plain function is seen only through torch.compile, wb.profile or %workbench"
)
_INPUTS_CHANGED = Finding(
    "inputs-changed",
    "info",
    "Some weights were too large to copy, and changed after they were sampled (for example, in an optimizer "
    "step). Their graphs were replayed with the later values.",
    "If the time depends on their values, use wb.profile, which replays the exact inputs.",
)


class SampleTracer:
    def __init__(
        self,
        observation: Observation,
        options: Options,
        tensor_store: TensorStore,
        output_capture: OutputCapture,
    ) -> None:
        self.optimizer_graphs: set[str] = set()
        """Dynamo's ids for the graphs that an optimizer's step ran."""
        self.frames: Counter[Model] = Counter()
        """How many frames Dynamo has worked on for each model."""
        self._observation, self._options, self._output_capture = observation, options, output_capture
        self._recorder = GraphRecorder(tensor_store, output_capture, self._may_borrow)
        # If Dynamo has raised in the job, it raises in the replay too, so no graph appears that never ran.
        self._recorder.observer.forgives_users = not any(trace.raised for trace in observation.compiles.calls)
        self._state: UserState | None = None
        self._compiled: dict[Model, Callable[..., Any]] = {}
        self._weights: dict[Model, list[Tensor]] = {}
        self._failures: dict[Model, Finding] = {}
        self._lost_changes: list[str] = []

    def trace(self, samples: list[Sample], announce: Callable[[str], None]) -> Capture:
        """Gives the graphs of the samples, together with the job's real compiles, breaks and recompiles."""
        leaves = live_leaves() if samples else []
        keys = lockstep.numbered(sample.model.key for sample in samples)
        with (
            job_compiles.unskipped(self._observation.compiles.traces),
            self._recorder.recording(),
            tracing.counters_kept(),
        ):
            for done, (position, team) in enumerate(lockstep.schedule("the samples", keys)):
                sample = samples[position]
                announce(f"tracing sample {done + 1} of {len(samples)} ({sample.model.name})")
                with team, self._failure_noted(sample), lockstep.attempt("a sample"):
                    frames_before = self._recorder.frame_count
                    self._trace(sample, leaves)
                    self.frames[sample.model] += self._recorder.frame_count - frames_before
        nothing = _NOTHING_RAN if not self._failures else "no call could be replayed"
        capture = self._recorder.result(nothing, self._observation.compiles)
        findings = [*self._failures.values(), *capture.findings, *lost_change_findings(self._lost_changes)]
        if any(model.has_unsaved_changes() for model in self._weights):
            findings.append(_INPUTS_CHANGED)
        return dataclasses.replace(capture, findings=findings)

    def jobs_backend(self) -> str | None:
        """The backend that ran the job's models, or None if different parts ran under different ones."""
        names = {trace.backend for trace in self._recorder.observer.graph_ids if trace.is_users}
        plain = [model for model in self._weights if not model.is_compiled]
        if any(model.has_compiled_parts for model in plain) or (
            self._observation.compiles.calls and not names
        ):
            return None
        if any(weights_of(model.modules) for model in plain) or not names:
            names.add("eager")
        return names.pop() if len(names) == 1 else None

    def _trace(self, sample: Sample, leaves: list[Tensor]) -> None:
        model, recorder = sample.model, self._recorder
        call, is_compiled = model.call, model.is_compiled
        if lockstep.absent_ranks() and isinstance(model.target, DistributedDataParallel):
            call = model.target.module  # The wrapper would wait for the other ranks.
            is_compiled = tracing.is_compiled(call)
        if model not in self._weights:
            self._weights[model] = model.load_weights()
            self._compiled[model] = call if is_compiled else _under_dynamo(call, self._options)
        calls, first_graph = self._observation.counts[sample], len(recorder.graphs)
        with interrupts.ExitStack() as stack:
            stack.enter_context(model.as_it_was(sample.settings, self._weights[model]))
            stack.enter_context(cure_settings.applied(sample.dynamo_config))
            tensor_store = stack.enter_context(contextlib.closing(TensorStore()))
            args, kwargs = sample.arguments.load()
            roots = {"self": model.target, "args": args, "kwargs": kwargs}
            self._state = state = UserState(roots, tensor_store, with_gradients=leaves)
            stack.callback(setattr, self, "_state", None)
            stack.callback(state.restore_thoroughly)
            stack.callback(lambda: self._lost_changes.extend(state.lost_changes()))
            stack.enter_context(_recovering(state))

            def run(call: Callable[..., Any]) -> Any:
                for leaf in leaves:  # The job's last gradients would mislead FSDP, for one.
                    leaf.grad = None
                sample.stepped_gradients.put_back()
                with CollectiveGuard().started(), sample.ambient.applied():
                    return replayed_call(call, args, kwargs)

            # A collective that absent ranks won't join ends both runs, but its graph is recorded before that.
            is_alone = bool(lockstep.absent_ranks())
            with (
                contextlib.suppress(*([OtherRankError] if is_alone else [])),
                callbacks.all_eager(),
                state.dry_running(),
            ):
                sample.has_finite_outputs = are_finite(output_tensors(run(call)))
            state.restore()
            args, kwargs = sample.arguments.load()
            with recorder.standing_for(calls, sample.callers, sample.gradients.most_waiting):
                outputs = output_tensors(run(self._compiled[model]))
                reached = [output for n, output in enumerate(outputs) if n in sample.gradients.outputs]
                gradients.trace_backward(reached, self._observation.counts[BackwardOf(sample)])
                del outputs, reached
            if lockstep.anyone("the times of breaks", recorder.observer.has_reached_breaks):
                state.restore()
                args, kwargs = sample.arguments.load()
                with recorder.observer.repeating(calls):
                    run(self._compiled[model])
        if sample.is_in_optimizer:
            self.optimizer_graphs.update(
                compile_id_of(graph.module) for graph in recorder.graphs[first_graph:]
            )

    def _may_borrow(self, tensor: Tensor, is_weight: bool) -> bool:
        assert self._state is not None
        mutations = self._state.mutations
        return is_weight and all(
            mutations.has_read(s) and not mutations.writes_to(s) for s in storages_in(tensor)
        )

    @contextlib.contextmanager
    def _failure_noted(self, sample: Sample) -> Iterator[None]:
        try:
            yield
        except RankLostError:
            raise
        except Exception as error:
            interrupts.check()
            self._output_capture.add("".join(traceback.format_exception(error)))
            if tracing.is_dynamos(error) and not self._recorder.observer.forgives_users:
                return  # The job failed in the same way, and that has its own finding.
            calls, where = (
                units.counted(self._observation.counts[sample], "call"),
                innermost_own(sample.callers),
            )
            is_script = isinstance(sample.model.target, torch.jit.ScriptModule)
            why = "Dynamo can't trace a TorchScript module." if is_script else describe(error)
            message = f"{sample.model.name} couldn't be replayed, so graphs of its {calls} are missing: {why}"
            fix = "The observed steps are unaffected. The traceback is in log.txt, in the run's folder."
            place = (where.file, where.line) if where else ()
            self._failures.setdefault(sample.model, Finding("replay-failed", "warning", message, fix, *place))


@contextlib.contextmanager
def _recovering(state: UserState) -> Iterator[None]:
    try:
        yield
    except Exception:
        if not lockstep.absent_ranks():
            state.recover()
        raise


def replayed_call(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Stacks are cut at this frame, and continued with the real call's."""
    return call(*args, **kwargs)


def _under_dynamo(module: Any, options: Options) -> Callable[..., Any]:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("Dynamo can't trace a TorchScript module")
    return tracing.compile_as_traced(module, options.dynamic).forward  # type: ignore[attr-defined, no-any-return]
