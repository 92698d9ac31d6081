"""Traces the code that was timed as a whole, to learn which part of the work each moment belongs to.

The backends take turns, under one profiler. These runs never count as timings.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import torch

from workbench.analysis.speedup.attribution import Attribution, Times, spans_of
from workbench.measure.trace_excerpts import ProfilerTrace
from workbench.measure.traced_pass import phase_ranges, recording
from workbench.measure.workload import Runner, Workload
from workbench.record.statistics import FEWEST_EXECUTIONS
from workbench.transforms import ranges

Breakdown = dict[str, Times]
"""By phase, which is `forward` or `backward`."""
_MOST_ROUNDS, _ENOUGH_US, _TOO_SLOW_TO_REPEAT_US = 7, 100_000, 2_000_000


def measure_breakdowns(
    workload: Workload, runs: Mapping[str, Runner], time_us: float
) -> dict[str, Breakdown]:
    """`time_us` is how long one run under all backends takes.

    A backend is left out if the profiler lost some of its kernels in every round.
    """
    count = min(max(int(_ENOUGH_US / max(time_us, 1)), FEWEST_EXECUTIONS), _MOST_ROUNDS)
    rounds: dict[str, list[list[int]]] = {label: [] for label in runs}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(ranges.without_nvtx())
        for run in runs.values():
            stack.enter_context(run.compiled.with_call_ranges())
        recorded = stack.enter_context(recording(workload.mutations.device()))
        for label in [*runs] * (1 if time_us > _TOO_SLOW_TO_REPEAT_US else count):
            with ranges.named(f"backend {label}", outermost=True):
                rounds[label].append([n for numbers in phase_ranges(runs[label]).values() for n in numbers])
    found = {}
    for label, own in rounds.items():
        is_in_graph = not runs[label].compiled.marks_graphs
        complete = filter(recorded[0].is_complete, own)
        if executions := [_of_execution(recorded[0], each, is_in_graph=is_in_graph) for each in complete]:
            found[label] = {phase: _least([each[phase] for each in executions]) for phase in executions[0]}
    return found


def _of_execution(trace: ProfilerTrace, numbers: Sequence[int], *, is_in_graph: bool) -> Breakdown:
    attribution, found = Attribution(), {}
    for number, phase in zip(numbers, ("forward", "backward"), strict=False):
        whole, *spans = spans_of(trace.excerpt(number, None, phase).events, us_per_tick=1e-3)
        found[phase] = attribution.times(spans, whole.start_us, whole.end_us, is_in_graph=is_in_graph)
    return found


def _least(executions: Sequence[Times]) -> Times:
    """A stall only adds time, and to one part of one execution. So each part gets its own minimum."""
    labels = dict.fromkeys(label for times in executions for label in times)
    return {label: min(times.get(label, 0) for times in executions) for label in labels}
