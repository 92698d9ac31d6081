"""The sentence about which backend to use. Only one that is correct and clearly faster is recommended."""

from __future__ import annotations

from dataclasses import dataclass

from workbench import units
from workbench.analysis import observed
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts, Row, percent
from workbench.analysis.payback import describe_payback
from workbench.analysis.speed import NOT_CHECKED, speed
from workbench.record.schema import records
from workbench.record.statistics import Ratio, combine, ratio_columns

_TOPIC = "Backend"
_STATUSES = {
    "mismatch": "gives wrong results",
    "failed": "failed",
    "oom": "ran out of memory",
    "unavailable": "is unavailable",
    "skipped": "wasn't measured on the whole step",
    "ok": "has no ratio",
}
_BASES = {"step": "", "graphs": "over the unsplit graphs, ", "parts": "as an estimate from the parts, "}


@dataclass(frozen=True)
class Choice:
    conclusion: Conclusion | None = None
    switch_to: Row | None = None
    """The row of `totals` of the backend that is recommended in place of the one in use."""
    gain: float = 0.0
    """The share of a step that this saves."""


def choose_backend(facts: Facts) -> Choice:
    if not facts.totals or facts.whole.graphs.empty:
        return Choice()
    baseline, *others = facts.totals
    if not others:
        return _said(f"Only {baseline['backend']} is in this run, so there is no backend to compare it with.")
    if _status(facts, baseline) not in ("ok", "skipped"):
        ran = [row["backend"] for row in others if _status(facts, row) == "ok"]
        rest = f", while {units.joined(ran)} ran the step" if ran else ""
        why = _STATUSES[_status(facts, baseline)]
        text = f"No backend has a verdict, because the baseline {baseline['backend']} {why}{rest}."
        return _said(text, heading="Failed or skipped")
    judged = [row for row in others if _status(facts, row) == "ok" and row["ratio"] is not None]
    waiting = [row["backend"] for row in others if _status(facts, row) == "skipped"]
    if waiting and not judged:
        return _from_subgraphs(facts, baseline["backend"], waiting)
    faster = [row for row in judged if row["verdict"] == "faster"]
    best = min(
        faster,
        key=lambda row: (facts.weakest_check(row["backend"]) in NOT_CHECKED, row["ratio"]),
        default=None,
    )
    if "job" in facts.whole.meta and (own := _jobs_row(facts)) is not baseline:
        return _for_compiled_job(facts, own, best)
    if best is None:
        reasons = units.joined([_why_not(facts, row) for row in others])
        lead = f"{baseline['backend']} is unbeaten so far" if waiting else f"Stay with {baseline['backend']}"
        is_timed = bool(judged)
        text = f"{lead}: {_basis(facts) if is_timed else ''}{reasons}."
        return _said(text, baseline["backend"], None if is_timed else "Failed or skipped")
    return _recommended(facts, best, baseline)


def _said(text: str, backend: str | None = None, heading: str | None = None) -> Choice:
    return Choice(
        Conclusion(_TOPIC, text, [Evidence("Backends", {"backend": backend} if backend else {}, heading)])
    )


def _status(facts: Facts, row: Row) -> str:
    return "mismatch" if row["backend"] in facts.mismatches else str(row["status"])


def _basis(facts: Facts) -> str:
    basis = facts.totals[0]["basis"]
    if "job" in facts.whole.meta:
        return "in replay, " + (_BASES[basis] if basis == "parts" else "")
    return _BASES[basis]


def _why_not(facts: Facts, row: Row) -> str:
    if _status(facts, row) == "ok" and row["ratio"] is not None:
        return f"{row['backend']} {speed(row, facts.totals[0]['backend'])}"
    return f"{row['backend']} {_STATUSES[_status(facts, row)]}"


def _unchecked(facts: Facts, backend: str) -> str:
    doubt = NOT_CHECKED.get(facts.weakest_check(backend))
    return f", but its results {doubt}" if doubt else ""


