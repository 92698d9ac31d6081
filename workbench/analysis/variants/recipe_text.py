"""Says what the search of a tuned run found."""

from __future__ import annotations

from workbench import units
from workbench.analysis.speed import speed
from workbench.analysis.variants.results import Row, VariantResults
from workbench.analysis.variants.wording import PROBLEMS, with_caveat


def what_was_found(results: VariantResults, *, may_go_on: bool = False) -> list[str]:
    """One or two sentences without their full stops. Until the search ends, its winner is the best so far."""
    if (winner := results.winner) is None:
        return [_without_winner(results)]
    label, is_confirmed = winner["backend"], results.tune["is_confirmed"]
    if len(results.totals) == 1 and not is_confirmed:
        return ["Only the code as it stands has been measured"]
    if label == results.baseline:
        lead = "Nothing beats" if is_confirmed else "So far, nothing has beaten"
        return [f"{lead} the code as it stands: no candidate {_would_have_won(results)}"]
    lead = "The best so far" if may_go_on else "The recipe"
    text = with_caveat(f"{lead}, {results.called(label)}, {_gains(results, winner)}", results, label)
    return [text] if is_confirmed else [text, "Fresh rounds haven't confirmed this"]


def smallest(results: VariantResults) -> Row | None:
    """The row with the lowest peak among those that aren't known to be wrong."""
    rows = (row for row in results.totals.values() if row["peak_bytes"] and row["status"] not in PROBLEMS)
    return min(rows, key=lambda row: row["peak_bytes"], default=None)


def is_limit_unmet(results: VariantResults) -> bool:
    limit, lowest = results.tune["memory_limit"], smallest(results)
    return bool(limit and lowest and lowest["peak_bytes"] > limit)


def _without_winner(results: VariantResults) -> str:
    baseline = results.totals.get(results.baseline)
    if (lowest := smallest(results)) and is_limit_unmet(results):
        return (
            f"No candidate has kept to the limit of {units.size(results.tune['memory_limit'])}: the lowest "
            f"peak is {units.size(lowest['peak_bytes'])}, under {results.called(lowest['backend'])}"
        )
    if baseline and baseline["status"] in PROBLEMS:
        return f"No winner has been chosen, and the code as it stands {PROBLEMS[baseline['status']]}"
    return "No winner has been chosen"


def _would_have_won(results: VariantResults) -> str:
    better = "needs clearly less memory" if results.tune["goal"] == "memory" else "proved faster"
    limit = results.tune["memory_limit"]
    within = f" within the limit of {units.size(limit)}" if limit else ""
    return f"with correct results {better}{within}"


def _gains(results: VariantResults, winner: Row) -> str:
    """The goal of the search comes first."""
    clauses = [_speeds(results, winner), _peak(results, winner)]
    if results.tune["goal"] == "memory":
        clauses.reverse()
    return ", and ".join(filter(None, clauses))


def _speeds(results: VariantResults, winner: Row) -> str:
    if winner["ratio"] is None:
        return "has no ratio to the code as it stands"
    text, tune = speed(winner, results.called(results.baseline)), results.tune
    if tune["against_default"] and winner["backend"] != tune["default"]:
        against = speed(tune["against_default"], results.called(tune["default"]))
        text += f" and {against.removeprefix('is ') if text.startswith('is ') else against}"
    return text


def _peak(results: VariantResults, winner: Row) -> str:
    """It is empty unless the search was about memory."""
    if not ((results.tune["goal"] == "memory" or results.tune["memory_limit"]) and winner["peak_bytes"]):
        return ""
    before = results.totals[results.baseline]["peak_bytes"]
    return f"peaks at {units.size(winner['peak_bytes'])}" + (
        f" instead of {units.size(before)}" if before else ""
    )
