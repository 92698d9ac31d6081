"""The Sweep tab: each variant at each point."""

from __future__ import annotations

import itertools

from workbench.analysis.variants.regions import written
from workbench.analysis.variants.results import VariantResults
from workbench.views import sheets
from workbench.views.figures.sweeps import default_values, main_name, sweep_chart
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.pages.site import Site
from workbench.views.pages.variants.measures import EXPLAINED, offered


def sweep_view(site: Site, results: VariantResults) -> View:
    about = "Each ratio is to the baseline at the same point."
    about += f" Items in a step: {results.items}." if results.items else ""
    table = blocks.section("All points", sheets.variants.sweep(results, in_full=True), about)
    return [*charts(site, results), *table]


def charts(site: Site, results: VariantResults) -> View:
    """One menu chooses the measure, and each swept name that isn't on the x axis has another."""
    if not results.points:
        return [blocks.note("No point of the sweep has been measured.")]
    measures = offered(row for point in results.points for row in point.rows.values())
    x = main_name(results)
    defaults = default_values(results, x)
    values = {name: results.values_of(name) for name in defaults}

    def drawn(position: int, *chosen: int) -> View:
        measure, title = list(measures.items())[position]
        fixed = {name: values[name][n] for name, n in zip(values, chosen, strict=True)}
        return [blocks.chart(sweep_chart(results, measure, x, fixed), title), blocks.note(EXPLAINED[measure])]

    controls = [
        blocks.control("Show", measures.values()),
        *(blocks.control(name, map(written, own), own.index(defaults[name])) for name, own in values.items()),
    ]
    every = itertools.product(*(range(len(control["options"])) for control in controls))
    return [blocks.choice(site, controls, every, drawn)]
