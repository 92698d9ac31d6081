"""Prepares the sentences of a run's summary for the widget, the static summary and the terminal."""

from __future__ import annotations

from typing import Any

from workbench.analysis.conclusions import Evidence, conclusions
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import has_variants, is_compile_log, is_profiled
from workbench.views.sheets.columns import place


def sentences(whole: AnalyzedRun, rank: AnalyzedRun | None = None) -> list[dict[str, Any]]:
    """`place` is the line that a sentence speaks of, for the outputs that have no links."""
    rows = []
    for found in conclusions(whole, rank):
        links = [_link(each) for each in found.evidence]
        lines = (link["label"] for link in links if link["tab"] == "Source")
        rows.append({"topic": found.topic, "text": found.text, "place": next(lines, ""), "evidence": links})
    return rows


def stored_headline(run: AnalyzedRun) -> list[str]:
    """The line by which the store lists the run. That of an unfinished run may be older than its tables."""
    if has_variants(run) or is_compile_log(run):  # The sentences say the same.
        return []
    is_final = run.meta["status"] == "complete" or not is_profiled(run)
    return [run.meta["headline"]] if is_final and run.meta.get("headline") else []


def _link(evidence: Evidence) -> dict[str, Any]:
    target = {key: value for key, value in evidence.target.items() if value is not None}
    label = evidence.heading if evidence.tab == "Summary" else evidence.tab
    return {
        "label": place(target) if evidence.tab == "Source" else label,
        "tab": evidence.tab,
        "target": target,
        "heading": evidence.heading,
    }
