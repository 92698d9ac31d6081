"""Runs the passes that need torch's profiler: the traced pass and, on a GPU, the kernels' times.

Once the profiler has recorded a GPU, its hooks slow every launch for the rest of the process, and eager's
most. So on a GPU these passes wait until everything has been timed, and `profile_after_timing` runs them.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Mapping, Sequence

import torch

from workbench.compat.runtime import cuda_capture
from workbench.compat.runtime.profiling import why_not_profiled
from workbench.distributed import lockstep
from workbench.measure.candidate import WARM_CALLS_OF_CUDA_GRAPHS, in_recording_order, release_cuda_graphs
from workbench.measure.failures import classify
from workbench.measure.kernel_time import measure_kernel_times
from workbench.measure.memory import measure_peaks, with_residents
from workbench.measure.outcome import Outcome, Outcomes
from workbench.measure.settings import Settings
from workbench.measure.step_trace import trace_steps
from workbench.measure.time_breakdown import measure_breakdowns
from workbench.measure.traced_pass import run_traced
from workbench.measure.variant import Variant
from workbench.measure.workload import Runner, Workload


def trace(workload: Workload, runs: Mapping[str, Runner], outcomes: Outcomes, settings: Settings) -> None:
    """Adds the traces to `outcomes`."""
    if settings.wants_breakdown:
        _add_breakdowns(workload, runs, outcomes, settings)
    if not (runs and workload.to_trace):
        return
    settings.announce(f"tracing {workload.title}")
    time_us = sum(m.median_us or 0 for outcome in outcomes.values() for m in outcome.phases.values())
    with settings.quiet(), _failure_noted([outcomes[label] for label in runs], workload, settings):
        for label, traced in run_traced(workload, runs, time_us).items():
            outcomes[label].excerpts = traced.excerpts
            outcomes[label].lacks_kernels |= not all(e.is_complete for e in traced.excerpts.values())
            if traced.error is not None:
                _note(traced.error, [outcomes[label]], workload, settings)


def profile_after_timing(
    variants: Sequence[Variant], outcomes: Outcomes, settings: Settings, *, with_kernel_times: bool
) -> None:
    """Adds the memory histories, traces and kernel times to the `outcomes` of an earlier comparison.

    The variants share one workload, whose cache has their compiled code.
    """
    workload, runs = variants[0].workload, {}
    timed = [v for v in variants if any(m.median_us is not None for m in outcomes[v.label].phases.values())]
    if not timed:
        return
    settings.announce(f"profiling {workload.title}")
    with contextlib.ExitStack() as stack:
        workload.dry_run(timed[0].backend if outcomes[timed[0].label].lacks_reference else None)
        stack.enter_context(workload.mutations.copies.drifting(workload.may_drift))
        for variant in in_recording_order(timed):
            with _failure_noted([outcomes[variant.label]], workload, settings):
                runs[variant.label] = _warm_runner(variant, outcomes[variant.label], stack)
        for label, run in runs.items():
            _add_history(run, outcomes[label], settings)
        if runs and with_kernel_times:
            _add_kernel_times(workload, runs, outcomes, settings)
        trace(workload, runs, outcomes, settings)


def profile_whole_steps(
    runs: Mapping[str, Runner], outcomes: Outcomes, settings: Settings, *, with_traces: bool
) -> None:
    """Adds the memory histories, traces and kernel times of variants that have been timed."""
    for label, run in runs.items():
        settings.announce(f"profiling {label}")
        outcome = outcomes[label]
        _add_history(run, outcome, settings)
        if with_traces:
            _add_kernel_times(run.workload, {label: run}, outcomes, settings)
            with _failure_noted([outcome], run.workload, settings):
                outcome.trace = trace_steps(label, run, outcome.phases["step"].median_us or 0)


def _add_breakdowns(
    workload: Workload, runs: Mapping[str, Runner], outcomes: Outcomes, settings: Settings
) -> None:
    runs = {label: run for label, run in runs.items() if outcomes[label].first_problem() is None}
    if not runs or lockstep.team() is not None or why_not_profiled(workload.mutations.device()):
        return
    settings.announce(f"finding where the time of {workload.title} is")
    time_us = sum(m.median_us or 0 for label in runs for m in outcomes[label].phases.values())
    with settings.quiet(), _failure_noted([outcomes[label] for label in runs], workload, settings):
        for label, breakdown in measure_breakdowns(workload, runs, time_us).items():
            outcomes[label].breakdown = breakdown


def _add_history(run: Runner, outcome: Outcome, settings: Settings) -> None:
    if run.workload.with_history and outcome.total_peak_bytes is not None:
        with _failure_noted([outcome], run.workload, settings):
            peaks = measure_peaks(run, with_history=True)
            outcome.history = peaks.history and with_residents(peaks.history, run)


def _add_kernel_times(
    workload: Workload, runs: Mapping[str, Runner], outcomes: Outcomes, settings: Settings
) -> None:
    if has_kernels(workload.mutations.device()):
        with _failure_noted([outcomes[label] for label in runs], workload, settings):
            for label, times in measure_kernel_times(workload, runs).items():
                outcomes[label].lacks_kernels |= not times.is_complete
                for phase, time_us in times.by_phase_us.items():
                    outcomes[label].phases[phase].kernel_us = time_us


def has_kernels(device: torch.device) -> bool:
    """Whether the profiler can record kernels on this device now."""
    return device.type == "cuda" and why_not_profiled(device) is None


def _warm_runner(variant: Variant, outcome: Outcome, stack: contextlib.ExitStack) -> Runner:
    workload, backend = variant.workload, variant.backend
    run = Runner(workload, workload.compile(backend, variant.context), variant.context)
    run.with_backward &= all(m.median_us is not None for m in outcome.phases.values())
    stack.callback(release_cuda_graphs, backend, run)
    with run.compiled.first_call():
        run()
        device = workload.mutations.device()
        for _ in range(1, WARM_CALLS_OF_CUDA_GRAPHS if backend.cuda_graphs and device.type == "cuda" else 1):
            with cuda_capture.failure_contained(device):
                run()
    while not run.guard.is_free:
        run()
    return run


@contextlib.contextmanager
def _failure_noted(outcomes: Sequence[Outcome], workload: Workload, settings: Settings) -> Iterator[None]:
    """A failure of the profiler leaves the measurements as they are."""
    try:
        with lockstep.attempt("a pass under the profiler"):
            yield
    except Exception as error:
        _note(error, outcomes, workload, settings)


def _note(error: Exception, outcomes: Sequence[Outcome], workload: Workload, settings: Settings) -> None:
    settings.log(f"Tracing {workload.title}:\n{''.join(traceback.format_exception(error))}")
    for outcome in outcomes:
        outcome.trace_error = classify(error)[1]
