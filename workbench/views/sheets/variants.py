"""Tables of the variants of a benchmark, of its sweep, and of the candidates of a tuned run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from workbench import units
from workbench.analysis.variants.regions import written
from workbench.analysis.variants.results import Point, VariantResults
from workbench.views.sheets.columns import (
    COMPILE,
    RATIO,
    RESULT,
    Column,
    Row,
    Sheet,
    amount,
    size,
    time,
    words,
)

_ERROR = amount("Relative error", "relative_error", units.error)
_PEAK, _PRECISION = size("Peak memory", "peak_bytes"), words("Precision", "precision")


def overview(results: VariantResults) -> Sheet:
    """The one table that a summary has."""
    return candidates(results) if results.tune else sweep(results) if results.names else variants(results)


def variants(results: VariantResults, *, in_full: bool = False) -> Sheet:
    """The rows of `totals`. `in_full` adds each variant's settings, and why it has no verdict."""
    settings = results.benchmark["variants"]
    more = [Column("Settings", lambda row: settings.get(row["backend"], ""), False), words("Why", "error")]
    columns = [words("Variant", "backend"), *_measures(results), *(more if in_full else [])]
    return Sheet.of(columns, [*map(dict, results.totals.values())])


def sweep(results: VariantResults, *, in_full: bool = False) -> Sheet:
    columns = [*_swept(results), words("Variant", "backend"), *_measures(results)]
    return Sheet.of([*columns, *([words("Why", "error")] if in_full else [])], _with_points(results.points))


def candidates(results: VariantResults, labels: Sequence[str] | None = None) -> Sheet:
    """The winner comes first, and then the others by their ratios.

    It has no times, because those of different candidates come from different rounds.
    """
    winner = results.tune["winner"]
    rows = [dict(row) for label, row in results.totals.items() if labels is None or label in labels]
    rows.sort(key=lambda row: (row["backend"] != winner, row["ratio"] or float("inf")))

    def outcome(row: Row) -> str:
        return "the winner" if row["backend"] == winner else row["dropped"] or row["error"] or ""

    columns = [
        words("Candidate", "backend"),
        RATIO,
        RESULT,
        _PEAK,
        COMPILE,
        *_quality(results, rows),
        Column("Outcome", outcome, numeric=False),
    ]
    return Sheet.of(columns, rows)


def checks(results: VariantResults) -> Sheet:
    """Each row that was checked against the baseline's, or ran without a check. Wrong ones come first."""
    rows = _with_points(results.points or [Point({}, results.totals)])
    rows = [row for row in rows if row["status"] in ("ok", "mismatch") and row["check"] != "reference"]
    columns = [
        *_swept(results),
        words("Candidate" if results.tune else "Variant", "backend"),
        Column("Verdict", lambda row: "unchecked" if row["check"] == "unchecked" else row["status"], False),
        words("Check", "check"),
        _PRECISION,
        _ERROR,
        amount("Largest difference", "max_error", units.error),
        amount(results.metric_name, "metric", units.metric),
    ]
    return Sheet.of(columns, sorted(rows, key=lambda row: row["status"] == "ok"))


def _with_points(points: Sequence[Point]) -> list[dict[str, Any]]:
    """The swept values get a key of their own, because a swept name can be any word, such as "line"."""
    return [{**row, "point": point.values} for point in points for row in point.rows.values()]


def _swept(results: VariantResults) -> list[Column]:
    def column(name: str) -> Column:
        is_number = results.is_numeric(name)
        value = (lambda row: row["point"][name]) if is_number else None
        return Column(name, lambda row: written(row["point"][name]), is_number, value)

    return [*map(column, results.names)]


def _measures(results: VariantResults) -> list[Column]:
    rows = [row for label in results.labels for row in results.rows_of(label)]
    return [
        time("Step", "step_us"),
        RATIO,
        RESULT,
        time("Kernels", "kernel_us"),
        _PEAK,
        *([COMPILE] if any(row["compile_s"] for row in rows) else []),
        amount("Items/s", "items_per_s", units.rate),
        *_quality(results, rows),
    ]


def _quality(results: VariantResults, rows: Sequence[Row]) -> list[Column]:
    """The error is shown wherever a lower precision is."""
    precision = [_PRECISION, _ERROR] if any(row["precision"] for row in rows) else []
    return [*precision, amount(results.metric_name, "metric", units.metric)]
