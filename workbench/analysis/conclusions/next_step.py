"""The sentence about the one thing to do next.

Wrong results come first, then errors, and then whichever saves more: another backend, or a finding's cure.
"""

from __future__ import annotations

import re

from workbench import units
from workbench.analysis.conclusions.agreement import CHECKS_HEADING, own_backend_is_wrong
from workbench.analysis.conclusions.backend import Choice
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts, Row, line_of
from workbench.analysis.conclusions.little_gain import evidence_of, explanation_of
from workbench.analysis.faults import repro_call
from workbench.analysis.finding_costs import Scale, describe_cost
from workbench.analysis.speed import NOT_CHECKED
from workbench.record.schema import records

_TOPIC = "Next"
FINDINGS = Evidence("Summary", heading="Findings")
_SENTENCE_END = re.compile(r"(?<=[^.])\.\s+(?=[A-Z])")
_CAPITAL = re.compile(r"^(?!Dynamo|Thunder|Python|Inductor)[A-Z](?=[a-z]*\b)")
_ACTIONS = {
    "non-finite": "Remove the first NaN or infinity",
    "graph-break": "Remove the costliest graph break",
    "recompile": "Stop the costliest recompiles",
    "recompile-limit": "Keep under the recompile limit",
    "data-loading": "Shorten the wait for data",
    "memory-growth": "Stop the growth of memory",
    "slow-steps": "Remove the cause of the slow steps",
    "straggler": "Speed up the rank that the others wait for",
    "gpu-idle": "Keep the GPU busy",
    "exposed-communication": "Overlap communication with compute",
    "fragmentation": "Reduce the fragmentation",
    "activation-memory": "If memory is tight, save fewer activations",
    "out-of-memory": "Make room for the request that ran out of memory",
    "slow-kernel": "Avoid the kernel that is slower than eager",
    "no-graphs": "Get a graph captured",
    "dynamo-error": "Fix the error that stops Dynamo",
    "grad-enabled": "Turn off autograd, which this step doesn't use",
    "checkpoint-no-saving": "Rearrange the checkpoints, which save no memory",
}
_WORTH_FIXING = 0.05
"""The least share of a step, or of its peak, for which a finding is the next thing to do."""
_LONGEST_CURE = 220


def what_to_do_next(facts: Facts, choice: Choice, time: Conclusion | None) -> Conclusion | None:
    return (
        _wrong_results(facts)
        or _non_finite(facts)
        or wait_or_run_again(facts)
        or _findings_or_backend(facts, choice)
        or _measure_or_rewrite(facts, time)
    )


def _wrong_results(facts: Facts) -> Conclusion | None:
    for fault in records(facts.rank.faults):
        if (fault["status"], fault["result"]) == ("mismatch", "found"):
            text = (
                f"Don't use {fault['backend']} until its fault is fixed. The finding has the line, and "
                f"{repro_call(fault)} writes a script that shows it."
            )
            return Conclusion(_TOPIC, text, [FINDINGS])
    if own_backend_is_wrong(facts):
        text = "Add the backend that your code compiles with to `backends`, to find where it goes wrong."
        return Conclusion(_TOPIC, text, [FINDINGS])
    for backend, (first, *_) in facts.mismatches.items():
        text = f"Don't use {backend} until you know why its results are wrong"
        if subgraph := first.get("subgraph"):
            text += (
                f": run.write_repro({subgraph!r}, {backend!r}, 'repro.py') writes that subgraph as a script"
            )
        target = {"backend": backend, "subgraph": subgraph}
        return Conclusion(_TOPIC, f"{text}.", [Evidence("Backends", target, CHECKS_HEADING)])
    return None


def _non_finite(facts: Facts) -> Conclusion | None:
    return next((cure(row) for row in records(facts.whole.findings) if row["code"] == "non-finite"), None)


def wait_or_run_again(facts: Facts) -> Conclusion | None:
    if not facts.is_unfinished:
        return None
    text = "Run it again, because this run was stopped before its end."
    if facts.may_go_on:
        text = "Wait for the remaining measurements, or run it again if its process has ended."
    return Conclusion(_TOPIC, text, [FINDINGS])


