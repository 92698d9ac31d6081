"""Says which variant is best in a benchmark without a sweep."""

from __future__ import annotations

from workbench import units
from workbench.analysis.speed import speed
from workbench.analysis.variants.results import VariantResults
from workbench.analysis.variants.winners import judged
from workbench.analysis.variants.wording import PROBLEMS, without_verdict

_MOST_NAMED = 4


def why_no_verdict(results: VariantResults) -> str | None:
    """A sentence without its full stop, or None if two variants were compared."""
    baseline, name = results.totals.get(results.baseline), results.called(results.baseline)
    if baseline and baseline["status"] in PROBLEMS:
        return f"There is no verdict, because the baseline {name} {without_verdict(baseline)}"
    if len(results.labels) == 1:
        if baseline and baseline["step_us"] is not None:
            return f"Only {name} was measured, and it takes {units.duration(baseline['step_us'])} a step"
        return f"Only {name} is in this run, and it hasn't been measured"
    if all(row["status"] == "skipped" for row in results.totals.values()):
        return "No variant has been measured"
    if len(judged(results, results.totals)) < 2:
        return f"There is no verdict: {how_they_fare(results, results.labels[1:])}"
    return None


def how_they_fare(results: VariantResults, labels: list[str]) -> str:
    """Each variant's verdict against the baseline, or why it has none. The fastest come first."""
    rows = {row["backend"]: row for row in judged(results, results.totals)}
    labels = sorted(labels, key=lambda label: rows[label]["ratio"] if label in rows else float("inf"))

    def fares(label: str) -> str:
        if label in rows:
            return speed(rows[label], results.called(results.baseline))
        return without_verdict(results.totals.get(label))

    clauses = [f"{results.called(label)} {fares(label)}" for label in labels[:_MOST_NAMED]]
    if rest := len(labels[_MOST_NAMED:]):
        clauses.append(f"the table has {units.counted(rest, 'more variant')}")
    return units.joined(clauses)
