"""Clauses about one variant that the headline and the summary share."""

from __future__ import annotations

from collections.abc import Sequence

from workbench import units
from workbench.analysis.speed import NOT_CHECKED
from workbench.analysis.variants.results import Row, VariantResults

PROBLEMS = {
    "mismatch": "gives wrong results",
    "oom": "runs out of memory",
    "failed": "fails",
    "unavailable": "is unavailable",
}


def without_verdict(row: Row | None) -> str:
    """Says why a row has no verdict."""
    if row is None or row["status"] == "skipped":
        return "hasn't been measured"
    return PROBLEMS.get(row["status"], "has too few rounds for a verdict")


def largest_error(rows: Sequence[Row]) -> float | None:
    return max((row["relative_error"] for row in rows if row["relative_error"] is not None), default=None)


def lower_precision(results: VariantResults, label: str) -> str:
    """As in "in bfloat16, with a relative error of 3.1e-03". It is empty at the baseline's own precision."""
    rows = [row for row in results.rows_of(label) if row["precision"]]
    if not rows:
        return ""
    precision = units.joined(list(dict.fromkeys(row["precision"] for row in rows)))
    if (error := largest_error(rows)) is None:
        return f"in {precision}, with an unknown error"
    return f"in {precision}, with a relative error of {'up to ' if rows[1:] else ''}{units.error(error)}"


def caveat(results: VariantResults, label: str) -> str:
    """What must be said wherever a variant is recommended, as clauses that follow its name, or "it"."""
    clauses = [f"computes {text}" for text in [lower_precision(results, label)] if text]
    if label != results.baseline and (doubt := NOT_CHECKED.get(results.weakest_check(label))):
        clauses.append(f"has results that {doubt}")
    return ", and ".join(clauses)


def with_caveat(text: str, results: VariantResults, label: str) -> str:
    return f"{text}; it {found}" if (found := caveat(results, label)) else text
