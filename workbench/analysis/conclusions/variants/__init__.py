"""The sentences that open the summary of a benchmark or a tuned run."""

from __future__ import annotations

from workbench.analysis.conclusions.facts import Conclusion, Facts
from workbench.analysis.conclusions.variants.agreement import whether_results_agree
from workbench.analysis.conclusions.variants.choice import what_was_searched, which_variant
from workbench.analysis.conclusions.variants.next_step import what_to_do_next
from workbench.analysis.conclusions.variants.peak import how_peaks_compare
from workbench.analysis.variants.results import VariantResults


def about_variants(facts: Facts) -> list[Conclusion]:
    results = VariantResults.of(facts.whole)
    found = [
        which_variant(facts, results),
        what_was_searched(facts, results),
        whether_results_agree(results),
        how_peaks_compare(facts, results),
        what_to_do_next(facts, results),
    ]
    return [conclusion for conclusion in found if conclusion is not None]
