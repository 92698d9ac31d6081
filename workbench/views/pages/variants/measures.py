"""The measures that the menus of a run with variants offer."""

from __future__ import annotations

from collections.abc import Iterable

from workbench.views.sheets.columns import Row

_MEASURES = {
    "time": ("Time of a step", "step_us"),
    "ratio": ("Time relative to the baseline", "ratio"),
    "throughput": ("Throughput", "items_per_s"),
    "memory": ("Peak memory", "peak_bytes"),
    "compile": ("Compile time", "compile_s"),
}
_SCALED = "Error bars are the 95% interval of the ratio to the baseline, scaled. The baseline has none."
EXPLAINED = {
    "time": _SCALED,
    "ratio": "Below 1 is faster than the baseline. Error bars are 95% intervals.",
    "throughput": _SCALED,
    "memory": "The peak of a whole step includes its parameters and inputs.",
    "compile": "Compile time leaves out each backend's one-time start-up.",
}


def offered(rows: Iterable[Row]) -> dict[str, str]:
    """Maps each measure that some row has to its title. The time is always offered."""
    rows = list(rows)
    return {
        name: title
        for name, (title, column) in _MEASURES.items()
        if name == "time" or any(row[column] for row in rows)
    }
