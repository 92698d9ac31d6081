"""The tables that compare the ranks of a distributed run, or of a folder of traces."""

from __future__ import annotations

import shlex

from workbench.analysis.run import AnalyzedRun
from workbench.record.run import has_imported_ranks
from workbench.record.schema import records
from workbench.views.sheets.columns import Column, Sheet, count, size, time, words


def overview(run: AnalyzedRun) -> Sheet:
    """One row for each rank."""
    rows = records(run.ranks) if has_imported_ranks(run) or "imported" not in run.meta else []
    backend = next((row["backend"] for row in rows if row["backend"]), None)

    def differing(title: str, name: str) -> list[Column]:
        return [words(title, name)] if len({row[name] for row in rows} - {None}) > 1 else []

    if has_imported_ranks(run):
        measures = [
            count("Steps", "steps"),
            time("Step", "step_us"),
            time("Data loading", "data_loading_us"),
            time("Compute", "compute_us"),
            time("Communication", "communication_us"),
            time("Not overlapped", "exposed_communication_us"),
            time("Idle", "idle_us"),
            words("File", "trace_file"),
        ]
    else:
        measures = [
            time(f"Time under {backend}", "step_us"),
            size("Peak memory", "peak_bytes"),
            count("Graphs", "graphs"),
            *differing("Program", "program"),
        ]
    columns = [
        Column("Rank", lambda row: str(row["rank_id"]), value=lambda row: row["rank_id"]),
        *differing("Host", "host"),
        *differing("Device", "device"),
        *([words("Status", "status")] if run.meta["status"] != "complete" else []),
        *measures,
    ]
    return Sheet.of(columns, rows)


def waiting(run: AnalyzedRun) -> Sheet:
    """These times come from a slower pass than the step's, so they have a table and a total of their own."""
    rows = [row for row in records(run.ranks) if row["own_us"] is not None]
    columns = [
        count("Rank", "rank_id"),
        time("Separate pass, waiting for each collective", "pass_us"),
        time("Own work, of that pass", "own_us"),
        time("In collectives, of that pass", "communication_us"),
    ]
    return Sheet.of(columns, [{**row, "pass_us": row["own_us"] + row["communication_us"]} for row in rows])


def about(run: AnalyzedRun) -> str:
    if not has_imported_ranks(run):
        return ""
    period = "in one step" if run.ranks["step_us"].notna().any() else "over the whole trace"
    text = f"Times are {period}, as means over a rank's steps and GPUs."
    if (run.ranks["communication_us"] > 0).any():
        text += " Communication includes waiting, so the rank that the others wait for has the least."
    return text


def command(verb: str, run: AnalyzedRun, rank_id: int, *, with_path: bool = True) -> str:
    """The command that shows or reports one rank. With the run's path, it works in any folder."""
    return f"workbench {verb} {shlex.quote(str(run.path) if with_path else run.id)} --rank {rank_id}"
