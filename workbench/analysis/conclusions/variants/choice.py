"""The sentences about which variant to use, and about how far the search of a tuned run went."""

from __future__ import annotations

from collections import Counter

from workbench import units
from workbench.analysis.conclusions.facts import Conclusion, Facts
from workbench.analysis.conclusions.variants import evidence
from workbench.analysis.payback import describe_payback
from workbench.analysis.speed import NOT_CHECKED, speed
from workbench.analysis.variants import choice_text, recipe_text, sweep_text
from workbench.analysis.variants.results import Row, VariantResults
from workbench.analysis.variants.winners import beats, judged, recommended
from workbench.analysis.variants.wording import with_caveat

_FATES = {
    "ok": "timed",
    "skipped": "skipped",
    "mismatch": "with wrong results",
    "oom": "out of memory",
    "failed": "failed",
    "unavailable": "unavailable",
}


def which_variant(facts: Facts, results: VariantResults) -> Conclusion:
    if results.tune:
        text = _of_search(facts, results)
    elif results.names:
        failures = sweep_text.problems(results, ("failed", "unavailable"))
        text = "; ".join([sweep_text.who_wins_where(results), *failures, *sweep_text.unmeasured(results)])
    else:
        text = choice_text.why_no_verdict(results) or _of_one_size(facts, results)
    return Conclusion("Recipe" if results.tune else "Variant", f"{text}.", [evidence.measurements(results)])


def _of_one_size(facts: Facts, results: VariantResults) -> str:
    baseline, others = results.called(results.baseline), results.labels[1:]
    if (best := recommended(results)) is None:
        lead = f"{baseline} is unbeaten so far" if facts.may_go_on else f"Stay with {baseline}"
        return f"{lead}: {choice_text.how_they_fare(results, others)}"
    label = best["backend"]
    is_doubtful = best["precision"] or results.weakest_check(label) in NOT_CHECKED
    text = f"{'Consider' if is_doubtful else 'Use'} {results.called(label)}: it {speed(best, baseline)}"
    text = with_caveat(text + describe_payback(best, results.totals[results.baseline]), results, label)
    if close := [results.called(row["backend"]) for row in _close_behind(results, best)]:
        text += f"; {units.joined(close)} {'are' if close[1:] else 'is'} not clearly slower"
    return text


def _close_behind(results: VariantResults, best: Row) -> list[Row]:
    rows = judged(results, results.totals)
    return [row for row in rows if row is not best and row["verdict"] == "faster" and not beats(best, row)]


def _of_search(facts: Facts, results: VariantResults) -> str:
    if results.winner is None and facts.may_go_on:
        return "The search has no winner yet"
    return ". ".join(recipe_text.what_was_found(results, may_go_on=facts.may_go_on))


def what_was_searched(facts: Facts, results: VariantResults) -> Conclusion | None:
    rows = [row for label, row in results.totals.items() if label != results.baseline]
    if not (results.tune and rows):
        return None
    fates = Counter(_FATES[row["status"]] for row in rows)
    counts = units.joined(
        [f"{'all' if count == len(rows) > 1 else count} {fate}" for fate, count in fates.most_common()]
    )
    goal = "the lowest peak" if results.tune["goal"] == "memory" else "the shortest step"
    text = (
        f"The search for {goal} {'has' if facts.may_go_on else 'had'} {units.counted(len(rows), 'candidate')}"
    )
    text += f"{' so far' if facts.may_go_on else ''}: {counts}"
    if results.tune["is_confirmed"] and results.tune["winner"] != results.baseline:
        text += "; fresh paired rounds then confirmed the winner"
    return Conclusion("Search", f"{text}.", [evidence.measurements(results)])
