"""The table of how each backend's results compare with eager's."""

from __future__ import annotations

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import CHECKS, records
from workbench.views.sheets.columns import Column, Row, Sheet, amount, words


def checks(run: AnalyzedRun) -> Sheet:
    """The whole step, and the worst row of each set of equal subgraphs. The worst come first."""
    subgraphs = {row["subgraph"]: row for row in records(run.subgraphs)}
    whole = [row for row in records(run.totals) if row["basis"] != "parts"]
    judged = [row for row in (*whole, *records(run.timings)) if _is_judged(row)]
    worst: dict[tuple[str, str | None], dict[str, object]] = {}
    for row in sorted(judged, key=_worst_first):
        subgraph = subgraphs.get(row.get("subgraph"))
        title = "the whole step" if row.get("basis") == "step" else "the unsplit graphs"
        title = f"{subgraph['subgraph']} {subgraph['label']}" if subgraph else title
        shared = subgraph["measured_as"] if subgraph else None
        worst.setdefault((row["backend"], shared), {**row, "subgraph": shared, "phase": None, "title": title})
    columns = [
        words("Backend", "backend"),
        words("In", "title"),
        Column(
            "Verdict",
            lambda row: "unchecked" if row["check"] == "unchecked" else row["status"],
            numeric=False,
        ),
        words("Check", "check"),
        amount("Relative error", "relative_error", units.error),
        amount("Largest difference", "max_error", units.error),
    ]
    return Sheet.of(columns, list(worst.values()))


def _is_judged(row: Row) -> bool:
    return bool(row["status"] in ("ok", "mismatch") and row["check"] != "reference")


def _worst_first(row: Row) -> tuple[bool, int, float]:
    return row["status"] == "ok", CHECKS.index(row["check"] or "unchecked"), -(row["relative_error"] or 0)
