"""Dynamo's reports of breaks, as one row and one finding for each place in the user's code."""

from __future__ import annotations

import linecache
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from workbench import units
from workbench.diagnostics import source_lines
from workbench.diagnostics.break_causes import CAUSES, OTHER, cause_of
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.source_lines import SourceLine, frames_in
from workbench.record.schema import Finding

# The cause's own title is the line before its explanation; lines before that say how Dynamo carries on.
_CAUSE = re.compile(r"^(?:Graph Break Reason: )?(?P<title>.+)\n\s+Explanation: (?P<detail>.*)", re.MULTILINE)
_FIRST_LINE = re.compile(r"Graph Break Reason: (?P<title>.*)")
_USER_STACK = re.compile(r"(?:User code traceback|following user code):\n(.*?)\n\n", re.DOTALL)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class GraphBreak:
    """A row of `breaks`."""

    file: str | None
    line: int | None
    reason: str
    detail: str | None
    code: str | None
    hits: int
    cost_us: float | None
    cause: str
    summary: str
    skipped: str | None
    """The functions that run eagerly from start to end, because Dynamo can't resume after the break."""
    library: str | None
    caller_file: str | None
    caller_line: int | None


@dataclass(frozen=True)
class BreakTimes:
    time_ns: Counter[FrameTrace]
    mingled: set[tuple[FrameTrace, FrameTrace | None]]
    """Pairs whose times can't be told apart, because the first frame's end went unseen."""


@dataclass(frozen=True)
class Report:
    """Equal to another by its line and explanation: a cause gets a new title in a higher-order operator."""

    file: str | None
    line: int | None
    detail: str
    title: str = field(compare=False)
    cause: str = field(compare=False)
    caller: SourceLine | None = field(compare=False)
    """Of a break in a library, the user's line that leads there."""
    distance: int = field(compare=False)
    """How many calls lie between the compiled frame and the break."""


def read_report(text: str, trace: FrameTrace) -> Report:
    section = _USER_STACK.search(text)
    stack = frames_in(section[1] if section else "") or [*trace.callers, trace.source]
    found = _CAUSE.search(text) or _FIRST_LINE.search(text)
    title = found["title"].strip() if found else text.strip().splitlines()[0]
    detail = _ADDRESS.sub("", (found and found.groupdict().get("detail")) or title)
    where = source_lines.innermost(stack) or source_lines.innermost(trace.callers) or stack[-1]
    beneath = stack[len(stack) - stack[::-1].index(where) :] if where in stack else stack
    # The stack may begin with the real callers. The route's own frames end those.
    inward = [frame.file for frame in reversed(stack)]
    distance = inward.index(source_lines.ROUTING_FILE) if source_lines.ROUTING_FILE in inward else len(stack)
    own = source_lines.innermost_own([*trace.callers, *stack])
    caller = own if source_lines.library_of(where.file) and own != where else None
    return Report(
        where.file, where.line, detail, title, cause_of(f"{title}\n{detail}", beneath), caller, distance
    )


def distinct_breaks(traces: Sequence[FrameTrace], runs: Mapping[FrameTrace, int]) -> dict[Report, int]:
    """Each break, and how often it was reached."""
    reports = {t: [read_report(text, t) for text in t.break_reports] for t in traces if not t.limit_hit}
    # Dynamo may start a frame again and stop earlier. The break that it gave up is then a later frame's.
    last = {found[-1] for found in reports.values() if found}
    # A break in a nested call is reported by each frame on the way down. The frames that are equally far
    # from it add up to the number of times that it was reached; the innermost may be reached most often.
    hits: dict[Report, Counter[int]] = defaultdict(Counter)
    # A decorator's frame also runs for the other functions that it wraps, so it counts as a last resort.
    unwrapped = {
        report for trace, found in reports.items() if not trace.naming.is_wrapper for report in found[-1:]
    }
    for trace, found in reports.items():
        for report in dict.fromkeys(found):
            is_reached = report == found[-1] or report not in last
            if is_reached and not (trace.naming.is_wrapper and report in unwrapped):
                hits[report][report.distance] += runs[trace]
    return {report: max(counts.values()) for report, counts in hits.items()}


