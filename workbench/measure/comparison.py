"""Compares variants: compiles each, measures its peak, checks its results, and times all in paired rounds."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence

from workbench.backends.backend import EAGER, Backend
from workbench.distributed import lockstep
from workbench.measure import paired
from workbench.measure.candidate import Candidate, in_recording_order
from workbench.measure.correctness.checker import Checker
from workbench.measure.correctness.summary import summarize
from workbench.measure.failures import classify, is_out_of_memory
from workbench.measure.outcome import Outcome, Outcomes
from workbench.measure.profiled_passes import trace
from workbench.measure.settings import Settings
from workbench.measure.variant import CheckRule, Variant
from workbench.measure.workload import Runner, Workload, phases_of
from workbench.state import interrupts
from workbench.state.tensor_store import TensorStore


def compare(variants: Sequence[Variant], settings: Settings) -> Outcomes:
    """Gives the outcome of each variant. Whatever a variant raises ends up in its own outcome.

    Times are compared with the first variant's, and results with an eager run of its workload.
    """
    reference = variants[0].workload
    candidates = {
        v.label: Candidate(v, settings, is_reference=_is_plain_eager(v, reference)) for v in variants
    }
    with contextlib.ExitStack() as stack:
        tensor_store = stack.enter_context(contextlib.closing(TensorStore()))
        checkers: dict[CheckRule | None, Checker] = {}
        for workload in dict.fromkeys(variant.workload for variant in variants):
            own = [variant for variant in variants if variant.workload is workload]
            checked = [variant for variant in variants if variant.check and workload is reference]
            settings.announce(f"running {workload.title} eagerly")
            has_dry_run = False
            try:
                with lockstep.attempt("the eager run"):
                    dry_run_somehow(workload.dry_run, [variant.backend for variant in own], settings.log)
                    has_dry_run = True
                    if any(variant.backend.compile is not None for variant in own):
                        workload.mutations.guard_all()
                        stack.callback(interrupts.deferred()(workload.mutations.undo_stray_writes))
                    stack.enter_context(workload.mutations.copies.drifting(workload.may_drift))
                    for rule in dict.fromkeys(variant.check for variant in checked if variant.check):
                        eager = Runner(workload, workload.compile(EAGER))
                        checkers[rule] = Checker(eager, tensor_store, rule, settings.log)
            except Exception as error:
                settings.log("".join(traceback.format_exception(error)))
                status, text = classify(error)
                others_may_fit = status == "oom" and has_dry_run and lockstep.team() is None
                for variant in (*own, *checked):
                    if not others_may_fit or _is_plain_eager(variant, workload):
                        failed = Outcome.unmeasured(phases_of(variant.workload), status, f"in eager: {text}")
                        candidates[variant.label].outcome = failed
                traceback.clear_frames(error.__traceback__)
        for candidate in (candidates[variant.label] for variant in in_recording_order(variants)):
            if candidate.outcome.first_problem() is None:
                stack.callback(candidate.leave)
                candidate.prepare(checkers.get(candidate.variant.check))
        if reference.is_whole_step and (checker := checkers.get(variants[0].check)) is not None:
            reference.mutations.copies.undo_drift()
            candidates[variants[0].label].outcome.output_summary = summarize(checker, reference)
        if settings.is_timed:
            peaks = (sum(m.peak_bytes or 0 for m in c.outcome.phases.values()) for c in candidates.values())
            with settings.quiet(), reference.mutations.copies.on_device(max(peaks)):
                _time(candidates, settings)
        outcomes = {label: candidate.outcome for label, candidate in candidates.items()}
        settings.on_timed(outcomes)
        settings.with_runs({label: c.run for label, c in candidates.items() if c.run}, outcomes)
        if settings.may_profile:
            runs = {label: c.run for label, c in candidates.items() if c.run and c.run.workload is reference}
            trace(reference, runs, outcomes, settings)
    return outcomes


def dry_run_somehow(
    dry_run: Callable[[Backend | None], None], backends: Iterable[Backend], log: Callable[[str], None]
) -> None:
    """Does a dry run eagerly or, if that runs out of memory, under the first backend with which it fits."""
    try:
        return dry_run(None)
    except Exception as error:
        if not is_out_of_memory(error) or lockstep.team() is not None:
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the failed run's tensors.
        for backend in sorted((b for b in backends if b.compile), key=lambda backend: backend.cuda_graphs):
            try:
                return dry_run(backend)
            except Exception as other:
                log(f"Eager ran out of memory, and under a backend: {classify(other)[1]}")
                traceback.clear_frames(other.__traceback__)
        raise


def _is_plain_eager(variant: Variant, workload: Workload) -> bool:
    return variant.workload is workload and variant.backend.compile is None and variant.context is None


def _time(candidates: Mapping[str, Candidate], settings: Settings) -> None:
    label_of_baseline, baseline = next(iter(candidates.items()))
    ready = {label: candidate for label, candidate in candidates.items() if candidate.run is not None}
    if not ready:
        return
    settings.announce(f"timing {baseline.variant.workload.title} under {', '.join(ready)}")
    rounds = paired.run_rounds(
        {label: candidate.time_once for label, candidate in ready.items()},
        label_of_baseline,
        patience_s=paired.PATIENCE_S * settings.patience,
        least_s=settings.least_s,
        most_s=settings.most_s,
        deadline_s=settings.deadline_s,
    )
    for label, candidate in ready.items():
        candidate.take_times(rounds.times_us.get(label, {}), rounds.errors.get(label))
    _find_late_writers([candidate for candidate in ready.values() if candidate.is_compiled])
    if lockstep.team() is not None:
        baseline.measure_own_work()
    correct_phases = {phase for phase, m in baseline.outcome.phases.items() if m.status == "ok"}
    for label, candidate in ready.items():
        for phase, measurement in candidate.outcome.phases.items():
            # Fast and wrong is not faster: a ratio needs both sides to be right.
            if measurement.status == "ok" and phase in correct_phases:
                measurement.ratio = rounds.ratio(label, label_of_baseline, phase)


def _find_late_writers(compiled: Sequence[Candidate]) -> None:
    """A backend may start to write to its inputs only after some calls. If it isn't clear which, all did."""
    workloads = dict.fromkeys(candidate.variant.workload for candidate in compiled)
    if lockstep.anyone("late writes", sum(workload.mutations.undo_stray_writes() for workload in workloads)):
        for candidate in [each for each in compiled if each.writes_in_one_run()] or compiled:
            candidate.mark_as_writing()
