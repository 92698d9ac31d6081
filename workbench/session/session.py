"""A session owns the captured graphs, their inputs and the compiled code, until it is closed.

>>> with contextlib.closing(Session(options)) as session:
...     session.capture_call(model, (x,), {})
...     replay = session.split().costliest_first()[0]
...     session.compare_subgraph(replay).outcomes["inductor"]
...     session.compare_step()

Each method is a stage that returns a value and stores nothing. A stage may be called again, with other
variants for example, and it compiles nothing that the session has compiled before.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.backends import registry
from workbench.backends.backend import Backend
from workbench.backends.warmup import BackgroundWarmup
from workbench.compat.distributed import collectives
from workbench.compat.dynamo.compile_ids import compile_id_of
from workbench.compat.inductor import cuda_graph_skips, provenance
from workbench.diagnostics.break_causes import CAUSES, OTHER
from workbench.diagnostics.cuda_graph_skips import Skip
from workbench.distributed import lockstep
from workbench.distributed.fsdp_check import FsdpCheck
from workbench.dynamo import compile_report
from workbench.dynamo.captured import Capture
from workbench.dynamo.graph_capture import capture_step
from workbench.dynamo.step import Step
from workbench.errors import OptionError, UnavailableError
from workbench.measure.candidate import free_cuda_graph_pools
from workbench.measure.comparison import compare, dry_run_somehow
from workbench.measure.compile_cache import CompileCache
from workbench.measure.optimizers import OptimizerMemory, state_sizes
from workbench.measure.outcome import Outcomes
from workbench.measure.profiled_passes import profile_after_timing
from workbench.measure.replay import SubgraphWorkload
from workbench.measure.rough_time import rough_time_us
from workbench.measure.settings import HEADLINE_PATIENCE, Settings
from workbench.measure.step_comparison import StepComparison
from workbench.measure.variant import CheckRule, Variant, backend_variants
from workbench.measure.variant_steps import require_a_module
from workbench.measure.whole_step import StepWorkload
from workbench.measure.workload import DriftRule, Runner, Workload, never
from workbench.options import Options
from workbench.record.schema import Finding
from workbench.session.compile_ahead import CompileAhead
from workbench.session.equal_subgraphs import check_equals
from workbench.session.job_cuda_graphs import job_skip_findings
from workbench.session.memory_profile import MemoryProfiler, Timelines
from workbench.session.results import Compared
from workbench.split.partition import Partition, partition
from workbench.split.subgraphs import Replay, Subgraph
from workbench.state.output_capture import OutputCapture
from workbench.state.tensor_store import TensorStore
from workbench.watch.models import Model
from workbench.watch.observation import Observation
from workbench.watch.sample_tracing import SampleTracer
from workbench.watch.watcher import Watcher

_WARM_RUNS = 3


@dataclass(frozen=True)
class Captured:
    """What was captured, with the words and the device that describe it in a run."""

    capture: Capture
    name: str
    description: str
    device: torch.device
    optimizers: OptimizerMemory = field(default_factory=OptimizerMemory)
    jobs_backend: str | None = None
    """The backend under which a watched job ran its models, if it was one for all."""
    frames: Mapping[Model, int] = field(default_factory=dict)
    """For each model of a watched job, how many frames Dynamo worked on in its replays."""


class Session:
    """Wrong backends are refused here, before any work. `announce` is told what the session starts on."""

    def __init__(self, options: Options, announce: Callable[[str], None] = lambda activity: None) -> None:
        self.options = options
        self.backends = registry.resolve(options.backends, post_graph=options.post_graph)
        if options.mix and any(backend.settings for backend in self.backends.values()):
            raise OptionError("mix=True takes no variant with settings, which a part of a graph can't keep.")
        self.output_capture = OutputCapture()
        self.check = CheckRule(options.rtol, options.atol)
        self.wants_memory = options.memory and bool(self.backends)
        self._wants_breakdown = options.trace and len(self.backends) > 1
        self._ahead = CompileAhead(self.backends)
        self._warmup = BackgroundWarmup(self.backends)
        self.settings = Settings(
            snapshots=options.snapshot,
            announce=announce,
            log=self.output_capture.add,
            quiet=self._quiet,
            warmup_s=self._warmup.seconds,
        )
        self.step: Step | None = None
        """The user's function, unless the graphs came from a block of code."""
        self._arguments: tuple[Sequence[Any], Mapping[str, Any]] = (), {}
        self.watcher: Watcher | None = None
        self.observation: Observation | None = None
        self.captured: Captured | None = None
        """Also set if compiling failed part of the way, to what came before the failure."""
        self._partition: Partition | None = None
        self._tensor_store, self._compile_cache = TensorStore(), CompileCache()
        self._fsdp, self._job_skips = FsdpCheck(), list[Skip]()
        eager = next((label for label, backend in self.backends.items() if backend.is_plain_eager), None)
        self._memory = MemoryProfiler(eager)

    def close(self) -> None:
        """Puts the user's state back, and lets go of their model and of all that was made from it."""
        with contextlib.closing(self._tensor_store), contextlib.closing(self._compile_cache):
            self._ahead.close()
            step, self.step, self.captured, self._partition = self.step, None, None, None
            watcher, self.watcher, self.observation, self._arguments = self.watcher, None, None, ((), {})
            if watcher is not None:
                watcher.close()
            if step is not None:
                step.close()
        free_cuda_graph_pools(self.backends.values())
        self._tensor_store = TensorStore()

    def start_budget(self) -> None:
        if self.options.budget_s is not None:
            deadline_s = time.perf_counter() + self.options.budget_s
            self.settings = dataclasses.replace(self.settings, deadline_s=deadline_s)

    def capture_call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Captured:
        """Calls `fn` eagerly to learn what it changes, and then under Dynamo to get its graphs."""
        for label, backend in self.backends.items():
            require_a_module(label, fn, backend.settings)
        self._load_compilers()
        self._arguments = args, kwargs
        self.step = step = Step(fn, args, kwargs, self.options, self._tensor_store)
        # The user sees the output of this first call. That of the later ones goes to the log.
        with self._fsdp.watching():
            dry_run_somehow(
                lambda b: step.dry_run(b.compile if b else None), self.backends.values(), self.settings.log
            )
        device = step.state.mutations.device()
        optimizers = OptimizerMemory(state_sizes(step.state.optimizers() if self.wants_memory else ()))

        def keep(capture: Capture) -> Captured:
            return self._keep(Captured(capture, step.name, step.description, device, optimizers))

        with self.output_capture.diverted():
            self.settings.announce("capturing graphs")
            if self.options.budget_s is None:  # Under a budget, a backend may never be reached.
                self._warmup.begin(device)
            capture = capture_step(
                step,
                self._tensor_store,
                self.output_capture,
                warm_runs=_WARM_RUNS if self.backends else 1,
                decide=functools.partial(lockstep.anyone, "the times of breaks"),
                keep=keep,
                quiet=self._quiet,
                on_traced=self._compiling_ahead(step, device),
            )
        self._warmup.wait()
        return keep(capture)

    def _compiling_ahead(self, step: Step, device: torch.device) -> Callable[..., None] | None:
        options = self.options
        is_wanted = options.compile_ahead and options.end_to_end and options.budget_s is None
        if not is_wanted or device.type != "cpu" or step.fits_under or collectives.world():
            return None
        return functools.partial(
            self._ahead.offer,
            has_backward=not step.records_unused_autograd,
            annotates=self.wants_memory or options.trace,
            settle=self._warmup.wait,
        )

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[None]:
        self._warmup.wait()
        with self._ahead.paused():
            yield

    def time_eagerly(self) -> float | None:
        """The step's rough time in microseconds, from a few runs. It is None unless eager is the baseline."""
        baseline = next(iter(self.backends.values()), None)
        if self.step is None or self.step.fits_under or baseline is None or not baseline.is_plain_eager:
            return None
        self.settings.announce("timing the whole step eagerly")
        workload = self.step_workload()
        with self._quiet():
            return rough_time_us(Runner(workload, workload.compile(baseline)))

    @contextlib.contextmanager
    def watching(self, on_window_end: Callable[[], None] | None = None) -> Iterator[None]:
        """Watches the code inside. However it ends, `observation` then holds what it did."""
        self.watcher = watcher = Watcher(self.options, on_window_end)
        error = None
        try:
            with (
                self._fsdp.watching(),
                cuda_graph_skips.listening_to_a_job(self._job_skips),
                watcher.watching(),
            ):
                yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.observation = watcher.result(error)
            if error is not None:
                compile_report.explain(error, compile_report.Traced(), self.observation.compiles)
            del error

    def trace_samples(self, *, replays: bool = True) -> Captured:
        """Gives the graphs of the watched calls. Without `replays`, it has only the job's own compiles."""
        job = self.observation
        assert job is not None
        self._load_compilers()
        tracer = SampleTracer(job, self.options, self._tensor_store, self.output_capture)
        capture = tracer.trace(job.samples if replays else [], self.settings.announce)
        if not (replays and (job.rows or self.options.steps is None)):  # Another finding gives the cause.
            capture.findings[:] = [finding for finding in capture.findings if finding.code != "no-graphs"]
        capture.findings.extend(job_skip_findings(capture.graphs, self._job_skips, job.device))
        optimizers = dataclasses.replace(job.optimizers, compile_ids=tracer.optimizer_graphs)
        about = job.name, self.describe_replays(), job.device, optimizers
        return self._keep(Captured(capture, *about, tracer.jobs_backend(), tracer.frames))

    def describe_replays(self) -> str:
        assert self.observation is not None
        backward = self.observation.has_backward if self.options.backward is None else self.options.backward
        phases = "forward and backward" if backward else "forward only"
        return f"all the recorded calls, {phases}, timed as their unsplit graphs by their call counts"

    def _load_compilers(self) -> None:
        if self.backends:
            provenance.load_inductor()  # now, so that it is in no backend's compile time

    def _keep(self, captured: Captured) -> Captured:
        capture = dataclasses.replace(
            captured.capture, findings=self._fsdp.explaining(captured.capture.findings)
        )
        self.captured = dataclasses.replace(captured, capture=capture)
        self.settings = dataclasses.replace(self.settings, may_profile=not profiles_last(captured.device))
        return self.captured

    def split(self) -> Partition:
        if self._partition is None:
            assert self.captured is not None
            self.settings.announce("splitting graphs")
            backward = self.options.backward if self.step is None else None
            self._partition = partition(
                self.captured.capture,
                self.options,
                self._tensor_store,
                backward=backward,
                checks_equals=any(backend.compile for backend in self.backends.values()),
            )
        return self._partition

    def backend_remarks(self) -> Iterator[Finding]:
        """What the backends have to say about the way in which they take the graphs."""
        assert self.captured is not None
        for remarks in dict.fromkeys(
            backend.remarks for backend in self.backends.values() if backend.remarks
        ):
            with contextlib.suppress(UnavailableError):  # The backend's rows will say so.
                yield from (
                    found for graph in self.captured.capture.graphs for found in remarks(graph.module)
                )

    @contextlib.contextmanager
    def replaying(
        self, replay: Replay, to_trace: Sequence[Subgraph] = (), *, with_history: bool = False
    ) -> Iterator[SubgraphWorkload]:
        """Gives a subgraph as a workload, to make variants of. Its inputs are in memory only meanwhile."""
        with contextlib.closing(TensorStore()) as tensor_store:
            yield SubgraphWorkload(
                replay,
                tensor_store,
                self._compile_cache,
                to_trace,
                with_history=with_history,
                may_drift=self._drift_rule(replay.subgraph),
            )

    def step_workload(self, *, with_history: bool = False) -> StepWorkload:
        assert self.step is not None
        may_drift, is_traced = self._drift_rule(None), self.options.trace
        return StepWorkload(
            self.step,
            self._compile_cache,
            with_history=with_history,
            is_traced=is_traced,
            may_drift=may_drift,
        )

    def _drift_rule(self, subgraph: Subgraph | None) -> DriftRule:
        """What an optimizer updates may drift in a subgraph, and in a step that no value can steer."""
        if self.captured is None:
            return never
        if self.step is None:
            assert subgraph is not None
            is_optimizers = compile_id_of(subgraph.fx.module) in self.captured.optimizers.compile_ids
            return lambda storage: is_optimizers
        causes = (CAUSES.get(row.cause, OTHER) for row in self.captured.capture.breaks)
        is_steered = self.step.state.mutations.reads_own_results or not all(c.is_expected for c in causes)
        updated = set() if is_steered and subgraph is None else self.step.state.updated_by_optimizers()
        return lambda storage: id(storage) in updated

    def compare(self, variants: Sequence[Variant], **changes: Any) -> Outcomes:
        """`changes` replace fields of the session's `settings`."""
        try:
            return compare(variants, dataclasses.replace(self.settings, **changes))
        finally:
            free_cuda_graph_pools(variant.backend for variant in variants)

    def compare_backends(
        self, workload: Workload, backends: Mapping[str, Backend], patience: float = 1, **changes: Any
    ) -> Outcomes:
        return self.compare(backend_variants(workload, backends, self.check), patience=patience, **changes)

    def compare_subgraph(
        self,
        replay: Replay,
        *,
        is_whole: bool = False,
        on_timed: Callable[[Compared], None] = lambda early: None,
    ) -> Compared:
        """`is_whole` says that it is an unsplit graph, and that the unsplit graphs stand for the step.

        `on_timed` gets the verdicts as soon as they exist, before the traces and the checks of equal
        subgraphs.
        """
        split, key = self.split(), replay.subgraph.fingerprint
        patience = max(HEADLINE_PATIENCE / len(split.unsplit), 1) if is_whole else 1
        with self._replaying_for_all(replay, is_whole) as workload:
            first, module, findings = workload.subgraph, workload.module, list[Finding]()
            outcomes = self.compare_backends(
                workload,
                self.backends,
                patience,
                counts_earlier_kernels=is_whole,
                wants_breakdown=is_whole and self._wants_breakdown,
                on_timed=lambda outcomes: on_timed(Compared(first, outcomes)),
            )
            timelines = self._timelines(workload, outcomes, findings) if self.settings.may_profile else None
            has_costs = self.wants_memory and lockstep.anyone(
                "costs", key in split.replays and _runs_eagerly(outcomes)
            )
            with self._quiet():  # This measures the machine's limits too.
                costs = self._memory.node_costs(workload, findings) if has_costs else None
        del workload  # Its inputs may be large.
        others = {split.keys[s]: each for s, each in split.with_inputs[key].items() if s is not first}
        equals = check_equals(
            others, module, outcomes, self.backends, self.check, self._compile_cache, self.settings
        )
        return Compared(first, outcomes, timelines, costs, findings, equals)

    def compare_step(self) -> Compared:
        workload = self.step_workload(with_history=self.wants_memory)
        with self._ahead.taking_over() as backends:
            if not lockstep.anyone("the whole step", self.split().subgraphs):  # There is nothing to compile.
                backends = {label: backend for label, backend in backends.items() if backend.compile is None}
            if not backends:
                return Compared(None, {})
            if any(backend.settings.needs_own_step for backend in backends.values()):
                outcomes = self._compare_own_steps(backends)
            else:
                outcomes = self.compare_backends(
                    workload,
                    backends,
                    HEADLINE_PATIENCE,
                    counts_earlier_kernels=True,
                    wants_breakdown=self._wants_breakdown,
                )
        findings = self._ahead.correct(outcomes)
        timelines = self._timelines(workload, outcomes, findings) if self.settings.may_profile else None
        return Compared(None, outcomes, timelines, findings=findings)

    def _compare_own_steps(self, backends: Mapping[str, Backend]) -> Outcomes:
        """Their compiled code ends with this comparison, so the profiler's passes can't wait."""
        assert self.step is not None
        with contextlib.closing(StepComparison(*self._arguments, self.options, self.settings)) as comparison:
            for label, backend in backends.items():
                comparison.add(label, self.step.fn, backend)
            return comparison.measure(list(backends), is_profiled=True, with_traces=False)

    def profile_after_timing(
        self, replay: Replay | None, outcomes: Outcomes, *, is_whole: bool = False
    ) -> Compared:
        """Completes a comparison of a subgraph or of the step, if `settings.may_profile` was false for it."""
        with contextlib.ExitStack() as stack:
            workload: Workload = (
                self.step_workload(with_history=self.wants_memory)
                if replay is None
                else stack.enter_context(self._replaying_for_all(replay, is_whole))
            )
            findings = list[Finding]()
            has_own_steps = replay is None and any(b.settings.needs_own_step for b in self.backends.values())
            if outcomes and not has_own_steps and (self.options.trace or workload.with_history):
                variants = backend_variants(
                    workload, {label: self.backends[label] for label in outcomes}, self.check
                )
                wants_breakdown = self._wants_breakdown and (is_whole or replay is None)
                settings = dataclasses.replace(self.settings, wants_breakdown=wants_breakdown)
                profile_after_timing(variants, outcomes, settings, with_kernel_times=self.options.trace)
                free_cuda_graph_pools(self.backends.values())
            timelines = self._timelines(workload, outcomes, findings) if outcomes else None
        return Compared(replay.subgraph if replay else None, outcomes, timelines, findings=findings)

    def _replaying_for_all(
        self, replay: Replay, is_whole: bool
    ) -> contextlib.AbstractContextManager[SubgraphWorkload]:
        """Replays the subgraph that stands for all those equal to this one."""
        split, key = self.split(), replay.subgraph.fingerprint
        to_trace = split.equals(key) if self.options.trace else ()
        return self.replaying(
            split.replays.get(key, replay), to_trace, with_history=is_whole and self.wants_memory
        )

    def _timelines(self, workload: Workload, outcomes: Outcomes, findings: list[Finding]) -> Timelines | None:
        return self._memory.timelines(workload, outcomes, findings) if workload.with_history else None


def profiles_last(device: torch.device) -> bool:
    return device.type == "cuda"


def _runs_eagerly(outcomes: Outcomes) -> bool:
    checked = (outcome for outcome in outcomes.values() if not outcome.lacks_reference)
    return any(m.median_us is not None for outcome in checked for m in outcome.phases.values())
