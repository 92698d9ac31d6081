"""The page of a benchmark or a tuned run. It has only the tabs for which the run has data."""

from __future__ import annotations

from collections.abc import Callable

from workbench.analysis.conclusions.variants.evidence import SWEEP_TAB, rows_tab
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.results import VariantResults
from workbench.views import summary
from workbench.views.figures.variants import variant_colours
from workbench.views.pages import blocks, run_index
from workbench.views.pages.blocks import Block, View
from workbench.views.pages.diff import picker_view
from workbench.views.pages.memory import memory_view
from workbench.views.pages.site import Exportable, Site
from workbench.views.pages.trace import trace_view
from workbench.views.pages.variants.overview import summary_view
from workbench.views.pages.variants.rows import rows_view
from workbench.views.pages.variants.sweep import sweep_view


def variants_page(site: Site, run: AnalyzedRun, plan: object = None) -> str:
    def make() -> Block:
        results = VariantResults.of(run)
        views: dict[str, Callable[[], View]] = {"Summary": lambda: summary_view(site, run, results)}
        if results.names:
            views[SWEEP_TAB] = lambda: sweep_view(site, results)
        views[rows_tab(results)] = lambda: rows_view(site, run, results)
        if traced := run.ops["backend"].nunique():
            views["Trace"] = lambda: trace_view(site, run, run)
        if traced > 1 or (traced and site.is_live):
            views["Trace diff"] = lambda: picker_view(site, run, run)
        if len(run.memory) or plan is not None:
            views["Memory"] = lambda: memory_view(site, run, plan)
        tabs = {title: site.link(view) for title, view in views.items()}
        page = blocks.page(run.name, summary.about(run), tabs, (), scope=run_index.scope(site, run))
        return {**page, "colours": list(variant_colours(results).items())}

    return site.page(make, Exportable(run, plan))
