"""How long a rank works by itself. Its whole time can't show a straggler, because the others wait for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from workbench.measure.clock import HostStopwatch
from workbench.measure.workload import Runner

_ROUNDS = 9


@dataclass
class OwnWork:
    """By phase, a time for each round."""

    own_us: dict[str, list[float]] = field(default_factory=dict)
    communication_us: dict[str, list[float]] = field(default_factory=dict)


def measure_own_work(run: Runner, rounds_us: Mapping[str, list[float]]) -> OwnWork | None:
    """None for ranks that send to one another in pairs, which might wait for ever if they didn't overlap."""
    if not run.track.communicates:
        return OwnWork(dict(rounds_us), {phase: [0.0] for phase in rounds_us})
    if run.track.has_pairs:
        return None
    found = OwnWork()
    for _ in range(_ROUNDS):
        for phase, (all_us, waited_us) in _once(run).items():
            found.own_us.setdefault(phase, []).append(all_us - waited_us)
            found.communication_us.setdefault(phase, []).append(waited_us)
    return found


def _once(run: Runner) -> dict[str, tuple[float, float]]:
    stopwatch, waited_us = HostStopwatch(run.workload.footprint.device()), dict[str, float]()

    @contextlib.contextmanager
    def around(phase: str) -> Iterator[None]:
        first = len(waits_s)
        with stopwatch(phase):
            yield
        waited_us[phase] = waited_us.get(phase, 0.0) + 1e6 * sum(waits_s[first:])

    with run.track.waiting() as waits_s:
        run(around)
    return {phase: (time_us, waited_us[phase]) for phase, time_us in stopwatch.read_us().items()}
