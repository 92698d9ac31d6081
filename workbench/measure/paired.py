"""Times candidates in pairs: in short, shuffled, interleaved rounds, until the result is clear.

A shared machine changes speed from one second to the next. Candidates that run within milliseconds of each
other see the same speed, so the ratio within a round is stable even while the times drift.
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

TimedCall = Callable[[], Mapping[str, float]]
"""Runs once, and gives the microseconds of each phase."""

PATIENCE_S = 0.5
"""How long each candidate is timed for, unless the result is clear sooner."""
LONGEST_S_FOR_EACH = 20

_SAMPLE_S = 0.001
_MOST_CALLS_IN_SAMPLE = 25
_ENOUGH_ROUNDS = 15
_MOST_ROUNDS = 1000
# Testing again every few rounds raises the chance of a false result, so an early stop needs more than 95%.
_EARLY_CONFIDENCE = 0.999
_OBVIOUS_DIFFERENCE = 0.1


@dataclass
class Rounds:
    times_us: dict[str, dict[str, list[float]]]
    """The time of each round, by candidate and phase."""
    errors: dict[str, Exception] = field(default_factory=dict)
    """The error of each candidate that raised. Such a candidate has no times."""

    def ratio(self, label: str, baseline: str, phase: str, confidence: float = 0.95) -> Ratio | None:
        if phase not in self.times_us.get(baseline, ()):
            return None
        return paired_ratio(self.times_us[label][phase], self.times_us[baseline][phase], confidence)

    def ratios(self, baseline: str, confidence: float) -> list[Ratio | None]:
        """Lists the ratio to the baseline for every candidate and phase."""
        return [
            self.ratio(label, baseline, phase, confidence)
            for label, phases in self.times_us.items()
            for phase in phases
            if label != baseline and phase in self.times_us.get(baseline, ())
        ]


def run_rounds(
    candidates: Mapping[str, TimedCall],
    baseline: str,
    *,
    patience_s: float = PATIENCE_S,
    least_s: float = 0,
    most_s: float = LONGEST_S_FOR_EACH,
    deadline_s: float = math.inf,
    now_s: Callable[[], float] = time.perf_counter,
) -> Rounds:
    """Times all candidates. A deadline ends the rounds early, once there are enough for an interval."""
    rounds = Rounds({label: {} for label in candidates})
    order = random.Random(0)
    with _without_garbage_collection():
        start_s = now_s()
        _run_round(candidates, rounds, order, calls=1)
        warm_up_s = (now_s() - start_s) / max(len(candidates), 1)
        calls = min(max(round(_SAMPLE_S / max(warm_up_s, 1e-9)), 1), _MOST_CALLS_IN_SAMPLE)
        calls = min(lockstep.gather("the calls in a round", calls))
        rounds.times_us = {label: {} for label in rounds.times_us}
        next_test = FEWEST_ROUNDS
        for count in range(1, _MOST_ROUNDS + 1):
            _run_round(candidates, rounds, order, calls)
            gc.collect(0)
            if count < FEWEST_ROUNDS:
                continue
            each_s = (now_s() - start_s) / len(candidates)
            has_used_its_time = each_s >= patience_s and _is_enough(rounds, baseline, count)
            # Time beyond the usual is for close results.
            may_stop = has_used_its_time or (
                count >= _ENOUGH_ROUNDS and each_s >= PATIENCE_S and _is_obvious(rounds, baseline)
            )
            if count >= next_test and not may_stop and count >= _ENOUGH_ROUNDS:
                may_stop = all(map(_is_clear, rounds.ratios(baseline, _EARLY_CONFIDENCE)))
            if count >= next_test:
                next_test = math.ceil(count * 1.25)
            may_stop &= each_s >= least_s
            must_stop = each_s >= most_s or now_s() >= deadline_s
            votes = lockstep.gather("another round", [may_stop, must_stop])
            if all(may for may, _ in votes) or any(must for _, must in votes):
                break
    return rounds


def _run_round(candidates: Mapping[str, TimedCall], rounds: Rounds, order: random.Random, calls: int) -> None:
    for label in order.sample(list(rounds.times_us), len(rounds.times_us)):
        try:
            with lockstep.attempt(f"a round of {label}"):
                samples = [candidates[label]() for _ in range(calls)]
        except Exception as error:
            rounds.errors[label] = error
            del rounds.times_us[label]
            continue
        for phase in samples[0]:
            time_us = statistics.median(sample[phase] for sample in samples)
            rounds.times_us[label].setdefault(phase, []).append(time_us)


def _is_enough(rounds: Rounds, baseline: str, count: int) -> bool:
    """Slow work uses up its time in a few rounds. It gets more rounds only if the result is close."""
    return count >= _ENOUGH_ROUNDS or _is_obvious(rounds, baseline)


def _is_obvious(rounds: Rounds, baseline: str) -> bool:
    return all(r is not None and r.beyond(_OBVIOUS_DIFFERENCE) for r in rounds.ratios(baseline, 0.95))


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
