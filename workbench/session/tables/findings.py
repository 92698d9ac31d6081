"""The findings about a session's results that can't be read from its tables alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pandas as pd

from workbench.measure.settings import OUT_OF_BUDGET
from workbench.record.schema import Finding
from workbench.session.results import Results


def result_findings(results: Results, tables: Iterable[pd.DataFrame]) -> Iterator[Finding]:
    """`tables` are those with an `error` column."""
    options = results.options
    if results.replays_graphs and results.backends and options.memory and (why := results.why_no_peak()):
        message = f"{why}. So the backends' peaks for the whole step are unknown."
        yield Finding(
            "memory-by-graph",
            "info",
            message,
            "The table `observed` has the real peak. To compare the backends' peaks, use wb.profile.",
        )
    if any(table["error"].fillna("").str.endswith(OUT_OF_BUDGET).any() for table in tables):
        message = f"The budget of {options.budget_s:g} s was spent, and what remained was skipped."
        yield Finding("budget-spent", "warning", message, "Raise budget_s, or pick subgraphs with only=.")
    for outcomes in (*results.by_fingerprint.values(), results.step or {}):
        for backend, outcome in outcomes.items():
            if outcome.without_cuda_graphs:
                message = f"{backend} ran at least one graph without CUDA graphs."
                fix = "They need a GPU, and no inputs changed in place."
                yield Finding("no-cuda-graphs", "warning", message, fix)
            if outcome.trace_error is not None:
                message = f"{backend} failed in the traced pass, so it lacks ranges: {outcome.trace_error}"
                yield Finding("trace-failed", "warning", message, "Its measurements are unaffected.")
