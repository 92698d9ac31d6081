"""Estimates how far a time can move by chance, from the times of its traced executions.

A diff tests hundreds of rows at once, each on a few executions with stalls among them. So a time is a median,
its spread comes from the quartiles, and the margin widens with the number of rows.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench.record.statistics import spread

_FALSE_ALARMS = 0.01
"""The share of diffs of identical sides in which some row would pass its margin, if noise were normal."""
_ERROR_OF_A_MEDIAN = math.sqrt(math.pi / 2)
"""A median's standard error is this many times a mean's."""


@dataclass(frozen=True)
class Timed:
    """What the timed rounds of a whole phase say about a trace of it that has too few executions."""

    spread_us: float
    rounds: int
    offset_us: float
    """How far the traced execution is from the timed median. All of that may be a stall in one node."""


@dataclass(frozen=True)
class Sample:
    """What some work adds to a step, as each execution of the code that holds it would have it."""

    times_us: Sequence[float]
    is_regular: bool = True
    """Whether every execution does the same work. If not, a long one is no stall, and the mean is used."""
    timed: Timed | None = None
    calls: int = 1
    """How often a step runs that code."""

    @property
    def time_us(self) -> float:
        return statistics.median(self.times_us) if self.is_regular else statistics.fmean(self.times_us)


@dataclass(frozen=True)
class Estimate:
    time_us: float
    executions: int | None
    """The fewest that any of its samples has. It is None if the side doesn't do this work."""
    errors: tuple[tuple[float, int], ...] | None
    """The standard error of each sample with its degrees of freedom, or None if a spread is unknown."""
    offset_us: float
    is_regular: bool


def typical_spread(samples: Iterable[Sample]) -> float:
    """Returns the median of the samples' spreads, each as a share of its time."""
    shares = [
        spread_us / sample.time_us
        for sample in samples
        if sample.is_regular and sample.time_us and (spread_us := spread(sample.times_us)) is not None
    ]
    return statistics.median(shares) if shares else 0.0


def estimate(samples: Sequence[Sample], least_spread: float = 0.0) -> Estimate:
    """Adds up samples. A few executions can agree by luck, so each has at least `least_spread`."""
    errors, offset_us = [], 0.0
    for sample in samples:
        count = len(sample.times_us)
        if (spread_us := spread(sample.times_us)) is None:
            if sample.timed is not None and sample.timed.rounds > 1:
                # No part of a phase varies more than the whole, unless another part makes up for it.
                errors.append((sample.calls * sample.timed.spread_us, sample.timed.rounds - 1))
                offset_us += sample.calls * sample.timed.offset_us
        elif sample.is_regular:
            spread_us = max(spread_us, least_spread * sample.time_us)
            errors.append((_ERROR_OF_A_MEDIAN * spread_us / math.sqrt(count), count - 1))
        else:
            errors.append((statistics.stdev(sample.times_us) / math.sqrt(count), count - 1))
    return Estimate(
        sum(sample.time_us for sample in samples),
        min((len(sample.times_us) for sample in samples), default=None),
        tuple(errors) if len(errors) == len(samples) else None,
        offset_us,
        all(sample.is_regular for sample in samples),
    )


def margin_us(a: Estimate, b: Estimate, rows: int) -> float | None:
    """Returns the largest difference that chance explains in one of `rows` rows, or None if it is unknown."""
    if a.errors is None or b.errors is None:
        return None
    freedom = max(sum(degrees for error, degrees in (*a.errors, *b.errors) if error), 2)
    width = _student_quantile(_FALSE_ALARMS / 2 / max(rows, 1), freedom)
    error_a_us, error_b_us = (math.hypot(*(error for error, _ in errors)) for errors in (a.errors, b.errors))
    margin = width * math.hypot(error_a_us, error_b_us)
    if a.is_regular and b.is_regular:
        # Noise grows with the time. So a time that has grown tenfold has changed, however much it varies now.
        share = math.hypot(error_a_us / (a.time_us or 1), error_b_us / (b.time_us or 1))
        margin = min(margin, min(a.time_us, b.time_us) * math.expm1(min(width * share, 100)))
    return margin + a.offset_us + b.offset_us


def _student_quantile(tail: float, freedom: int) -> float:
    """Approximates the value that Student's t exceeds with the probability `tail`."""
    normal = statistics.NormalDist().inv_cdf(tail)
    return math.sqrt(freedom * math.expm1(normal**2 / (freedom - 0.5)))
