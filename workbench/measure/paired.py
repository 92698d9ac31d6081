"""Paired timing: short, shuffled, interleaved rounds, until the answer is clear.

A shared machine changes speed from one second to the next. Contestants that run within milliseconds of each
other meet the same machine, so the ratio within a round holds still while the times themselves drift.
"""

from __future__ import annotations

import contextlib
import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from workbench.distributed import lockstep
from workbench.record.statistics import FEWEST_ROUNDS, SMALLEST_DIFFERENCE, Ratio, paired_ratio

Contestant = Callable[[], Mapping[str, float]]
"""Runs once, and gives the microseconds of each phase."""

PATIENCE_S = 0.5
"""The time that each contestant gets, unless the answer is clear sooner."""

_SAMPLE_S = 0.001
_MOST_CALLS_IN_SAMPLE = 25
_ENOUGH_ROUNDS = 15
_LONGEST_S_FOR_EACH = 20
_MOST_ROUNDS = 1000
# Looking again after every few rounds gives chance many tries, so an early stop needs more than 95%.
_EARLY_CONFIDENCE = 0.999
_OBVIOUS_DIFFERENCE = 0.1


@dataclass
class Rounds:
    times_us: dict[str, dict[str, list[float]]]
    """By contestant and phase, one time for each round."""
    errors: dict[str, Exception] = field(default_factory=dict)
    """Contestants that raised, and so have no times."""

    def ratio(self, label: str, baseline: str, phase: str, confidence: float = 0.95) -> Ratio | None:
        if phase not in self.times_us.get(baseline, ()):
            return None
        return paired_ratio(self.times_us[label][phase], self.times_us[baseline][phase], confidence)

    def ratios(self, baseline: str, confidence: float) -> list[Ratio | None]:
        """Every ratio to the baseline that there is."""
        return [
            self.ratio(label, baseline, phase, confidence)
            for label, phases in self.times_us.items()
            for phase in phases
            if label != baseline and phase in self.times_us.get(baseline, ())
        ]


def run_rounds(
    contestants: Mapping[str, Contestant],
    baseline: str,
    *,
    patience_s: float = PATIENCE_S,
    deadline_s: float = math.inf,
    now_s: Callable[[], float] = time.perf_counter,
) -> Rounds:
    """Times all contestants. A deadline ends the rounds early, but not before they make an interval."""
    rounds = Rounds({label: {} for label in contestants})
    order = random.Random(0)
    with _without_garbage_collection():
        start_s = now_s()
        _play(contestants, rounds, order, calls=1)
        warm_up_s = (now_s() - start_s) / max(len(contestants), 1)
        calls = min(max(round(_SAMPLE_S / max(warm_up_s, 1e-9)), 1), _MOST_CALLS_IN_SAMPLE)
        calls = min(lockstep.gather("the calls in a round", calls))
        rounds.times_us = {label: {} for label in rounds.times_us}
        next_look = FEWEST_ROUNDS
        for count in range(1, _MOST_ROUNDS + 1):
            _play(contestants, rounds, order, calls)
            gc.collect(0)
            if count < FEWEST_ROUNDS:
                continue
            each_s = (now_s() - start_s) / len(contestants)
            has_had_its_time = each_s >= patience_s and _is_enough(rounds, baseline, count)
            may_stop = has_had_its_time
            if count >= next_look and not may_stop and count >= _ENOUGH_ROUNDS:
                may_stop = all(map(_is_clear, rounds.ratios(baseline, _EARLY_CONFIDENCE)))
            if count >= next_look:
                next_look = math.ceil(count * 1.25)
            must_stop = each_s >= _LONGEST_S_FOR_EACH or now_s() >= deadline_s
            votes = lockstep.gather("another round", [may_stop, must_stop])
            if all(may for may, _ in votes) or any(must for _, must in votes):
                break
    return rounds


def _play(contestants: Mapping[str, Contestant], rounds: Rounds, order: random.Random, calls: int) -> None:
    for label in order.sample(list(rounds.times_us), len(rounds.times_us)):
        try:
            with lockstep.attempt(f"a round of {label}"):
                samples = [contestants[label]() for _ in range(calls)]
        except Exception as error:
            rounds.errors[label] = error
            del rounds.times_us[label]
            continue
        for phase in samples[0]:
            time_us = statistics.median(sample[phase] for sample in samples)
            rounds.times_us[label].setdefault(phase, []).append(time_us)


def _is_enough(rounds: Rounds, baseline: str, count: int) -> bool:
    """Slow work has had its time after a few rounds. It gets more only if the answer is close."""
    ratios = rounds.ratios(baseline, 0.95)
    return count >= _ENOUGH_ROUNDS or all(r is not None and r.beyond(_OBVIOUS_DIFFERENCE) for r in ratios)


def _is_clear(ratio: Ratio | None) -> bool:
    if ratio is None:
        return False
    is_precise = ratio.high / ratio.low <= 1 + max(2 * SMALLEST_DIFFERENCE, abs(math.log(ratio.value)) / 4)
    return ratio.within(SMALLEST_DIFFERENCE) or (ratio.beyond(SMALLEST_DIFFERENCE) and is_precise)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
