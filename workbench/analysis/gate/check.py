"""The result of one check, and the tolerances that the checks apply."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from workbench.errors import OptionError, unknown_name

Row = Mapping[str, Any]
Outcome = Literal["failed", "unchecked", "passed"]
REQUIRABLE = ("memory", "time")
BAD_STATUSES = ("mismatch", "failed", "oom", "unavailable")


@dataclass(frozen=True)
class Limits:
    """Tolerances are fractions: 0.1 allows an increase of 10%."""

    time: float
    memory: float
    absolute_time: bool = False
    required: Sequence[str] = ()
    """The codes of the checks that fail if they can't be made."""
    most_peak_bytes: int | None = None

    def __post_init__(self) -> None:
        for code in self.required:
            if code not in REQUIRABLE:
                raise unknown_name("check", code, REQUIRABLE)
        for tolerance in (self.time, self.memory):
            if math.isnan(tolerance) or tolerance < 0:
                raise OptionError(f"A tolerance must be 0 or more, not {100 * tolerance:g}%.")


@dataclass(frozen=True)
class Check:
    code: str
    outcome: Outcome
    message: str
    backend: str | None = None
    before: float | None = None
    after: float | None = None
    file: str | None = None
    line: int | None = None
    rank_id: int | None = None
