"""An axis for scattered points, which is logarithmic if their values are far apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.views.figures import style

_WIDE = 12
"""The least ratio of the largest value to the smallest for which an axis is logarithmic."""
_MOST_TICKS = 8


@dataclass(frozen=True)
class Axis:
    """`low` and `high` are its ends as plotly takes them, which is as logarithms on a log axis."""

    low: float
    high: float
    is_log: bool

    @classmethod
    def around(cls, values: Sequence[float], *, from_zero: bool = False) -> Axis:
        """`from_zero` applies only if the axis is linear."""
        low, high = min(values), max(values)
        if is_log := low > 0 and high >= _WIDE * low:
            low, high = math.log10(low), math.log10(high)
        span = high if from_zero and not is_log else high - low
        span = span or abs(high) / 2 or 1
        start = 0 if from_zero and not is_log else low - 0.06 * span
        return cls(start, high + 0.06 * span, is_log)

    def at(self, share: float) -> float:
        """The value that lies this far along the axis."""
        position = self.low + share * (self.high - self.low)
        return 10**position if self.is_log else position

    def layout(self, title: str, show: Callable[[float], str] = "{:,.10g}".format) -> dict[str, Any]:
        ticks = self._log_ticks() if self.is_log else style.round_ticks(self.low, self.high)
        return self.layout_with(title, ticks, [*map(show, ticks)])

    def layout_with(self, title: str, ticks: Sequence[float], texts: Sequence[str]) -> dict[str, Any]:
        return style.value_axis(
            f"{title} (log scale)" if self.is_log else title,
            type="log" if self.is_log else "linear",
            range=[self.low, self.high],
            tickvals=list(ticks),
            ticktext=list(texts),
            showgrid=True,
            zeroline=False,
            fixedrange=True,
        )

    def _log_ticks(self) -> list[float]:
        powers = range(math.floor(self.low), math.ceil(self.high) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            every = (factor * 10.0**power for power in powers for factor in factors)
            ticks = [tick for tick in every if self.low <= math.log10(tick) <= self.high]
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks
