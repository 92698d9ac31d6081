"""Finds the graph breaks, recompiles and failures of logged compiles, with their causes and cures."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workbench.diagnostics import compile_errors, graph_breaks, recompile_findings, recompiles
from workbench.diagnostics.break_causes import CAUSES, OTHER
from workbench.diagnostics.cures.diagnosis import Diagnosis
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.graph_breaks import GraphBreak
from workbench.diagnostics.recompiles import Change
from workbench.importers.compile_log import frame_traces
from workbench.record.schema import Finding

_COMPARED = 64
"""A recompile is compared with at most this many earlier compiles, so that time grows as the log does."""


@dataclass(frozen=True)
class Diagnosed:
    breaks: list[GraphBreak]
    recompiles: list[Change]
    findings: list[Finding]


def diagnose(traces: Sequence[FrameTrace], phases_s: Mapping[FrameTrace, dict[str, float]]) -> Diagnosed:
    # A log doesn't say how often a break was reached.
    breaks = [
        dataclasses.replace(row, hits=None) for row in graph_breaks.rows(traces, dict.fromkeys(traces, 1), ())
    ]
    changes = list(recompiles.changes(traces, {}, phases_s, most_compared=_COMPARED))
    avoidable = any(not CAUSES.get(row.cause, OTHER).is_expected for row in breaks)
    calls = frame_traces.calls_of(traces, has_avoidable_breaks=avoidable)
    findings = [
        *(_failure(trace) for trace in traces if trace.failure),
        *recompile_findings.findings(changes, calls),
        *graph_breaks.findings(breaks, ""),
    ]
    configs = list({id(trace.config): trace.config for trace in traces}.values())
    findings = [
        each.without_settings_in(configs) if isinstance(each, Diagnosis) else each for each in findings
    ]
    return Diagnosed(breaks, changes, list(dict.fromkeys(findings)))


def _failure(trace: FrameTrace) -> Finding:
    finding = compile_errors.finding_of(trace)
    if not (trace.failure and trace.failure.is_break):
        return finding
    report = graph_breaks.read_report(trace.break_reports[-1], trace)
    cause = CAUSES.get(report.cause, OTHER)
    message = (
        f"Dynamo gave up on {trace.naming.function}, because {cause.summary}. Under fullgraph=True this "
        "raised an error, and otherwise the function ran eagerly. Torch's own text is: "
        f"{graph_breaks.own_words(report.title, None)}."
    )
    return dataclasses.replace(finding, message=message, fix=cause.cure)
