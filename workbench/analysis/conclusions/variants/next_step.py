"""The sentence about the one thing to do after a benchmark or a search."""

from __future__ import annotations

from workbench import units
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts
from workbench.analysis.conclusions.next_step import FINDINGS, cure, wait_or_run_again
from workbench.analysis.conclusions.variants import evidence
from workbench.analysis.speed import NOT_CHECKED
from workbench.analysis.variants import recipe_text
from workbench.analysis.variants.results import VariantResults
from workbench.analysis.variants.winners import NO_CLEAR_WINNER, by_winners, judged, recommended
from workbench.record.schema import records

_TOPIC = "Next"


def what_to_do_next(facts: Facts, results: VariantResults) -> Conclusion | None:
    if results.tune:
        return _after_search(facts, results)
    return (
        _wrong_results(results)
        or wait_or_run_again(facts)
        or (_after_sweep(results) if results.names else _after_one_size(facts, results))
        or _first_error(facts)
        or _more_budget(facts)
    )


def _said(text: str, *links: Evidence) -> Conclusion:
    return Conclusion(_TOPIC, f"{text}.", links)


def _wrong_results(results: VariantResults) -> Conclusion | None:
    if not (wrong := results.wrong):
        return None
    text = f"Don't use {results.called(wrong[0])} until you know why its results are wrong"
    return _said(text, evidence.checks(results))


def _first_error(facts: Facts) -> Conclusion | None:
    errors = (row for row in records(facts.whole.findings) if row["severity"] == "error")
    return next((cure({**row, "file": None}) for row in errors), None)


def _more_budget(facts: Facts) -> Conclusion | None:
    if not (facts.whole.findings["code"] == "budget-spent").any():
        return None
    return _said("Run it again with a larger budget_s, because some measurements were skipped", FINDINGS)


def _doubt(results: VariantResults, label: str) -> Conclusion | None:
    """What has to be settled before a variant is used."""
    name = "the recipe" if results.tune else results.called(label)
    if label != results.baseline and results.weakest_check(label) in NOT_CHECKED:
        return _said(f"Check the results of {name} yourself before you use it", evidence.checks(results))
    if not results.tune and any(row["precision"] for row in results.rows_of(label)):
        how = f"by {results.metric_name}" if results.benchmark["metric"] else "for example with metric="
        text = f"Judge whether the lower precision of {name} is good enough, {how}, before you switch to it"
        return _said(text, evidence.checks(results))
    return None


def _after_one_size(facts: Facts, results: VariantResults) -> Conclusion | None:
    rivals = [row for row in judged(results, results.totals) if row["verdict"] != "baseline"]
    if not rivals:
        return None
    best = recommended(results)
    if best and (doubt := _doubt(results, best["backend"])):
        return doubt
    label = (best or min(rivals, key=lambda row: row["ratio"]))["backend"]
    text = f"Switch to {results.called(label)}" if best else f"Keep {results.called(results.baseline)}"
    if {results.baseline, label} <= set(facts.whole.ops["backend"]):
        whose = "" if best else f" in {results.called(label)}"
        return _said(f"{text}; the diff of the traces shows what changed{whose}", Evidence("Trace diff"))
    return _said(text, evidence.measurements(results))


def _after_sweep(results: VariantResults) -> Conclusion | None:
    groups, link = by_winners(results), evidence.measurements(results)
    if not groups:
        return None
    clear = [set(winners) for winners in groups if winners != NO_CLEAR_WINNER]
    everywhere = [label for label in results.labels if all(label in winners for winners in clear)]
    if not everywhere:
        labels = (label for label in results.labels if any(label in winners for winners in clear))
        doubt = next(filter(None, (_doubt(results, label) for label in labels)), None)
        by = units.joined(results.names)
        return doubt or _said(f"Choose the variant by {by}, because none of them is best everywhere", link)
    label = everywhere[0]
    if doubt := _doubt(results, label):
        return doubt
    name = results.called(label)
    if any(row["status"] != "ok" for point in results.points if (row := point.rows.get(label))):
        return _said(f"Use {name} at the sizes at which it runs", link)
    if label == results.baseline:
        return _said(f"Keep {name}, which nothing clearly beats at these sizes", link)
    rows = results.rows_of(label)
    if any(row["verdict"] == "slower" for row in rows):
        return _said(f"Use {name} only where it wins, because it is slower elsewhere", link)
    if all(row["verdict"] == "faster" for row in rows):
        return _said(
            f"Switch to {name}, which beats {results.called(results.baseline)} at all these sizes", link
        )
    return _said(f"Switch to {name}, which is nowhere clearly slower at these sizes", link)


def _after_search(facts: Facts, results: VariantResults) -> Conclusion | None:
    winner, tune, rows = results.winner, results.tune, evidence.measurements(results)
    if facts.may_go_on:
        return wait_or_run_again(facts)
    if winner is None:
        if recipe_text.is_limit_unmet(results):
            return _said("Raise memory_limit, or tune a smaller batch", rows)
        return wait_or_run_again(facts) or _first_error(facts)
    if winner["backend"] == results.baseline:
        text = "Keep the code as it stands; wb.profile shows which of its lines cost the most"
        return wait_or_run_again(facts) or _more_budget(facts) or _said(text, rows)
    if doubt := _doubt(results, winner["backend"]):
        return doubt
    if not tune["is_confirmed"]:
        return _said("Time the recipe yourself before you rely on it, or tune again with more time", rows)
    text = "Paste the recipe into your code, and call optimize on your model or step"
    return _said(text, Evidence("Summary", heading=evidence.RECIPE_HEADING))
