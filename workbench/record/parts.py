"""A distributed run is a folder with one part for each rank.

Each part is a run of its own, and the parts are joined when the run is read.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.record import files, schema
from workbench.record import folder as layout
from workbench.units import ranks_named


def write_manifest(folder: Path, name: str, ranks: Sequence[int], meta: Mapping[str, Any]) -> None:
    """Writes the manifest of the whole run. Every rank writes it, so that it exists whichever rank dies."""
    manifest = {
        "format": layout.FORMAT_VERSION,
        "id": folder.name,
        "name": name,
        "meta": {"status": "incomplete", **meta},
        "tables": [],
        "code": {},
        "parts": list(ranks),
    }
    files.write(folder / layout.MANIFEST, json.dumps(manifest, indent=1).encode())


def narrowed(manifest: Mapping[str, Any], rank_id: int) -> dict[str, Any]:
    """Returns the manifest of one rank of imported traces, whose tables hold the rows of all ranks."""
    traces = [trace for trace in manifest["traces"] if trace["rank_id"] == rank_id]
    own = {
        key: trace[key] for trace in traces for key in ("device", "device_name", "partial") if key in trace
    }
    meta = {**manifest["meta"], **own, "ranks": [rank_id], "rank_id": rank_id, "headline": ""}
    meta["status"] = "incomplete" if meta.get("partial") else "complete"
    return {**manifest, "meta": meta, "traces": traces}


def joined_meta(manifest: Mapping[str, Any], parts: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the metadata of the whole run. `parts` has the metadata of each rank that stored any."""
    first, ranks = next(iter(parts)), manifest["parts"]
    is_complete = all(parts.get(rank, {}).get("status") == "complete" for rank in ranks)
    own = {key: value for key, value in parts[first].items() if key not in ("rank_id", "host", "lost")}
    partial = f"On rank {first}: {own['headline']}" if own.get("headline") else ""
    return {
        **own,
        **manifest["meta"],
        "headline": manifest["meta"].get("headline", partial) if is_complete else partial,
        "ranks": ranks,
        "status": "complete" if is_complete else "incomplete",
        "missing_ranks": list(_missing(ranks, parts)),
    }


def _missing(ranks: Sequence[int], parts: Mapping[int, Mapping[str, Any]]) -> dict[int, str]:
    """Returns the ranks that kept the run from finishing, each with the reason."""
    reports = [meta["lost"] for meta in parts.values() if meta.get("lost")]
    reported = {rank: report["why"] for report in reports for rank in report["ranks"]}
    # A rank that reported losing another rank wasn't the first to fail.
    if first := {rank: why for rank, why in reported.items() if not parts.get(rank, {}).get("lost")}:
        return first
    unfinished = (rank for rank in ranks if parts.get(rank, {}).get("status") != "complete")
    stopped = {rank: parts.get(rank, {}).get("stopped_by") for rank in unfinished}
    return {
        rank: why.removeprefix("it ") if why else "was killed, or is still running"
        for rank, why in stopped.items()
    }


def unfinished(
    ranks: Sequence[int], parts: Mapping[int, Mapping[str, Any]]
) -> list[tuple[int, schema.Finding]]:
    """Returns a finding for each way in which ranks ended early, with the first rank that it applies to."""
    groups: dict[tuple[str, str | None], list[int]] = {}
    for rank, why in _missing(ranks, parts).items():
        groups.setdefault((why.rstrip("."), parts.get(rank, {}).get("activity")), []).append(rank)
    fix = "The results that each rank had measured are kept. See the missing rank's own output for details."
    found = []
    for (why, activity), group in groups.items():
        doing = f"It was {activity}." if activity else "It had stored nothing."
        each = "it" if len(group) == 1 else "each"
        message = f"This run is incomplete without {ranks_named(group)}: {each} {why}. {doing}"
        found.append((group[0], schema.Finding("incomplete", "error", message, fix)))
    return found


def rank_rows(
    ranks: Sequence[int], parts: Mapping[int, Mapping[str, Any]], stored: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Returns the rows of the `ranks` table, including rows for the ranks that stored none."""
    rows, missing = {row["rank_id"]: row for row in stored}, _missing(ranks, parts)
    return [
        {
            **rows.get(rank, {}),
            **{key: parts.get(rank, {}).get(key) for key in ("host", "device", "activity")},
            "status": "missing" if rank in missing else parts.get(rank, {}).get("status", "incomplete"),
            "rank_id": rank,
        }
        for rank in ranks
    ]
