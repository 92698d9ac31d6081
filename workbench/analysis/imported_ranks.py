"""Compares the ranks of an imported folder of traces, and gives each of them its own findings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis import trace_findings
from workbench.analysis.steps import whole_steps
from workbench.record.schema import make_table, records

_TIMES = ["data_loading_us", "compute_us", "communication_us", "exposed_communication_us", "idle_us"]
_OF_MEANS = ("data-loading", "exposed-communication", "gpu-idle")
"""These findings are stored with the means over all ranks."""
_MOST_ALIKE = 2


def rank_table(steps: pd.DataFrame, traces: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Times are means over a rank's steps and GPUs. Without step markers, they cover its whole trace."""
    groups = whole_steps(steps).groupby("rank_id")
    table = groups[["duration_us", *_TIMES]].mean().round(3)
    table["steps"] = groups["step"].nunique()
    table["device"] = groups["device"].agg(lambda devices: ", ".join(dict.fromkeys(devices)))
    table["step_us"] = table.pop("duration_us").where(table["steps"] > 0)
    figures = {row["rank_id"]: row for row in records(table.reset_index())}
    rows = [
        {
            **figures.get(trace["rank_id"], {}),
            **{key: trace.get(key) for key in ("rank_id", "backend", "host")},
            "trace_file": trace.get("origin"),
            "status": "incomplete" if trace.get("partial") else "complete" if "partial" in trace else None,
        }
        for trace in traces
    ]
    return make_table("ranks", sorted(rows, key=lambda row: row["rank_id"]))


def own_findings(stored: pd.DataFrame, rank_id: int, read: Callable[[str], pd.DataFrame]) -> pd.DataFrame:
    """Keeps the `stored` findings that apply to one rank, and adds what its own steps show.

    `read` returns that rank's rows of a table.
    """
    rows = [
        row for row in records(stored) if row["rank_id"] in (rank_id, None) and row["code"] not in _OF_MEANS
    ]
    for found in trace_findings.derive(whole_steps(read("steps")), read("idle"), read("ops")):
        if all(row["code"] != found.code for row in rows):
            # The fix of exposed communication is to import the other ranks, which is done already.
            fix = None if found.code == "exposed-communication" else found.fix
            rows.append({**dataclasses.asdict(found), "fix": fix})
    return make_table("findings", ({**row, "rank_id": rank_id} for row in rows))


def folded(findings: pd.DataFrame) -> list[dict[str, Any]]:
    """Merges, for display, the findings that many files have in common, such as missing launches."""
    groups: dict[object, list[dict[str, Any]]] = {}
    for number, row in enumerate(records(findings)):
        groups.setdefault(number if row["rank_id"] is None else (row["code"], row["severity"]), []).append(
            row
        )
    shown = []
    for first, *rest in groups.values():
        others = [row for row in rest if row["message"] != first["message"]]
        if len(others) < _MOST_ALIKE:
            shown += [first, *others]
            continue
        whose = units.ranks_named(sorted({row["rank_id"] for row in others}))
        shown.append({**first, "message": f"{first['message']} run.findings has the like for {whose}."})
    return shown