def _findings_or_backend(facts: Facts, choice: Choice) -> Conclusion | None:
    findings, scale = records(facts.whole.findings), Scale.of(facts.whole)
    # A backend's failure can wait if another one is worth switching to.
    errors = [
        row
        for row in findings
        if row["severity"] == "error" and not (choice.switch_to and row["code"].startswith("backend-"))
    ]
    # What keeps every graph from being captured is usually a break, whose own cure says more.
    breaks = [row for row in findings if (row["code"], row["severity"]) == ("graph-break", "warning")]
    if errors and errors[0]["code"] == "no-graphs" and breaks:
        return cure(breaks[0])
    if errors:
        return cure(errors[0])
    warnings = [row for row in findings if row["severity"] == "warning" and row["code"] in _ACTIONS]
    for row in warnings:
        share = scale.share(row)
        if share is not None and share >= max(choice.gain, _WORTH_FIXING):
            return cure(row)
    if choice.switch_to is not None:
        return _switch(facts, choice.switch_to)
    unknown = [
        row
        for row in warnings
        if scale.share(row) is None and row["code"] not in ("graph-break", "recompile")
    ]
    remaining = [*unknown, *(row for row in findings if row["code"] == "activation-memory")]
    return cure(remaining[0]) if remaining else None


def _sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(" ".join(text.split()).removesuffix("."))


def _as_clauses(text: str) -> str:
    """Joins as many of the text's sentences as fit, and at least the first, so that they continue another."""
    first, *rest = (_CAPITAL.sub(lambda found: found[0].lower(), each) for each in _sentences(text))
    for clause in rest:
        if len(first) + len(clause) > _LONGEST_CURE:
            break
        first += f"; {clause}"
    return first


def cure(finding: Row, action: str | None = None) -> Conclusion:
    if (text := action or _ACTIONS.get(finding["code"])) is None:
        text = f"Resolve the first error: {units.shortened(_sentences(finding['message'])[0], 200)}"
    else:
        text += f" ({cost})" if (cost := describe_cost(finding)) else ""
        words = (finding["fix"] or "").partition("\n")[0]  # The other lines are a diff.
        text += f": {_as_clauses(words)}" if words else ""
    place = line_of(finding)
    return Conclusion(_TOPIC, f"{text}.", [*([Evidence("Source", place)] if place else []), FINDINGS])


def _switch(facts: Facts, row: Row) -> Conclusion:
    label = row["backend"]
    evidence = [Evidence("Backends", {"backend": label}, "When compiling pays")]
    if facts.weakest_check(label) in NOT_CHECKED:
        text = f"Check the results of {label} before you use it; the findings say why that couldn't be done."
        return Conclusion(_TOPIC, text, [FINDINGS])
    if row["basis"] == "parts":
        text = f"Confirm the gain of {label} on the whole step, with end_to_end=True and no budget_s."
    elif facts.whole.meta.get("backend_names", {}).get(label) == "inductor":
        text = "Compile the step with torch.compile, whose default backend is inductor."
    else:
        text = f"Run the step under {label}."
    return Conclusion(_TOPIC, text, evidence)


def _measure_or_rewrite(facts: Facts, time: Conclusion | None) -> Conclusion | None:
    meta = facts.whole.meta
    if "estimated" in meta:
        return Conclusion(
            _TOPIC, "If this peak fits, measure the real step with wb.profile.", [Evidence("Memory")]
        )
    if "imported" in meta or facts.whole.graphs.empty:
        return None
    if len(facts.totals) < 2:
        text = "Profile it with backends=('eager', 'inductor'), to learn what compiling gains."
        return Conclusion(_TOPIC, text, [Evidence("Backends")])
    if any(row["status"] == "skipped" for row in facts.totals):
        text = "Profile it without only= and budget_s, to get a verdict on the whole step."
        return Conclusion(_TOPIC, text, [Evidence("Backends", heading="Failed or skipped")])
    if (explanation := explanation_of(facts)) and (advice := explanation.advice()):
        return Conclusion(_TOPIC, f"{_sentences(advice)[0]}.", evidence_of(explanation))
    for evidence in reversed(time.evidence if time else ()):
        if (
            part := "line"
            if "line" in evidence.target
            else "subgraph"
            if "subgraph" in evidence.target
            else None
        ):
            text = f"Work on the costliest {part}, because no change of backend clearly shortens the step."
            return Conclusion(_TOPIC, text, [evidence])
    return None
