"""Sums up a run that was imported from a compile log."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd

from workbench import units
from workbench.record.run import StoredRun, stored_ranks
from workbench.record.schema import make_table

TIMES = ("compile_s", "backward_s", "autotune_s")


def total_s(frames: pd.DataFrame) -> float | None:
    """The time of all compiles, with their backward graphs and autotuning. None if the log has no times."""
    times_s = frames[list(TIMES)]
    return float(times_s.sum().sum()) if times_s.notna().any().any() else None


def lookups(caches: pd.DataFrame, result: str) -> int | None:
    """Counts the lookups in Inductor's cache alone, as a graph is looked up in both."""
    results = caches.loc[caches["cache"] == "inductor", "result"]
    return int((results == result).sum()) if len(results) else None


def counts(tables: Mapping[str, pd.DataFrame]) -> str:
    frames, graphs, breaks, recompiles = (
        tables[name] if name in tables else make_table(name)
        for name in ("frames", "graphs", "breaks", "recompiles")
    )
    found = [
        units.counted(len(graphs), "graph"),
        units.counted(len(breaks), "graph break"),
        units.counted(int((~recompiles["limit_hit"]).sum()), "recompile"),
    ]
    if limits := int(recompiles["limit_hit"].sum()):
        found.append(f"{units.counted(limits, 'function')} at the recompile limit")
    if failures := int((frames["outcome"] == "failed").sum()):
        found.append(units.counted(failures, "failed compile"))
    return units.joined(found)


def headline(tables: Mapping[str, pd.DataFrame], *, partial: bool) -> str:
    if "frames" not in tables or tables["frames"].empty:
        return "The log has no compile."
    time_s = total_s(tables["frames"])
    time = "" if time_s is None else f", in {units.seconds(time_s)} of compiling"
    return f"{counts(tables)}{time}{', up to where the log is cut short' if partial else ''}."


def slowest_rank(run: StoredRun) -> int:
    ranks = stored_ranks(run)
    return max(ranks, key=lambda rank_id: total_s(ranks[rank_id].frames) or 0)


def joint_headline(run: StoredRun) -> str:
    rank_id = slowest_rank(run)
    own = run.rank(rank_id).meta["headline"].replace("The log", "the log")
    return (
        f"{units.counted(len(run.meta['ranks']), 'rank')}. On rank {rank_id}, which compiled longest: {own}"
    )
