"""Tables of a compile log's compiles, cache lookups and ranks."""

from __future__ import annotations

from workbench import units
from workbench.analysis import compile_log
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import stored_ranks
from workbench.record.schema import records
from workbench.views.sheets.columns import PLACE, Column, Sheet, amount, count, words

MOST_ROWS = 1000
_CACHES = {"inductor": "Inductor", "aot_autograd": "AOTAutograd"}


def frames(run: AnalyzedRun) -> Sheet:
    """In the log's order. Of a long list, it keeps the compiles that went wrong or took longest."""
    rows = records(run.frames)
    by_interest = sorted(
        range(len(rows)),
        key=lambda n: (rows[n]["outcome"] in ("compiled", "no-graph"), -(rows[n]["compile_s"] or 0)),
    )
    columns = [
        words("Compile", "compile_id"),
        words("Function", "function"),
        PLACE,
        words("Outcome", "outcome"),
        words("Graph", "graph"),
        amount("Time", "compile_s", units.seconds),
        amount("Backward", "backward_s", units.seconds),
        amount("Autotuning", "autotune_s", units.seconds),
        count("Triton kernels", "triton_kernels"),
        words("Collectives", "collectives"),
        words("Error", "error"),
    ]
    return Sheet.of(columns, [rows[n] for n in sorted(by_interest[:MOST_ROWS])])


def caches(run: AnalyzedRun) -> Sheet:
    columns = [
        words("Compile", "compile_id"),
        words("Function", "function"),
        Column("Cache", lambda row: _CACHES.get(row["cache"], ""), numeric=False),
        words("Result", "result"),
        amount("Time saved", "saved_s", units.seconds),
        words("Reason", "reason"),
    ]
    return Sheet.of(columns, records(run.caches.head(MOST_ROWS)))


def ranks(run: AnalyzedRun) -> Sheet:
    """One row for each rank. Ranks with the same letter under "Program" compiled the same."""
    parts = stored_ranks(run)
    rows = [
        {
            **row,
            "log": "" if row["status"] == "complete" else "cut short",
            "time_s": compile_log.total_s(part.frames),
            "breaks": len(part.breaks),
            "recompiles": int((~part.recompiles["limit_hit"]).sum()),
            "failures": int((part.frames["outcome"] == "failed").sum()) or None,
            "misses": compile_log.lookups(part.caches, "miss"),
        }
        for row in records(run.ranks)
        for part in [parts[row["rank_id"]]]
    ]
    columns = [
        count("Rank", "rank_id"),
        words("Program", "program"),
        words("Log", "log"),
        amount("Compile time", "time_s", units.seconds),
        count("Graphs", "graphs"),
        count("Breaks", "breaks"),
        count("Recompiles", "recompiles"),
        count("Failed", "failures"),
        count("Cache misses", "misses"),
    ]
    return Sheet.of(columns, rows)
