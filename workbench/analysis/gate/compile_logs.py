"""Checks a compile log against an earlier one. Compile times aren't checked, as they depend on the cache."""

from __future__ import annotations

from collections.abc import Iterator

from workbench.analysis.gate import new_problems
from workbench.analysis.gate.check import Check, Row
from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import records


def new_failures(baseline: AnalyzedRun, run: AnalyzedRun) -> Iterator[Check]:
    def failures(each: AnalyzedRun) -> list[Row]:
        return [row for row in records(each.frames) if row["outcome"] == "failed"]

    old, now = failures(baseline), failures(run)
    new = new_problems.unmatched(
        old, now, lambda row: (row["function"], row["error"]), lambda row: row["function"]
    )
    for row in new:
        message = f"{row['function']} now fails to compile: {row['error']}"
        yield Check("dynamo-error", "failed", message, None, len(old), len(now), row["file"], row["line"])
    if not new:
        message = f"No new failed compile: {len(old)} → {len(now)}."
        yield Check("dynamo-error", "passed", message, None, len(old), len(now))


def ranks_that_now_differ(baseline: AnalyzedRun, run: AnalyzedRun) -> Iterator[Check]:
    """The stages of a pipeline differ by design, so only more groups of ranks than before fail."""
    before, after = (each.ranks["program"].nunique() for each in (baseline, run))
    if after <= before:
        yield Check("ranks-differ", "passed", "No more ranks differ than before.", None, before, after)
        return
    for row in records(run.findings[run.findings["code"] == "ranks-differ"]):
        yield Check("ranks-differ", "failed", row["message"], None, before, after, row["file"], row["line"])
