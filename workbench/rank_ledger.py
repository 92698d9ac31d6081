"""A rank's row in the `ranks` table: its time, apart from what it waits for, and its memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from workbench.measure.own_work import OwnWork
from workbench.record import schema
from workbench.tabulate import Ledger


def rank_table(ledger: Ledger, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    row: dict[str, Any] = {name: len(tables[name]) for name in ("graphs", "subgraphs")}
    for total in schema.records(tables["totals"])[:1]:
        row.update({key: total[key] for key in ("backend", "step_us", "peak_bytes")})
        row.update(_own_times(_pieces(ledger, total["backend"], total["basis"])))
    return schema.make_table("ranks", [row])


def _pieces(ledger: Ledger, backend: str, basis: str) -> list[tuple[OwnWork | None, Mapping[str, int]]]:
    """What the step's time is made of, each with its calls by phase."""
    if basis == "step":
        return [
            (ledger.step[backend].own_work if ledger.step and backend in ledger.step else None, {"step": 1})
        ]
    partition, measured = ledger.partition, ledger.by_fingerprint
    pieces = [replay.subgraph for replay in partition.unsplit] if basis == "graphs" else partition.subgraphs
    return [
        (
            measured[piece.fingerprint][backend].own_work if piece.fingerprint in measured else None,
            {"forward": piece.calls, "backward": piece.backward_calls},
        )
        for piece in pieces
    ]


def _own_times(pieces: list[tuple[OwnWork | None, Mapping[str, int]]]) -> dict[str, float]:
    own, communication_us = np.zeros(3), 0.0
    for work, calls in pieces:
        if work is None or any(count and phase not in work.own_us for phase, count in calls.items()):
            return {}
        for phase, times_us in work.own_us.items():
            own += calls[phase] * np.percentile(times_us, [50, 10, 90])
            communication_us += calls[phase] * float(np.median(work.communication_us[phase]))
    times = dict(zip(("own_us", "own_low_us", "own_high_us"), own.tolist(), strict=True))
    return {**times, "communication_us": communication_us} if pieces else {}
