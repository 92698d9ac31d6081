"""Finds the fastest variants. Only a clear verdict separates two of them, so noise picks no winner."""

from __future__ import annotations

from collections.abc import Mapping

from workbench.analysis.speed import NOT_CHECKED
from workbench.analysis.variants.results import Point, Row, VariantResults
from workbench.record.statistics import Ratio

NO_CLEAR_WINNER: tuple[str, ...] = ()


def judged(results: VariantResults, rows: Mapping[str, Row]) -> list[Row]:
    """The rows with a ratio to the baseline, of the variants that are wrong nowhere."""
    wrong = results.wrong
    if results.baseline in wrong:
        return []
    return [
        row
        for label, row in rows.items()
        if row["status"] == "ok" and row["ratio"] is not None and label not in wrong
    ]


def beats(row: Row, other: Row) -> bool:
    """Each is paired only with the baseline, so two other variants differ if their intervals are apart."""
    if row["verdict"] == "baseline":
        return bool(other["verdict"] == "slower")
    if other["verdict"] == "baseline":
        return bool(row["verdict"] == "faster")
    low, high = row["ratio_low"] / other["ratio_high"], row["ratio_high"] / other["ratio_low"]
    return Ratio(row["ratio"] / other["ratio"], low, high).verdict == "faster"


def recommended(results: VariantResults) -> Row | None:
    """The fastest row of `totals` that is clearly faster than the baseline. A checked one is preferred."""
    return min(
        (row for row in judged(results, results.totals) if row["verdict"] == "faster"),
        key=lambda row: (results.weakest_check(row["backend"]) in NOT_CHECKED, row["ratio"]),
        default=None,
    )


def by_winners(results: VariantResults) -> dict[tuple[str, ...], list[Point]]:
    """Groups the points of a sweep by the variants that no other beats there.

    Where the baseline is only one of those, the key is `NO_CLEAR_WINNER`. A point at which no two variants
    were compared is left out.
    """
    groups: dict[tuple[str, ...], list[Point]] = {}
    for point in results.points:
        if len(rows := judged(results, point.rows)) > 1:
            best = tuple(row["backend"] for row in rows if not any(beats(other, row) for other in rows))
            is_open = len(best) > 1 and results.baseline in best
            groups.setdefault(NO_CLEAR_WINNER if is_open else best, []).append(point)
    return groups
