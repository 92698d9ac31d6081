"""Traces a few whole steps of a variant under the profiler. These runs never count as timings."""

from __future__ import annotations

from typing import Any

import torch

from workbench.compat.runtime import profiling
from workbench.measure.trace_excerpts import joined_steps
from workbench.measure.traced_pass import phase_ranges, recording
from workbench.measure.workload import Runner
from workbench.record.statistics import FEWEST_EXECUTIONS
from workbench.transforms import ranges

_MOST_STEPS, _ENOUGH_US = 5, 1_000_000


def trace_steps(label: str, run: Runner, step_us: float) -> dict[str, Any] | None:
    """Gives a Chrome trace. If another profiler is running, that one gets the ranges instead."""
    device = run.workload.mutations.device()
    count = min(max(int(_ENOUGH_US / max(step_us, 1)), FEWEST_EXECUTIONS), _MOST_STEPS)

    def one_step() -> list[int]:
        with ranges.named(f"backend {label}", outermost=True):
            return phase_ranges(run)["step"]

    with torch.autograd.set_multithreading_enabled(False), run.compiled.with_ranges():
        if profiling.why_not_profiled(device) is not None:
            one_step()
            return None
        with recording(device) as recorded:
            steps = [one_step() for _ in range(count)]
    phases = ("forward", "backward")
    return joined_steps(
        [
            [recorded[0].excerpt(number, None, phase) for number, phase in zip(numbers, phases, strict=False)]
            for numbers in steps
        ]
    )
