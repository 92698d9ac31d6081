"""The section of the Backends tab that says where each backend's time is."""

from __future__ import annotations

from collections.abc import Sequence

from workbench import units
from workbench.analysis.conclusions.facts import percent
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.speedup.attribution import PARTS
from workbench.analysis.speedup.explanation import describe_bounds, describe_overhead, why_unknown
from workbench.analysis.speedup.shares import HEADING, TITLES, Shares, shares_by_backend
from workbench.record.schema import OBSERVED, records
from workbench.views.figures.breakdown import stacked_shares
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.sheets.columns import Column, Row, Sheet, words

_ABOUT = {
    "step": "The whole step under the profiler. Judge speed by the timed rounds above.",
    "graphs": "The graphs in replay under the profiler, without the rest of the step.",
}


def breakdown_section(run: AnalyzedRun) -> View:
    if not (shares := list(shares_by_backend(run.breakdown).values())):
        reason = why_unknown(run.meta) if len(run.meta["backends"]) > 1 else None
        return [blocks.heading(HEADING), blocks.note(f"This is unknown, because {reason}.")] if reason else []
    about = _ABOUT.get(shares[0].basis, "")
    if shares[-1].basis == OBSERVED:
        about += " The row observed is the job's typical step, divided as its profiled steps were."
    names = run.meta.get("backend_names", {})
    bounded = (each for each in shares if each.basis == OBSERVED or names.get(each.backend) == "eager")
    notes = [*(text for each in bounded for text in describe_bounds(each))]
    notes += describe_overhead(shares, records(run.totals))
    return [
        blocks.heading(HEADING, about.strip()),
        blocks.chart(stacked_shares(shares), HEADING),
        *([blocks.note(" ".join(notes))] if notes else []),
        *blocks.folds({"Each part in detail": _details(shares)}),
    ]


def _details(shares: Sequence[Shares]) -> Sheet:
    def column(each: Shares) -> Column:
        def text(row: Row) -> str:
            time_us = each.times_us.get(row["label"], 0)
            return f"{units.duration(time_us)} ({percent(time_us / each.total_us)})" if time_us else "0"

        return Column(each.backend, text, value=lambda row: each.times_us.get(row["label"], 0))

    labels = dict.fromkeys(label for each in shares for label in each.times_us)
    rows = [
        {"label": label, "title": TITLES[label.part], "detail": label.detail}
        for label in sorted(labels, key=lambda label: PARTS.index(label.part))
    ]
    return Sheet.of([words("Part", "title"), words("Of", "detail"), *map(column, shares)], rows)
