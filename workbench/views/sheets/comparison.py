"""Tables that compare several runs."""

from __future__ import annotations

from typing import Any

from workbench import units
from workbench.analysis.comparison import ComparisonTable
from workbench.analysis.variants.regions import point_name
from workbench.record.schema import records
from workbench.views.sheets.columns import COMPILE, RATIO, Column, Sheet, amount, size, time, words

_COLUMNS = {
    "time": time("Time", "time_us"),
    "throughput": amount("Items/s", "items_per_s", units.rate),
    "memory": size("Peak memory", "peak_bytes"),
    "ratio": RATIO,
    "compile": COMPILE,
}
_BASES = {
    "graphs": "unsplit graphs",
    "parts": "a sum of parts",
    "trace": "a trace's mean step",
    "step": "a whole step",
}


def by_backend(compared: ComparisonTable, measure: str) -> Sheet:
    """A row for each run, and a column for each backend."""
    shown = _COLUMNS[measure]
    cells = {(row["run"], row["backend"]): row for row in records(compared.table)}

    def column(backend: str) -> Column:
        def text(row: Any) -> str:
            cell = cells.get((row["run"], backend))
            return "" if cell is None else shown.text(cell) if cell["status"] == "ok" else cell["status"]

        def value(row: Any) -> float | None:
            cell = cells.get((row["run"], backend))
            return shown.value(cell) if cell and shown.value else None

        return Column(backend, text, value=value)

    columns = [words("Run", "run"), *map(column, compared.table["backend"].unique())]
    return Sheet.of(columns, [{"run": label} for label in compared.labels])


def all_columns(compared: ComparisonTable) -> Sheet:
    verdict = Column("Verdict", lambda row: row["verdict"] or row["status"], numeric=False)
    leading = [words("Run", "run"), words("Device", "device"), words("Backend", "backend"), verdict]
    return Sheet.of([*leading, *_COLUMNS.values(), words("Why", "error")], records(compared.table))


def caveats(compared: ComparisonTable) -> list[str]:
    timed = compared.table.dropna(subset="time_us")
    found = [
        "Backends are timed in paired rounds only within a run. A small difference between runs may be noise."
    ]
    if timed["basis"].nunique() > 1:
        kinds = (
            f"{_BASES[str(basis)]} for {units.listed(rows['run'].unique().tolist(), 80)}"
            for basis, rows in timed.groupby("basis", sort=False)
        )
        found.append(f"The times aren't all of one kind: {'; '.join(kinds)}.")
    for label, run in zip(compared.labels, compared.runs, strict=True):
        if point := run.meta.get("benchmark", {}).get("point"):
            found.append(f"{label} is a sweep, and its figures are those at {point_name(point)}.")
        if "tune" in run.meta:
            found.append(f"The candidates of {label} were timed in different rounds, so go by their ratios.")
    machines = {str(run.meta.get("device_name") or run.meta.get("device")) for run in compared.runs}
    if len(machines) > 1:
        found.append(f"The devices differ: {'; '.join(sorted(machines))}.")
    return found
