"""The table of a distributed run's ranks."""

from __future__ import annotations

from typing import Any

from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import records
from workbench.views.sheets.columns import Column, Sheet, count, size, time, words

_MOST_ROWS = 16


def overview(run: AnalyzedRun) -> Sheet:
    """One row for each rank. With many ranks, it keeps those that are missing or work longest."""
    rows = _rows(run)
    backend = next((row["backend"] for row in rows if row["backend"]), None)

    def differing(title: str, name: str) -> list[Column]:
        return [words(title, name)] if len({row[name] for row in rows} - {None}) > 1 else []

    columns = [
        count("Rank", "rank_id"),
        *differing("Host", "host"),
        *differing("Device", "device"),
        *([words("Status", "status")] if run.meta["status"] != "complete" else []),
        time(f"Time under {backend}", "step_us"),
        size("Peak memory", "peak_bytes"),
        count("Graphs", "graphs"),
        *differing("Program", "program"),
    ]
    return Sheet.of(columns, rows)


def waiting(run: AnalyzedRun) -> Sheet:
    """These times come from a slower pass than the step's, so they have a table and a total of their own."""
    rows = [row for row in _rows(run) if row["own_us"] is not None]
    columns = [
        count("Rank", "rank_id"),
        time("Separate pass, waiting for each collective", "pass_us"),
        time("Own work, of that pass", "own_us"),
        time("In collectives, of that pass", "communication_us"),
    ]
    return Sheet.of(columns, [{**row, "pass_us": row["own_us"] + row["communication_us"]} for row in rows])


def _rows(run: AnalyzedRun) -> list[dict[str, Any]]:
    rows = sorted(records(run.ranks), key=lambda row: (row["status"] != "missing", -(row["own_us"] or 0)))
    return sorted(rows[:_MOST_ROWS], key=lambda row: row["rank_id"])
