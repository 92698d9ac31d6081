"""Adds to a distributed run's tables what can only be seen by comparing its ranks."""

from __future__ import annotations

import dataclasses
from typing import get_args

import pandas as pd

from workbench.analysis import ranks
from workbench.analysis.compile_log import ranks as logged_ranks
from workbench.record import parts, schema
from workbench.record.run import StoredRun, is_compile_log, stored_ranks


def across_ranks(run: StoredRun, name: str, table: pd.DataFrame) -> pd.DataFrame:
    """Completes `table`, which holds the rows of all ranks, with what a comparison of the ranks shows."""
    if is_compile_log(run):
        return logged_ranks.across_ranks(run, name, table)
    metas = {rank_id: part.meta for rank_id, part in stored_ranks(run).items()}
    if name == "ranks":
        letters = ranks.programs(run.nodes, table["rank_id"].tolist())
        lettered = schema.records(table.assign(program=table["rank_id"].map(letters)))
        return schema.make_table(name, parts.rank_rows(run.meta["ranks"], metas, lettered))
    if name == "findings":
        joint = [
            *parts.unfinished(run.meta["ranks"], metas),
            *ranks.rank_findings(run.ranks, run.subgraphs, run.nodes),
        ]
        rows = [{**dataclasses.asdict(finding), "rank_id": rank_id} for rank_id, finding in joint]
        rows += schema.records(table[table["code"] != "incomplete"])
        order = get_args(schema.Severity)
        return schema.make_table(name, sorted(rows, key=lambda row: order.index(row["severity"])))
    return table
