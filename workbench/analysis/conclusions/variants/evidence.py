"""The tabs and headings under which the pages show the evidence for these sentences."""

from __future__ import annotations

from workbench.analysis.conclusions.facts import Evidence
from workbench.analysis.variants.results import VariantResults

VARIANTS_TAB, CANDIDATES_TAB, SWEEP_TAB = "Variants", "Candidates", "Sweep"
RECIPE_HEADING, CHECKS_HEADING = "Recipe", "Results against the baseline's"


def rows_tab(results: VariantResults) -> str:
    """The tab that has a row for each variant."""
    return CANDIDATES_TAB if results.tune else VARIANTS_TAB


def measurements(results: VariantResults) -> Evidence:
    return Evidence(SWEEP_TAB if results.names else rows_tab(results))


def checks(results: VariantResults) -> Evidence:
    return Evidence(rows_tab(results), heading=CHECKS_HEADING)
