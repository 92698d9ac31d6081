"""The page that compares several runs and links to each of them."""

from __future__ import annotations

from typing import Any

from workbench.analysis.comparison import ComparisonTable
from workbench.analysis.diff import DiffTables, sides_between
from workbench.views import figures, sheets, summary
from workbench.views.pages import blocks
from workbench.views.pages.blocks import Block, View
from workbench.views.pages.diff import diff_view
from workbench.views.pages.run import run_page
from workbench.views.pages.site import Exportable, Site

_MEASURES = {
    "time": "Time of a step",
    "throughput": "Throughput",
    "memory": "Peak memory",
    "ratio": "Time relative to each run's baseline",
    "compile": "Compile time",
}


def comparison_page(site: Site, compared: ComparisonTable) -> str:
    def make() -> Block:
        tabs = {"Runs": site.link(lambda: _runs_view(site, compared))}
        if len(compared.runs) > 1:
            tabs["Trace diff"] = site.link(lambda: _diffs_view(site, compared))
        return blocks.page(summary.title(compared), summary.about(compared), tabs, compared.table["backend"])

    return site.page(make, Exportable(compared))


def _runs_view(site: Site, compared: ComparisonTable) -> View:
    measures = sorted(_MEASURES, key=lambda name: name != summary.main_measure(compared))

    def drawn(position: int) -> View:
        name = measures[position]
        chart = blocks.chart(figures.comparison(compared, name), _MEASURES[name])
        if chart["type"] != "chart":
            return [chart]
        return [chart, blocks.table(sheets.comparison.by_backend(compared, name))]

    links: list[dict[str, Any]] = [
        {"title": label, "about": summary.headline(run), "address": run_page(site, run)}
        for label, run in zip(compared.labels, compared.runs, strict=True)
    ]
    return [
        *blocks.one_of(site, "Show", [_MEASURES[name] for name in measures], drawn),
        blocks.note("Error bars are 95% intervals against each run's own baseline."),
        *map(blocks.note, sheets.comparison.caveats(compared)),
        blocks.heading("Open a run"),
        {"type": "links", "links": links},
        *blocks.folds({"All measurements": sheets.comparison.all_columns(compared)}),
    ]


def _diffs_view(site: Site, compared: ComparisonTable) -> View:
    runs, count = compared.runs, range(len(compared.runs))
    offered = [(a, b) for a in count for b in count if a != b and (site.is_live or a == 0)]
    controls = [blocks.control("From", compared.labels), blocks.control("To", compared.labels, 1)]
    hint = "Pick two different runs." if site.is_live else "This report has only diffs from the first run."
    return [
        blocks.choice(
            site,
            controls,
            offered,
            lambda a, b: diff_view(site, DiffTables(*sides_between(runs[a], runs[b], ()))),
            hint,
        )
    ]
