"""Reads from a workbench run what several checks need."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

import workbench as wb
from gpu_check import rows
from gpu_check.rows import Row


def total(run: wb.Run, backend: str, column: str) -> float:
    return float(run.totals[run.totals.backend == backend][column].item())


def statuses(run: wb.Run, backend: str, allowed: Sequence[str] = ("ok",)) -> Row:
    """Requires an allowed status of a backend's whole step and of each of its subgraphs."""
    tables = [table[table.backend == backend][["status", "error"]] for table in (run.totals, run.timings)]
    found = pd.concat(tables)
    wrong = found[~found.status.isin(allowed)]
    measured = ", ".join(f"{count} {status}" for status, count in found.status.value_counts().items())
    if len(wrong):
        measured += f": {wrong.error.iloc[0]}"
    is_right = all(map(len, tables)) and wrong.empty
    return rows.holds(
        f"Status of each row of {backend}", " or ".join(allowed), measured or "no rows", is_right
    )


def no_findings(run: wb.Run, *codes: str) -> Row:
    found = run.findings[run.findings.code.isin(codes)]
    return rows.none_of(f"Findings {', '.join(codes)}", found.code + ": " + found.message)


def launches_without_kernel(events: pd.DataFrame) -> tuple[int, int]:
    """Counts the launches of one backend's trace that have no work on the GPU, and all its launches."""
    launches = events[(events.kind == "runtime") & events.name.str.contains("Launch.*Kernel|GraphLaunch")]
    on_gpu = events[events.kind.isin(("kernel", "memcpy", "memset"))]
    return int((~launches.event.isin(on_gpu.parent.dropna())).sum()), len(launches)
