"""Says in at most six sentences what a run shows. Each has its own module, and reads only stored tables."""

from __future__ import annotations

from workbench.analysis.conclusions.agreement import whether_results_agree
from workbench.analysis.conclusions.backend import choose_backend
from workbench.analysis.conclusions.compile_log import about_compile_log
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts
from workbench.analysis.conclusions.little_gain import why_compiling_gains_little
from workbench.analysis.conclusions.next_step import what_to_do_next
from workbench.analysis.conclusions.peak import what_holds_the_peak
from workbench.analysis.conclusions.time_spent import where_time_goes
from workbench.analysis.conclusions.variants import about_variants
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import has_variants, is_compile_log

__all__ = ["Conclusion", "Evidence", "conclusions"]


def conclusions(whole: AnalyzedRun, rank: AnalyzedRun | None = None) -> list[Conclusion]:
    """A sentence is left out if the run says nothing about its topic.

    In a distributed run, time and memory are those of `rank`. The other sentences hold for all ranks.
    """
    facts = Facts(whole, rank or whole.rank())
    if has_variants(whole):
        return about_variants(facts)
    if is_compile_log(whole):
        return about_compile_log(facts)
    time, choice = where_time_goes(facts), choose_backend(facts)
    found = [
        time,
        choice.conclusion,
        why_compiling_gains_little(facts),
        whether_results_agree(facts),
        what_holds_the_peak(facts),
        what_to_do_next(facts, choice, time),
    ]
    return [conclusion for conclusion in found if conclusion is not None]
