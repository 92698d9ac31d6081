"""Times a workload by itself, for a first figure before any paired rounds."""

from __future__ import annotations

import statistics

from workbench.measure import clock
from workbench.measure.workload import Runner

_MOST_RUNS, _ENOUGH_US = 5, 300_000


def rough_time_us(run: Runner) -> float:
    """The workload must have run before, so that its first call isn't among those timed."""
    times_us: list[float] = []
    while len(times_us) < _MOST_RUNS and sum(times_us) < _ENOUGH_US:
        run(stopwatch := clock.stopwatch(run.workload.mutations.devices()))
        times_us.append(sum(stopwatch.read_us().values()))
    return statistics.median(times_us)
