"""Says at which points of a sweep each variant wins, and at which it doesn't run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from workbench.analysis.variants.regions import region
from workbench.analysis.variants.results import Point, VariantResults
from workbench.analysis.variants.winners import NO_CLEAR_WINNER, by_winners, judged
from workbench.analysis.variants.wording import PROBLEMS, caveat

_MOST_GROUPS = 4


def who_wins_where(results: VariantResults) -> str:
    """One sentence without its full stop. The variant that wins at the sweep's end comes first."""
    groups, baseline = by_winners(results), results.called(results.baseline)
    if len(results.labels) == 1:
        return f"Only {baseline} is in this run, so there is nothing to compare it with"
    if not groups:
        return "No two variants have been compared at any point"
    undecided = groups.pop(NO_CLEAR_WINNER, [])
    if not groups:
        where = region(results, undecided, is_negated=True)
        if len(results.labels) == 2:
            other = results.called(results.labels[1])
            return f"There is no clear difference between {other} and {baseline} {where}"
        return f"No variant is clearly faster than {baseline} {where}"
    order = sorted(groups, key=lambda winners: -results.points.index(groups[winners][-1]))
    shown = order if len(order) <= _MOST_GROUPS else [winners for winners in order if len(winners) == 1]
    clauses = [_wins(results, winners, groups[winners]) for winners in shown]
    if shared := [point for winners in order if winners not in shown for point in groups[winners]]:
        clauses.append(f"several variants share the lead over {baseline} {region(results, shared)}")
    if undecided:
        words = (
            "there is no clear difference"
            if len(results.labels) == 2
            else f"nothing clearly beats {baseline}"
        )
        clauses.append(f"{words} {region(results, undecided)}")
    for label in dict.fromkeys(label for winners in shown for label in winners):
        if found := caveat(results, label):
            clauses.append(f"{results.called(label)} {found}")
    text = "; ".join(clauses)
    return text if shown else f"S{text[1:]}"


def _wins(results: VariantResults, winners: tuple[str, ...], points: Sequence[Point]) -> str:
    is_pair = len(results.labels) == 2
    if winners == (results.baseline,):
        rivals = ([row for row in judged(results, p.rows) if row["verdict"] != "baseline"] for p in points)
        gains = [min(row["ratio"] for row in rows) for rows in rivals]
        other = results.called(results.labels[1]) if is_pair else "the next"
    else:
        gains = [1 / min(point.rows[label]["ratio"] for label in winners) for point in points]
        other = results.called(results.baseline)
    span = " to ".join(dict.fromkeys(f"{gain:.2f}×" for gain in (min(gains), max(gains))))
    who = " or ".join(map(results.called, winners))
    return (
        f"{who} is {'faster' if is_pair else 'fastest'} {region(results, points)} ({span} as fast as {other})"
    )


def unmeasured(results: VariantResults) -> list[str]:
    """A clause about the points that were skipped, or are still to come, unless those are all or none."""
    points = results.points
    count = sum(all(row["status"] == "skipped" for row in point.rows.values()) for point in points)
    verb = "hasn't" if count == 1 else "haven't"
    return (
        [f"{count:,} of the {len(points):,} points {verb} been measured"] if 0 < count < len(points) else []
    )


def problems(results: VariantResults, statuses: Iterable[str] = PROBLEMS) -> list[str]:
    """A clause for each variant that has one of these statuses somewhere."""
    return [
        f"{results.called(label)} {PROBLEMS[status]} {region(results, points)}"
        for status in statuses
        for label in results.labels
        if (points := results.points_where(label, status))
    ]
