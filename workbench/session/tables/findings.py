"""The findings about a session's results that can't be read from its tables alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pandas as pd

from workbench.measure.settings import OUT_OF_BUDGET
from workbench.record.schema import Finding
from workbench.session.results import Results
from workbench.session.tables.graphs import subgraph_row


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
    yield from _far_from_eager(results)
    for outcomes in (*results.by_fingerprint.values(), results.step or {}):
        for backend, outcome in outcomes.items():
            if outcome.without_cuda_graphs:
                message = f"{backend} ran at least one graph without CUDA graphs."
                fix = "They need a GPU, and no inputs changed in place."
                yield Finding("no-cuda-graphs", "warning", message, fix)
            if outcome.trace_error is not None:
                message = f"{backend} failed in the traced pass, so it lacks ranges: {outcome.trace_error}"
                yield Finding("trace-failed", "warning", message, "Its measurements are unaffected.")


def _far_from_eager(results: Results) -> Iterator[Finding]:
    for backend in results.backends:
        remarks = [
            (subgraph, outcomes[backend].remark)
            for subgraph, outcomes in (*results.checked.items(), (None, results.step or {}))
            if backend in outcomes and outcomes[backend].remark
        ]
        for subgraph, remark in remarks[:1]:
            others = f" The same holds in {len(remarks) - 1} more." if remarks[1:] else ""
            message = (
                f"Under {backend}, on {subgraph.title if subgraph else 'the whole step'}, {remark}.{others}"
            )
            fix = (
                "The result depends on rounding, and a compiler may skip a cast to a lower precision. If "
                "your code relies on that cast, set torch._inductor.config.emulate_precision_casts = True."
            )
            row = subgraph_row(subgraph, subgraph) if subgraph else {}
            yield Finding("far-from-eager", "warning", message, fix, row.get("file"), row.get("line"))
