"""Defines a row of the result, and the comparisons that give a row its verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["pass", "fail", "skipped", "not judged"]
Format = Callable[[float], str]
_MISSING = "missing"


@dataclass(frozen=True)
class Row:
    subject: str
    expected: str
    measured: str
    verdict: Verdict


def holds(subject: str, expected: str, measured: object, condition: object) -> Row:
    return Row(subject, expected, str(measured), "pass" if condition else "fail")


def equal(subject: str, expected: object, measured: object) -> Row:
    return holds(subject, str(expected), measured, measured == expected)


def none_of(subject: str, found: Iterable[str]) -> Row:
    distinct = list(dict.fromkeys(found))
    return holds(subject, "none", "; ".join(distinct) or "none", not distinct)


def near(subject: str, expected: float, measured: float, tolerance: float, show: Format) -> Row:
    """`tolerance` is a share of `expected`. A value that is missing or zero fails, on either side."""
    deviation = measured / expected - 1 if expected > 0 else math.nan
    text = _shown(measured, show) + (f" ({deviation:+.1%})" if math.isfinite(deviation) else "")
    return holds(subject, f"{_shown(expected, show)} ± {tolerance:.0%}", text, abs(deviation) <= tolerance)


def at_most(subject: str, limit: float, measured: float, show: Format) -> Row:
    return holds(subject, f"at most {_shown(limit, show)}", _shown(measured, show), measured <= limit)


def at_least(subject: str, limit: float, measured: float, show: Format) -> Row:
    return holds(subject, f"at least {_shown(limit, show)}", _shown(measured, show), measured >= limit)


def needs_cuda(subject: str) -> Row:
    return Row(subject, "", "It needs CUDA.", "skipped")


def timed(row: Row, device_type: str) -> Row:
    """Marks a comparison of wall times. On the CPU, other work moves them, so only a missing time fails."""
    if device_type == "cuda" or _MISSING in row.expected + row.measured:
        return row
    return Row(row.subject, row.expected, row.measured, "not judged")


def _shown(value: float, show: Format) -> str:
    return show(value) if math.isfinite(value) else _MISSING