def rows(
    traces: Sequence[FrameTrace], runs: Mapping[FrameTrace, int], charges: Sequence[BreakTimes]
) -> list[GraphBreak]:
    """With several `charges`, each of one run of the step, a break's cost is their median."""
    payers = {payer for charged in charges for payer in charged.time_ns}
    ended_by = {
        trace: read_report(trace.break_reports[-1], trace)
        for trace in (*traces, *payers)
        if trace.break_reports and not (trace.limit_hit or trace.raised)
    }
    costs_us = [_costs_us(charged, ended_by) for charged in charges]
    found = []
    for report, hits in distinct_breaks(traces, runs).items():
        measured = [costs[report] for costs in costs_us if report in costs]
        skipped = dict.fromkeys(
            trace.naming.function
            for trace in traces
            if ended_by.get(trace) == report and trace.compiled_code is None and not _is_machinerys(trace)
        )
        found.append(
            GraphBreak(
                file=report.file,
                line=report.line,
                reason=report.title,
                detail=report.detail,
                code=linecache.getline(report.file or "", report.line or 0).strip() or None,
                hits=hits,
                cost_us=statistics.median(measured) if measured else None,
                cause=report.cause,
                summary=CAUSES.get(report.cause, OTHER).summary,
                skipped=", ".join(skipped) or None,
                library=source_lines.library_of(report.file or ""),
                caller_file=report.caller.file if report.caller else None,
                caller_line=report.caller.line if report.caller else None,
            )
        )
    return found


def _is_machinerys(trace: FrameTrace) -> bool:
    is_layers = trace.wrapped_id is not None or trace.source.function == "forward"
    return not is_layers and source_lines.is_machinery(trace.code.co_filename)


def _costs_us(charged: BreakTimes, ended_by: Mapping[FrameTrace, Report]) -> dict[Report, float]:
    costs_us: dict[Report, float] = defaultdict(float)
    for payer, time_ns in charged.time_ns.items():
        if payer in ended_by:
            costs_us[ended_by[payer]] += time_ns / 1000
    for pair in charged.mingled:
        if len(reports := {payer and ended_by.get(payer) for payer in pair}) > 1:
            costs_us = {report: cost for report, cost in costs_us.items() if report not in reports}
    return costs_us


def findings(breaks: Sequence[GraphBreak], *, is_warm: bool) -> Iterator[Finding]:
    """The costliest first. A line that breaks twice for one cause has one finding."""
    groups: dict[object, list[GraphBreak]] = defaultdict(list)
    for row in sorted(breaks, key=lambda row: -(row.cost_us or 0)):
        groups[row.file, row.line, row.reason if row.cause == "other" else row.cause].append(row)
    for group in groups.values():
        row, cause = group[0], CAUSES.get(group[0].cause, OTHER)
        hits = max(each.hits for each in group)
        message = "Expected graph break" if cause.is_expected else "Graph break"
        message += f" in {row.library}" if row.library else ""
        message += f", called from {Path(row.caller_file).name}:{row.caller_line}" if row.caller_file else ""
        message += f", reached {'once' if hits == 1 else f'{hits:,} times'}: {cause.summary}"
        message += f" ({row.reason.rstrip('.')})." if cause is OTHER else "."
        if skipped := ", ".join(dict.fromkeys(each.skipped for each in group if each.skipped)):
            message += (
                f" Dynamo can't resume there, as in a loop or a with or try block, so it skips {skipped} "
                "and compiles only the functions called from it."
            )
        if costs_us := [each.cost_us for each in group if each.cost_us is not None]:
            message += f" Time outside graphs: {units.duration(sum(costs_us))}"
            message += " a step." if is_warm else ", with the slower first run."
        fix = cause.cure
        if row.library and not cause.is_expected:
            fix = (
                f"The line is in {row.library}: look for an option or input that avoids it, or compile only "
                f"the modules around it. In code that you can change: {fix[0].lower()}{fix[1:]}"
            )
        yield Finding(
            "graph-break", "info" if cause.is_expected else "warning", message, fix, row.file, row.line
        )