def _recommended(facts: Facts, best: Row, in_use: Row) -> Choice:
    baseline, name = facts.totals[0], best["backend"]
    text, gain = f"it {speed(best, baseline['backend'])}", 1 - best["ratio"] / in_use["ratio"]
    if best is baseline:
        text = f"the job's {_why_not(facts, in_use)}"
    if "job" in facts.whole.meta:
        steps = records(facts.rank.observed)
        if (typical := observed.typical_step(steps)) and not typical.caveat:
            saved_us = observed.saving_us(typical, len(steps), in_use, best)
            gain = saved_us / typical.wall_us
            text += f", so switching would save about {units.duration(saved_us)}"
            text += f" ({percent(gain)}) of a real step"
    else:
        text += describe_payback(best, baseline)
    doubt = _unchecked(facts, name)
    text = f"{'Consider' if doubt else 'Use'} {name}: {_basis(facts)}{text}{doubt}."
    return Choice(_said(text, name, "When compiling pays").conclusion, best, gain)


def _jobs_row(facts: Facts) -> Row | None:
    meta = facts.whole.meta
    names, own = meta.get("backend_names", {}), meta["job"].get("backend")
    return next((row for row in facts.totals if names.get(row["backend"], row["backend"]) == own), None)


def _for_compiled_job(facts: Facts, own: Row | None, best: Row | None) -> Choice:
    """The job doesn't run under the baseline, so a backend has to beat the job's own to be recommended."""
    baseline, *others = facts.totals
    best = best or baseline
    if own is None or _status(facts, own) != "ok" or own["ratio"] is None:
        name = facts.whole.meta["job"].get("backend")
        why = "only parts of the job are compiled"
        if name is not None:
            state = _STATUSES[_status(facts, own)] if own else "isn't among the backends"
            why = f"the job runs under {name}, which {state}"
        shown = others if best is baseline else [best]
        text = f"{_basis(facts)}{units.joined([_why_not(facts, row) for row in shown])}"
        text += "" if best is baseline else _unchecked(facts, best["backend"])
        return _said(f"The gain for the real step is unknown, because {why}; {text}.", best["backend"])
    if observed.is_clearly_faster(best, own):
        return _recommended(facts, best, own)
    name, verdict = own["backend"], speed(own, baseline["backend"])
    return _said(
        f"Stay with {name}, which the job uses: {_basis(facts)}it {verdict}{_unchecked(facts, name)}.", name
    )


def _from_subgraphs(facts: Facts, baseline: str, waiting: list[str]) -> Choice:
    """No backend has a verdict on the whole step, so this adds up the subgraphs that have one."""
    baseline_us = {(r["subgraph"], r["phase"]): r["median_us"] * r["calls"] for r in facts.finished(baseline)}
    sums: list[Row] = []
    for backend in waiting:
        rows = [
            r for r in facts.finished(backend) if r["ratio"] and baseline_us.get((r["subgraph"], r["phase"]))
        ]
        if rows:
            parts = [
                (baseline_us[r["subgraph"], r["phase"]], Ratio(r["ratio"], r["ratio_low"], r["ratio_high"]))
                for r in rows
            ]
            sums.append({"backend": backend, "rows": rows, **ratio_columns(combine(parts))})
    if not sums:
        if facts.may_go_on:
            return _said(f"The first verdict on {units.joined(waiting)} is still to come.")
        return _said(
            f"There is no verdict on {units.joined(waiting)}, as the measurements were skipped.",
            heading="Failed or skipped",
        )
    best = min(sums, key=lambda row: (row["verdict"] != "faster", row["ratio"]))
    name, lead = best["backend"], "So far, on" if facts.may_go_on else "On"
    text = (
        f"{lead} {facts.coverage(best['rows'])} and as an estimate from the parts, "
        f"{name} {speed(best, baseline)}{_unchecked(facts, name)}."
    )
    return _said(text, name)
