"""Computes ratios with intervals from paired rounds, and the verdicts that they support.

Timing noise is skewed and comes in bursts, so nothing here assumes a distribution: the estimate is the median
of the rounds' ratios, and its interval lies between two of their order statistics.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

SMALLEST_DIFFERENCE = 0.02
FEWEST_ROUNDS = 6
"""With fewer rounds, even the smallest and largest ratio don't make a 95% interval."""
FEWEST_EXECUTIONS = 3
"""With fewer executions, a stalled one can't be told from the others, and their spread is unknown."""


@dataclass(frozen=True)
class Ratio:
    """A time divided by the baseline's time, with its confidence interval."""

    value: float
    low: float
    high: float

    def within(self, margin: float) -> bool:
        return 1 / (1 + margin) <= self.low and self.high <= 1 + margin

    def beyond(self, margin: float) -> bool:
        return self.high < 1 / (1 + margin) or self.low > 1 + margin

    @property
    def verdict(self) -> str:
        if self.within(SMALLEST_DIFFERENCE):
            return "same"
        if self.high < 1 and self.value < 1 / (1 + SMALLEST_DIFFERENCE):
            return "faster"
        if self.low > 1 and self.value > 1 + SMALLEST_DIFFERENCE:
            return "slower"
        return "unclear"


def paired_ratio(times: Sequence[float], baseline: Sequence[float], confidence: float = 0.95) -> Ratio | None:
    """Returns the ratio of times from the same rounds, or None if there are too few for this confidence."""
    ratios = sorted(time / base for time, base in zip(times, baseline, strict=True))
    rank = _interval_rank(len(ratios), confidence)
    if rank == 0:
        return None
    return Ratio(statistics.median(ratios), ratios[rank - 1], ratios[-rank])


def combine(parts: Sequence[tuple[float, Ratio]]) -> Ratio:
    """The ratio of a sum, from each part's baseline time and ratio.

    The bounds are summed as if every part erred the same way, which can only widen the interval.
    """
    total = sum(weight for weight, _ in parts)
    return Ratio(
        sum(weight * ratio.value for weight, ratio in parts) / total,
        sum(weight * ratio.low for weight, ratio in parts) / total,
        sum(weight * ratio.high for weight, ratio in parts) / total,
    )


def spread(times: Sequence[float]) -> float | None:
    """The standard deviation, estimated from the quartiles so that a few stalls don't inflate it."""
    if len(times) < FEWEST_EXECUTIONS:
        return None
    low, _, high = statistics.quantiles(times, n=4, method="inclusive")
    # This is where the quartiles of so few normal values lie on average, in standard deviations.
    quartile = statistics.NormalDist().inv_cdf((0.75 * len(times) - 0.125) / (len(times) + 0.25))
    return (high - low) / (2 * quartile)


def ratio_columns(ratio: Ratio | None, *, is_baseline: bool = False) -> dict[str, float | str]:
    if is_baseline:
        return {"ratio": 1.0, "ratio_low": 1.0, "ratio_high": 1.0, "verdict": "baseline"}
    if ratio is None:
        return {}
    return {"ratio": ratio.value, "ratio_low": ratio.low, "ratio_high": ratio.high, "verdict": ratio.verdict}


@functools.cache
def _interval_rank(count: int, confidence: float) -> int:
    """Returns the largest k whose k-th smallest and largest values enclose the median with `confidence`."""
    tail, rank = 0.0, 0
    while rank < count:
        ways = math.lgamma(count + 1) - math.lgamma(rank + 1) - math.lgamma(count - rank + 1)
        tail += math.exp(ways - count * math.log(2))
        if 2 * tail > 1 - confidence:
            break
        rank += 1
    return rank
