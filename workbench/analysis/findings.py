"""Derives findings from a run's tables: what the user should know or do.

Each rule is one function, which `derive` calls.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis.contrasts import contrast_findings
from workbench.analysis.faults import with_fault
from workbench.analysis.totals import weighted_timings
from workbench.record.schema import DYNAMIC_SIZES_ERROR, Finding, Severity, by_severity, records

Tables = Mapping[str, pd.DataFrame]
_WHOLE_STEP = "the whole step"
_LARGE_GAP = 0.25
_LEAST_BUSY = 0.5
_NO_VERDICT = "The backend gets no speed verdict there."

_FAILURES: dict[str, tuple[Severity, str, str | None]] = {
    "mismatch": (
        "error",
        "gives wrong values on",
        f"{_NO_VERDICT} If this difference is acceptable, raise rtol and atol.",
    ),
    "failed": ("error", "failed on", "The traceback is in log.txt, in the run's folder."),
    "oom": (
        "error",
        "ran out of memory on",
        "Try a smaller batch, or pass end_to_end=False to hold only one subgraph in memory at a time.",
    ),
    "unavailable": ("warning", "is unavailable for", None),
}


def derive(tables: Tables, noted: Iterable[Finding]) -> list[Finding]:
    """Returns the findings that the stages `noted` and those from the rules, the most severe first."""
    measured = _measured(tables)
    found = (
        _failures(measured, records(tables["faults"]) if "faults" in tables else []),
        _parts_against_whole(tables),
        _waiting_for_launches(measured),
        contrast_findings(tables),
        _weaker_checks(measured),
        _cached_compiles(tables),
    )
    return by_severity(itertools.chain(noted, *found))


def _measured(tables: Tables) -> list[dict[str, Any]]:
    """Returns each measurement once, subgraphs first and then the whole step.

    `place` names it for messages. A failure that equal subgraphs share counts as one.
    """
    timings = tables["timings"]
    parts = records(weighted_timings(timings, tables["subgraphs"])) if len(timings) else []
    totals = records(tables["totals"])
    timed = {(p["subgraph"], p["backend"], p["phase"]): p["status"] for p in parts}

    def repeats_a_failure(part: dict[str, Any]) -> bool:
        first = timed[part["measured_as"], part["backend"], part["phase"]]
        return bool(part["subgraph"] != part["measured_as"] and part["status"] == first != "ok")

    return [
        *({**p, "place": f"{p['subgraph']} ({p['label']})"} for p in parts if not repeats_a_failure(p)),
        *({**total, "place": _WHOLE_STEP} for total in totals if total["basis"] != "parts"),
    ]


def _failures(measured: list[dict[str, Any]], faults: list[dict[str, Any]]) -> Iterator[Finding]:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in measured:
        if row["status"] in _FAILURES:
            groups.setdefault((row["backend"], row["status"]), []).append(row)
    for (backend, status), rows in groups.items():
        severity, verb, fix = _FAILURES[status]
        first, (place, *others) = rows[0], dict.fromkeys(row["place"] for row in rows)
        parts = [other for other in others if other != _WHOLE_STEP]
        more = [units.counted(len(parts), "more subgraph")] if parts else []
        places = units.joined([place, *more, *(other for other in others if other == _WHOLE_STEP)])
        if DYNAMIC_SIZES_ERROR in first["error"]:
            fix = "Pass dynamic=False, here and to torch.compile. Each set of shapes then gets its own code."
        if any(row["max_error"] == math.inf for row in rows):
            fix = _NO_VERDICT  # No tolerance accepts a NaN or an infinity.
        where = (None, None) if status == "unavailable" else (first.get("file"), first.get("line"))
        found = [row for row in faults if (row["backend"], row["status"]) == (backend, status)]
        yield with_fault(
            Finding(f"backend-{status}", severity, f"{backend} {verb} {places}", fix, *where),
            first["error"],
            found,
        )


def _parts_against_whole(tables: Tables) -> Iterator[Finding]:
    for row in records(tables["totals"]):
        if row["step_us"] is None or row["parts_us"] is None or row["basis"] == "parts":
            continue
        share = row["parts_us"] / row["step_us"]
        if share > 1 + _LARGE_GAP:
            cause = "Operators can't be fused across subgraphs, and each subgraph has its own call overhead."
        elif share < 1 - _LARGE_GAP and row["basis"] == "step":
            cause = (
                "The remaining time is in no graph: it goes to Python, guards, code at graph breaks, the "
                "loss, storing gradients, and any collectives of DDP or FSDP."
            )
        elif share < 1 - _LARGE_GAP:
            cause = (
                "A subgraph that runs alone finds its weights in the processor's cache, which makes it "
                "look faster."
            )
        else:
            continue
        message = f"Under {row['backend']}, the subgraphs add up to {share:.0%} of the whole step. {cause}"
        yield Finding(
            "parts-differ",
            "info",
            message,
            "Judge speed by the whole step, and use the subgraphs to find where the time goes.",
        )


def _waiting_for_launches(measured: list[dict[str, Any]]) -> Iterator[Finding]:
    parts = [row for row in measured if row.get("phase") and row["kernel_us"] is not None]
    for backend in dict.fromkeys(row["backend"] for row in parts):
        kernel_us, wall_us = (
            sum(row[column] * row["calls"] for row in parts if row["backend"] == backend)
            for column in ("kernel_us", "median_us")
        )
        if kernel_us < _LEAST_BUSY * wall_us:
            message = (
                f"Under {backend}, the subgraphs' kernels take {kernel_us / wall_us:.0%} of their wall time. "
                "The "
                "verdicts use wall time from an idle GPU, so here they mostly compare the cost of launching."
            )
            fix = (
                "A real step hides some of that cost. Judge by the whole step, and compare kernels by "
                "kernel_us."
            )
            yield Finding("launch-bound", "info", message, fix)


def _weaker_checks(measured: list[dict[str, Any]]) -> Iterator[Finding]:
    rows = [row for row in measured if row["status"] == "ok"]
    if backends := _backends_with(rows, check="statistical"):
        message = (
            f"{backends} draws different random numbers from eager (in dropout, for example), so the "
            "results that depend on them were compared by their distribution over many seeds."
        )
        yield Finding("randomness", "info", message, "To check every element, profile with dropout set to 0.")
    sharing = (row for row in rows if row.get("subgraph") != row.get("measured_as"))
    if backends := _backends_with(sharing, check="unchecked"):
        message = f"Some subgraphs share the times of an equal one, but weren't checked under {backends}."
        yield Finding("unchecked", "info", message, "Their rows in `timings` have the check 'unchecked'.")
    if backends := _backends_with(rows, check="partial"):
        message = (
            f"Some of eager's results change from one call to the next, so {backends} couldn't be checked "
            "on those."
        )
        fix = "Pass anything that changes between calls, such as the next batch, as an argument."
        yield Finding("not-repeatable", "warning", message, fix)


def _cached_compiles(tables: Tables) -> Iterator[Finding]:
    if backends := _backends_with(records(tables["totals"]), compile_cached=True):
        message = f"{backends} found code in a cache, so its compile time is that of a warm start."
        fix = (
            "To measure a cold start, profile it as the only Inductor backend, with TORCHINDUCTOR_CACHE_DIR "
            "set to an empty folder."
        )
        yield Finding("compile-cached", "info", message, fix)


def _backends_with(rows: Iterable[Mapping[str, Any]], **wanted: object) -> str:
    matching = (row for row in rows if all(row[column] == value for column, value in wanted.items()))
    return " and ".join(dict.fromkeys(row["backend"] for row in matching))
