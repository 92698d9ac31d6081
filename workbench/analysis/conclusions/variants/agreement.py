"""The sentence about whether the variants' results agree with the baseline's, and about the user's metric."""

from __future__ import annotations

from workbench import units
from workbench.analysis.conclusions.agreement import outcome_of
from workbench.analysis.conclusions.facts import Conclusion
from workbench.analysis.conclusions.variants import evidence
from workbench.analysis.speed import NOT_CHECKED
from workbench.analysis.variants import sweep_text
from workbench.analysis.variants.regions import point_name
from workbench.analysis.variants.results import VariantResults
from workbench.analysis.variants.wording import largest_error, lower_precision

_MOST_METRICS = 5


def whether_results_agree(results: VariantResults) -> Conclusion | None:
    """Of a tuned run, it speaks only of the winner."""
    if results.tune:
        wrong, labels = [], [label for label in results.labels[1:] if label == results.tune["winner"]]
    else:
        wrong = sweep_text.problems(results, ["mismatch"]) or [
            f"{results.called(label)} gives wrong results" for label in results.wrong
        ]
        labels = [label for label in results.labels[1:] if label not in results.wrong]
    labels = [label for label in labels if results.rows_of(label)]
    clauses = [*wrong, *_agreeing(results, labels, is_first=not wrong), *_metric(results, labels)]
    return Conclusion("Results", f"{'; '.join(clauses)}.", [evidence.checks(results)]) if clauses else None


def _agreeing(results: VariantResults, labels: list[str], *, is_first: bool) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for label in labels:
        groups.setdefault((results.weakest_check(label), lower_precision(results, label)), []).append(label)
    clauses: list[str] = []
    for (check, precision), own in groups.items():
        outcome = outcome_of(check, f"those of {results.called(results.baseline)}")
        error = largest_error([row for label in own for row in results.rows_of(label)])
        if precision:
            outcome += f"{',' if check != 'elementwise' else ''} {precision}"
        elif check not in (*NOT_CHECKED, "statistical") and error is not None:
            outcome += f", with a relative error of at most {units.error(error)}" if error else " exactly"
        checks = {row["check"] for label in own for row in results.rows_of(label)}
        if check != "unchecked" and "unchecked" in checks:
            outcome += f", but weren't checked where {results.called(results.baseline)} didn't run"
        whose = "the recipe" if results.tune else units.joined([*map(results.called, own)])
        clauses.append(f"{'The' if is_first and not clauses else 'the'} results of {whose} {outcome}")
    return clauses


def _metric(results: VariantResults, labels: list[str]) -> list[str]:
    """Whether higher is better is unknown, so the values are only listed."""
    rows = [results.totals[label] for label in (results.baseline, *labels) if label in results.totals]
    values = [
        f"{units.metric(row['metric'])} under {results.called(row['backend'])}"
        for row in rows
        if row["metric"] is not None
    ]
    if not values:
        return []
    where = f" at {point_name(point)}" if (point := results.benchmark["point"]) else ""
    return [f"{results.metric_name}{where} is {units.joined(values[:_MOST_METRICS])}"]
