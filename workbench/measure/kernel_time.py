"""Measures for how long a GPU is busy with each phase, without the gaps in which it waits for the host."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from workbench.distributed import lockstep
from workbench.measure.gpu_work import GpuWork
from workbench.measure.traced_pass import phase_ranges, recording
from workbench.measure.workload import Runner, Workload
from workbench.transforms import ranges

_ROUNDS = 3


@dataclass(frozen=True)
class KernelTimes:
    by_phase_us: dict[str, float]
    """Lacks the phases for which the profiler lost kernels in every round."""
    is_complete: bool


def measure_kernel_times(workload: Workload, runs: Mapping[str, Runner]) -> dict[str, KernelTimes]:
    rounds: dict[str, list[dict[str, list[int]]]] = {label: [] for label in runs}
    with recording(workload.mutations.device()) as recorded, ranges.without_nvtx():
        for label in [*runs] * _ROUNDS:
            with lockstep.attempt(f"the kernels of {label}"):
                rounds[label].append(phase_ranges(runs[label]))
    found = {}
    for label, numbers in rounds.items():
        works = {phase: [recorded[0].gpu_work(each[phase]) for each in numbers] for phase in numbers[0]}
        times_us = {phase: us for phase, each in works.items() if (us := _median_us(each)) is not None}
        found[label] = KernelTimes(times_us, len(times_us) == len(works))
    return found


def _median_us(works: list[GpuWork]) -> float | None:
    times_us = [work.busy_us for work in works if work.is_complete]
    return statistics.median(times_us) if times_us else None
