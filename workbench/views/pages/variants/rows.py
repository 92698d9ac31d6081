"""The Variants tab of a benchmark, which in a tuned run is the Candidates tab."""

from __future__ import annotations

from workbench.analysis.conclusions.variants.evidence import CHECKS_HEADING
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.results import VariantResults
from workbench.views import sheets
from workbench.views.figures.variants import variant_bars
from workbench.views.pages import blocks
from workbench.views.pages.backends import about_payback
from workbench.views.pages.blocks import View
from workbench.views.pages.site import Site
from workbench.views.pages.variants.measures import EXPLAINED, offered

_DIFFERENT_ROUNDS = (
    "Each ratio comes from paired rounds with the code as it stands, but not all from the same rounds. "
    "So the winner needn't have the lowest."
)


def rows_view(site: Site, run: AnalyzedRun, results: VariantResults) -> View:
    if results.tune:
        table = blocks.section("All candidates", sheets.variants.candidates(results), _DIFFERENT_ROUNDS)
    else:
        table = blocks.section("All variants", sheets.variants.variants(results, in_full=True))
    checks = sheets.variants.checks(results)
    paybacks = sheets.run.paybacks(run) if run.totals["compile_s"].gt(0).any() and not results.tune else None
    return [
        *map(blocks.note, filter(None, [sheets.run.held_point(run)])),
        *(table if results.tune else []),
        *_charts(site, run, results),
        *([] if results.tune else table),
        *blocks.section(CHECKS_HEADING, checks, otherwise="No results have been compared."),
        *(blocks.section("When compiling pays", paybacks, about_payback(run)) if paybacks else []),
        *blocks.section("Compile time by phase", sheets.compiles.phases(run)),
    ]


def _charts(site: Site, run: AnalyzedRun, results: VariantResults) -> View:
    measures = offered(results.totals.values())
    if results.tune:
        measures = {name: title for name, title in measures.items() if name not in ("time", "throughput")}

    def drawn(position: int) -> View:
        measure, title = list(measures.items())[position]
        chart = blocks.chart(variant_bars(run, measure), title)
        return [chart, blocks.note(EXPLAINED[measure])] if chart["type"] == "chart" else [chart]

    return blocks.one_of(site, "Show", list(measures.values()), drawn) if measures else []
