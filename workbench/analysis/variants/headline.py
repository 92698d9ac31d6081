"""Summarizes a run with variants in a sentence or three."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis.speed import speed
from workbench.analysis.variants import choice_text, recipe_text, sweep_text
from workbench.analysis.variants.results import VariantResults
from workbench.analysis.variants.winners import recommended
from workbench.analysis.variants.wording import PROBLEMS, with_caveat

_MOST_PROBLEMS = 3


def headline(totals: pd.DataFrame, sweep: pd.DataFrame, meta: Mapping[str, Any]) -> str:
    """It doesn't depend on the run's status, and holds for a run that is still being measured."""
    results = VariantResults(totals, sweep, meta)
    if results.tune:
        sentences = recipe_text.what_was_found(results)
    elif results.names:
        problems = [*sweep_text.problems(results)[:_MOST_PROBLEMS], *sweep_text.unmeasured(results)]
        sentences = [sweep_text.who_wins_where(results), "; ".join(problems)]
    else:
        sentences = _of_one_size(results)
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def _of_one_size(results: VariantResults) -> list[str]:
    baseline = results.called(results.baseline)
    if why := choice_text.why_no_verdict(results):
        return [why]
    if (best := recommended(results)) is None:
        return [f"Nothing clearly beats {baseline}: {choice_text.how_they_fare(results, results.labels[1:])}"]
    label = best["backend"]
    problems = [
        f"{results.called(other)} {PROBLEMS[row['status']]}"
        for other, row in results.totals.items()
        if row["status"] in PROBLEMS
    ]
    return [
        with_caveat(f"{results.called(label)} {speed(best, baseline)}", results, label),
        units.joined(problems[:_MOST_PROBLEMS]),
    ]
