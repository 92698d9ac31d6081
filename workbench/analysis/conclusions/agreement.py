"""The sentence about whether the backends' results agree with eager's."""

from __future__ import annotations

from workbench import units
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts, Row, line_of
from workbench.analysis.speed import NOT_CHECKED
from workbench.record.schema import records

_TOPIC = "Results"
CHECKS_HEADING = "Results against eager's"
_QUALIFIERS = {
    "statistical": " by their distribution only, as it draws other random numbers",
    "eager-only": " as closely as rounding can explain",
    "rounding": " up to rounding",
}


def whether_results_agree(facts: Facts) -> Conclusion | None:
    """Two NaNs agree in a check, so NaN in eager's own results comes first."""
    agreement, found = _agreement(facts), facts.whole.findings
    if not (rows := records(found[found["code"] == "non-finite"])):
        return agreement
    place = line_of(rows[0])
    text = "The results hold NaN or infinity"
    if "job" not in facts.whole.meta:
        text += " even in eager"
    if agreement is not None:
        text += f"; apart from that, {agreement.text.removesuffix('.').replace('The ', 'the ', 1)}"
    evidence = [Evidence("Source", place)] if place else []
    return Conclusion(_TOPIC, f"{text}.", [*evidence, Evidence("Summary", heading="Findings")])


def _agreement(facts: Facts) -> Conclusion | None:
    clauses = [_wrong(backend, rows) for backend, rows in facts.mismatches.items()]
    evidence = [_evidence(rows[0]) for rows in facts.mismatches.values()]
    if own_backend_is_wrong(facts):
        clauses.insert(0, "the backend that your code compiles with gives wrong results")
        evidence.insert(0, Evidence("Summary", heading="Findings"))
    by_outcome: dict[str, list[str]] = {}
    errors = []
    for backend in (row["backend"] for row in facts.totals if row["backend"] not in facts.mismatches):
        if rows := [row for row in facts.checked_rows(backend) if row["check"] != "reference"]:
            by_outcome.setdefault(_outcome(facts, backend), []).append(backend)
            errors += [row["relative_error"] for row in rows if row["relative_error"] is not None]
            evidence.append(_evidence(max(rows, key=lambda row: row["relative_error"] or 0)))
    clauses += [
        f"the results of {units.joined(backends)} {outcome}" for outcome, backends in by_outcome.items()
    ]
    if not clauses:
        return None
    text = "; ".join(clauses)
    if list(by_outcome) in (["agree with eager's"], ["agree with eager's up to rounding"]) and errors:
        text += f", with a relative error of at most {max(errors):.1e}" if max(errors) else " exactly"
    if text.startswith("the ") and not any(text.startswith(name) for name in facts.mismatches):
        text = f"T{text[1:]}"
    return Conclusion(_TOPIC, f"{text}.", evidence[:1])


def own_backend_is_wrong(facts: Facts) -> bool:
    """A backend that the job compiles with, and that isn't among the run's, has a finding and no rows."""
    named = tuple(f"{backend} gives wrong values" for backend in facts.mismatches)
    found = facts.whole.findings
    return any(
        not row["message"].startswith(named) for row in records(found[found["code"] == "backend-mismatch"])
    )


def _evidence(row: Row) -> Evidence:
    return Evidence("Backends", {"backend": row["backend"], "subgraph": row.get("subgraph")}, CHECKS_HEADING)


def _wrong(backend: str, rows: list[Row]) -> str:
    places = list(
        dict.fromkeys(f"{r['subgraph']} ({units.shortened(r['label'], 50)})" for r in rows if "subgraph" in r)
    )
    more = f" and {units.counted(len(places) - 1, 'more subgraph')}" if places[1:] else ""
    return f"{backend} gives wrong results in {places[0] if places else 'the whole step'}{more}"


def outcome_of(check: str, reference: str) -> str:
    """What a passed check says of some results. `reference` names those that they were checked against."""
    if check == "far-from-eager":
        return f"are far from {reference} in places, but no further from more precise ones"
    return NOT_CHECKED.get(check) or f"agree with {reference}{_QUALIFIERS.get(check, '')}"


def _outcome(facts: Facts, backend: str) -> str:
    check = facts.weakest_check(backend)
    outcome = outcome_of(check, "eager's")
    if check in NOT_CHECKED:
        return outcome
    if any(row["backend"] == backend and row["status"] == "ok" for row in facts.totals):
        return outcome
    rows = [row for row in facts.timings if row["backend"] == backend and row["status"] == "ok"]
    return f"{outcome} on {facts.coverage(rows)}{' so far' if facts.may_go_on else ''}"
