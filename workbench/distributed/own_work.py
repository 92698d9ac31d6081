"""Measures how long a rank works by itself, apart from the time that it waits in collectives.

The whole time of a step can't show a straggler, because the other ranks wait for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.compat.runtime.profiling import settled_time_s
from workbench.distributed.collective_guard import CollectiveGuard

_ROUNDS = 9
Execute = Callable[[Callable[[str], Any]], None]
"""Runs the work once. It gets a function from a phase to the context that encloses that phase."""


@dataclass
class OwnWork:
    """For each phase, one time for each round."""

    own_us: dict[str, list[float]] = field(default_factory=dict)
    communication_us: dict[str, list[float]] = field(default_factory=dict)


def measure(execute: Execute, guard: CollectiveGuard, rounds_us: Mapping[str, list[float]]) -> OwnWork | None:
    """Gives None for ranks that use send and recv, which could deadlock if each call were waited for."""
    if not guard.communicates:
        return OwnWork(dict(rounds_us), {phase: [0.0] for phase in rounds_us})
    if guard.has_pairs:
        return None
    found = OwnWork()
    for _ in range(_ROUNDS):
        for phase, (all_us, waited_us) in _measure_once(execute, guard).items():
            found.own_us.setdefault(phase, []).append(all_us - waited_us)
            found.communication_us.setdefault(phase, []).append(waited_us)
    return found


def _measure_once(execute: Execute, guard: CollectiveGuard) -> dict[str, tuple[float, float]]:
    times_us: dict[str, tuple[float, float]] = {}

    @contextlib.contextmanager
    def around(phase: str) -> Iterator[None]:
        first, start_s = len(waits_s), settled_time_s()
        yield
        all_us, waited_us = times_us.get(phase, (0.0, 0.0))
        times_us[phase] = all_us + 1e6 * (settled_time_s() - start_s), waited_us + 1e6 * sum(waits_s[first:])

    with guard.waiting() as waits_s:
        execute(around)
    return times_us


def add_up(parts: Sequence[tuple[OwnWork | None, Mapping[str, int]]]) -> dict[str, float]:
    """The columns of `ranks` for a step made of these parts, each with its calls by phase.

    It is empty if any part is unknown.
    """
    own, communication_us = np.zeros(3), 0.0
    for work, calls in parts:
        if work is None or any(count and phase not in work.own_us for phase, count in calls.items()):
            return {}
        for phase, times_us in work.own_us.items():
            own += calls[phase] * np.percentile(times_us, [50, 10, 90])
            communication_us += calls[phase] * float(np.median(work.communication_us[phase]))
    times = dict(zip(("own_us", "own_low_us", "own_high_us"), own.tolist(), strict=True))
    return {**times, "communication_us": communication_us} if parts else {}
