"""The sentence about why compiling gained little, and what to do about that."""

from __future__ import annotations

from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts
from workbench.analysis.speedup.explanation import Explanation, explain
from workbench.analysis.speedup.shares import HEADING, shares_by_backend


def explanation_of(facts: Facts) -> Explanation | None:
    run = facts.rank
    if run.breakdown.empty:
        return None
    tables = {name: getattr(run, name) for name in ("totals", "breakdown", "breaks", "observed")}
    found = explain(tables, run.meta)
    return None if found is None or found.best["backend"] in facts.mismatches else found


def evidence_of(explanation: Explanation) -> list[Evidence]:
    return [Evidence("Backends", {"backend": explanation.best["backend"]}, HEADING)]


def why_compiling_gains_little(facts: Facts) -> Conclusion | None:
    if facts.rank.graphs.empty and (
        shares := next(iter(shares_by_backend(facts.rank.breakdown).values()), None)
    ):
        text = f"With no graph, compiling changes nothing; the traced time is {shares.in_words()}."
        return Conclusion("Why", text, [Evidence("Backends", heading=HEADING)])
    if (found := explanation_of(facts)) is None or (sentence := found.sentence()) is None:
        return None
    return Conclusion("Why", sentence, evidence_of(found))
