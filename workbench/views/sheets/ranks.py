"""The table of a distributed run's ranks."""

from __future__ import annotations

from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import records
from workbench.views.sheets.columns import Column, Sheet, count, size, time, words

_MOST_ROWS = 16


def overview(run: AnalyzedRun) -> Sheet:
    """One row for each rank. With many ranks, it keeps those that are missing or work longest."""
    rows = sorted(records(run.ranks), key=lambda row: (row["status"] != "missing", -(row["own_us"] or 0)))
    rows = sorted(rows[:_MOST_ROWS], key=lambda row: row["rank_id"])
    backend = next((row["backend"] for row in rows if row["backend"]), None)

    def differing(title: str, name: str) -> list[Column]:
        return [words(title, name)] if len({row[name] for row in rows} - {None}) > 1 else []

    columns = [
        count("Rank", "rank_id"),
        *differing("Host", "host"),
        *differing("Device", "device"),
        *([words("Status", "status")] if run.meta["status"] != "complete" else []),
        time(f"Time under {backend}", "step_us"),
        time("Own work", "own_us"),
        time("In collectives", "communication_us"),
        size("Peak memory", "peak_bytes"),
        count("Graphs", "graphs"),
        *differing("Program", "program"),
    ]
    return Sheet.of(columns, rows)
