"""Reads the table `breakdown`: each backend's shares of a step, and the most that compiling could gain."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import pandas as pd

from workbench import units
from workbench.analysis.speedup.attribution import (
    FUSIBLE,
    LIBRARY,
    OUTSIDE,
    OVERHEAD,
    PARTS,
    PYTHON,
    Label,
    Times,
)
from workbench.record.schema import records

HEADING = "Where the time is"
TITLES = {
    LIBRARY: "library calls",
    FUSIBLE: "work that can be fused",
    PYTHON: "Python between operators",
    OUTSIDE: "time outside graphs",
    OVERHEAD: "guards and wrappers",
}
_NOTABLE_KIND = 0.1
"""A kind of library call is named if it has this share of them all."""


@dataclass(frozen=True)
class Shares:
    """One backend's traced time."""

    backend: str
    basis: str
    times_us: Times

    @property
    def total_us(self) -> float:
        return sum(self.times_us.values())

    def time_us(self, part: str) -> float:
        return sum(us for label, us in self.times_us.items() if label.part == part)

    def of(self, part: str) -> float:
        return self.time_us(part) / self.total_us

    def percents(self) -> dict[str, int]:
        """Whole numbers that add up to 100."""
        exact = {part: 100 * self.of(part) for part in PARTS}
        whole = {part: math.floor(value) for part, value in exact.items()}
        for part in sorted(PARTS, key=lambda part: whole[part] - exact[part])[: 100 - sum(whole.values())]:
            whole[part] += 1
        return whole

    def title(self, part: str) -> str:
        """For example, "library calls (matrix products and attention)"."""
        if part != LIBRARY or not self.of(part):
            return TITLES[part]
        least_us = _NOTABLE_KIND * self.time_us(part)
        kinds = [label for label, us in self.times_us.items() if label.part == part and us >= least_us]
        kinds.sort(key=lambda label: -self.times_us[label])
        return f"{TITLES[part]} ({units.joined([label.detail for label in kinds])})"

    def in_words(self) -> str:
        percents = sorted(self.percents().items(), key=lambda pair: -pair[1])
        return units.joined([f"{percent}% {self.title(part)}" for part, percent in percents if percent])

    def most_speedup(self, *fixed: str) -> float:
        """How many times as fast it would be if all but the `fixed` parts took no time (Amdahl's law)."""
        share = sum(map(self.of, fixed or (LIBRARY, OUTSIDE)))
        return 1 / share if share else math.inf


def shares_by_backend(breakdown: pd.DataFrame) -> dict[str, Shares]:
    times_us: dict[tuple[str, str], Times] = defaultdict(dict)
    for row in records(breakdown[breakdown["part"].isin(PARTS)]):
        times_us[row["backend"], row["basis"]][Label(row["part"], row["detail"])] = row["time_us"]
    return {backend: Shares(backend, basis, times) for (backend, basis), times in times_us.items()}
