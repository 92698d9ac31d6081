"""The answer without a script: what a saved notebook shows, and a report where scripts don't run."""

from __future__ import annotations

import functools
from typing import Any

import jinja2
import plotly.graph_objects as go

from workbench import units
from workbench.analysis.comparison import Comparison
from workbench.analysis.diff import Diff
from workbench.record.run import Run, is_profiled
from workbench.views import (
    comparison_sheets,
    figures,
    memory_sheets,
    rank_sheets,
    sheets,
    still,
    trace_sheets,
)
from workbench.views.sheets import Sheet
from workbench.views.subjects import Subject

_ROWS, _FINDINGS = 8, 3


@functools.cache
def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("workbench.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def about(subject: Subject) -> str:
    if isinstance(subject, Diff):
        return " · ".join(
            ["diff", "paired" if subject.paired else "unpaired", *["partial"] * subject.partial]
        )
    if isinstance(subject, Comparison):
        return "comparison"
    return " · ".join(
        [subject.id, *subject.tags, *[subject.meta["status"]] * (subject.meta["status"] != "complete")]
    )


def title(subject: Subject) -> str:
    if isinstance(subject, Diff):
        return f"{subject.a} → {subject.b}"
    return units.counted(len(subject.runs), "run") if isinstance(subject, Comparison) else subject.name


def headline(run: Run) -> str:
    return run.meta.get("headline") or "Nothing was measured."


def tables(run: Run) -> list[Sheet]:
    peaks = [] if is_profiled(run) else [memory_sheets.peaks(run), memory_sheets.segments(run)]
    return [sheets.totals(run), rank_sheets.ranks(run), trace_sheets.steps(run), *peaks]


def has_ratios(run: Run) -> bool:
    """Without a sound baseline and a sound rival, there are times at most."""
    timings = run.rank().timings
    return bool((timings["ratio"].notna() & (timings["verdict"] != "baseline")).any())


def main_figure(run: Run) -> tuple[str, go.Figure]:
    if not is_profiled(run):
        if len(run.memory):
            return "Memory", figures.memory(run)
        return "Costliest operators and kernels", figures.operators(run)
    if run.rank().timings.empty:
        return "Graphs and breaks", figures.graphs(run)
    if has_ratios(run):
        return f"Each piece against {run.meta['backends'][0]}, the costliest first", figures.backends(
            run, pieces=_ROWS
        )
    return "Where the time goes", figures.backends(run, "time", pieces=_ROWS)


def main_measure(compared: Comparison) -> str:
    return "time" if compared.table["time_us"].notna().any() else "memory"


def summary_html(subject: Subject) -> str:
    shown: dict[str, Any]
    if isinstance(subject, Diff):
        nodes = subject.nodes.head(_ROWS)
        largest = trace_sheets.diff_nodes(nodes) if len(nodes) else trace_sheets.diff_ops(subject.ops, _ROWS)
        label, figure = "Largest changes", figures.changes(subject)
        shown = {
            "tables": [trace_sheets.diff_summary(subject)],
            "findings": sheets.findings(subject.findings),
        }
        shown["largest"] = largest
    elif isinstance(subject, Comparison):
        label, figure = "Runs by backend", figures.comparison(subject, main_measure(subject))
        shown = {
            "tables": [comparison_sheets.in_full(subject)],
            "context": comparison_sheets.caveats(subject),
        }
    else:
        label, figure = main_figure(subject)
        shown = {"about": f"{subject.name} · {about(subject)}", "headline": headline(subject)}
        shown |= {
            "context": sheets.context(subject),
            "tables": tables(subject),
            "findings": sheets.findings_of(subject),
        }
        if not is_profiled(subject) and len(subject.memory):
            shown["largest"] = memory_sheets.owners(subject, _ROWS)
    chart = {"label": label, "address": still.data_uri(figure)} if figure.data else None
    return static_html(**{"about": about(subject), "headline": title(subject), "chart": chart, **shown})


def static_html(about: str, headline: str, **parts: Any) -> str:
    absent: dict[str, Any] = {"context": [], "tables": [], "findings": [], "chart": None, "largest": None}
    template = templates().get_template("summary.html")
    return units.printable(
        template.render({**absent, **parts}, about=about, headline=headline, shown=_FINDINGS)
    )
