"""This rank's row of the `ranks` table: its own time, its time in collectives, and its memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from workbench.distributed import own_work
from workbench.record import schema
from workbench.session.results import Results


def rank_table(results: Results, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    row: dict[str, Any] = {name: len(tables[name]) for name in ("graphs", "subgraphs")}
    for total in schema.records(tables["totals"])[:1]:
        row.update({key: total[key] for key in ("backend", "step_us", "peak_bytes")})
        row.update(own_work.add_up(_parts(results, total["backend"], total["basis"])))
    return schema.make_table("ranks", [row])


def _parts(
    results: Results, backend: str, basis: str
) -> list[tuple[own_work.OwnWork | None, Mapping[str, int]]]:
    """What the step's time is made of, each part with its calls by phase."""
    if basis == "step":
        outcome = (results.step or {}).get(backend)
        return [(outcome.own_work if outcome else None, {"step": 1})]
    partition, measured = results.partition, results.by_fingerprint
    subgraphs = (
        [replay.subgraph for replay in partition.unsplit] if basis == "graphs" else partition.subgraphs
    )
    return [
        (
            measured[subgraph.fingerprint][backend].own_work if subgraph.fingerprint in measured else None,
            {"forward": subgraph.calls, "backward": subgraph.backward_calls},
        )
        for subgraph in subgraphs
    ]
