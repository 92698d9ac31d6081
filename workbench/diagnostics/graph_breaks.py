"""Turns Dynamo's reports of graph breaks into one row and one finding for each place in the user's code."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from workbench import units
from workbench.diagnostics import break_text, source_lines
from workbench.diagnostics.break_causes import CAUSES, OTHER, cause_of
from workbench.diagnostics.cures import break_edits, settings
from workbench.diagnostics.cures.diagnosis import Diagnosis
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.source_lines import SourceLine, frames_in
from workbench.record import places
from workbench.record.schema import Finding

_USER_STACK = re.compile(r"(?:User code traceback|following user code):\n(.*?)\n\n", re.DOTALL)
_CHECKPOINTED, _DECORATOR = "the checkpointed function", "a decorator of "
NOT_COMPILED = "The job doesn't compile this code, so this is what would happen if it did."


@dataclass(frozen=True)
class GraphBreak:
    """A row of `breaks`."""

    file: str | None
    line: int | None
    reason: str
    detail: str | None
    code: str | None
    hits: int | None
    """It is unknown for a break that only the real job reached, and no replay."""
    cost_us: float | None
    cause: str
    summary: str
    skipped: str | None
    """The functions, or the rests of them, that run eagerly because Dynamo can't resume after the break."""
    library: str | None
    caller_file: str | None
    caller_line: int | None
    subject: str | None = None
    """The function, operator or class that Dynamo stopped at."""
    enclosure: str | None = None
    """The kind of block that keeps Dynamo from resuming, such as "a loop"."""
    share: float | None = None
    """`cost_us` as a share of the time of the compiled calls, in the same run."""


@dataclass(frozen=True)
class BreakTimes:
    time_ns: Counter[FrameTrace]
    inseparable: set[tuple[FrameTrace, FrameTrace | None]]
    """Pairs of frames whose times can't be separated, because the end of the first one wasn't observed."""
    calls_ns: int = 0
    """The time of the outermost compiled calls, graphs included."""


@dataclass(frozen=True)
class Report:
    """One report of a graph break by Dynamo.

    Reports are compared by line and explanation only, because the same cause gets another title inside a
    higher-order operator.
    """

    file: str | None
    line: int | None
    detail: str
    text: break_text.BreakText = field(compare=False)
    cause: str = field(compare=False)
    caller: SourceLine | None = field(compare=False)
    """If the break is in a library, this is the user's line that calls into the library."""
    distance: int = field(compare=False)
    """How many calls lie between the compiled frame and the break."""

    @property
    def title(self) -> str:
        return self.text.title


def read_report(text: str, trace: FrameTrace) -> Report:
    section = _USER_STACK.search(text)
    stack = source_lines.inside_the_replay(frames_in(section[1] if section else ""))
    said = break_text.read(text)
    # A backend fails after the tracing, so the report has only the lines outside the frame.
    if not stack or cause_of(str(said), ()) == "backend-fallback":
        stack = [*trace.callers, trace.source]
    where = source_lines.innermost(stack) or source_lines.innermost(trace.callers) or stack[-1]
    beneath = stack[len(stack) - stack[::-1].index(where) :] if where in stack else stack
    # The stack may begin with frames from outside the compiled function. The routing frames mark their end.
    inward = [frame.file for frame in reversed(stack)]
    distance = inward.index(source_lines.ROUTING_FILE) if source_lines.ROUTING_FILE in inward else len(stack)
    own = source_lines.innermost_own([*trace.callers, *stack])
    caller = own if source_lines.library_of(where.file) and own != where else None
    cause = cause_of(str(said), beneath)
    # Before Python 3.12 a comprehension is a function, whose argument is an iterator.
    if cause == "iterator" and trace.code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>"):
        cause = "comprehension"
    return Report(where.file, where.line, said.detail, said, cause, caller, distance)


def _own_reports(trace: FrameTrace) -> list[str]:
    """When a backend fails, Dynamo logs a warning under the same name as the break that follows it."""
    return [text for text in trace.break_reports if "WON'T CONVERT" not in text[:200]] or trace.break_reports


def distinct_breaks(traces: Sequence[FrameTrace], runs: Mapping[FrameTrace, int]) -> dict[Report, int]:
    """Gives each distinct break, with the number of times that it was reached."""
    reports = {t: [read_report(text, t) for text in _own_reports(t)] for t in traces if not t.limit_hit}
    # Dynamo may restart a frame and stop at an earlier break. The first break then belongs to a later frame.
    last = {found[-1] for found in reports.values() if found}
    # A break in a nested call is reported by every frame that leads to it. The runs of the frames at one
    # distance from the break add up to a count of its hits. The largest count is used, because inner frames
    # may run more often.
    hits: dict[Report, Counter[int]] = defaultdict(Counter)
    # A decorator's frame also runs for the other functions that it wraps, so it counts only if no other frame
    # reports the break.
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
    """Builds the `breaks` table. `charges` has one item for each run of the step, and the median is used."""
    owners = {owner for charged in charges for owner in charged.time_ns}
    ended_by = {
        trace: read_report(trace.break_reports[-1], trace)
        for trace in (*traces, *owners)
        if trace.break_reports and not (trace.limit_hit or trace.raised)
    }
    costs_us = [_costs_us(charged, ended_by) for charged in charges]
    found = []
    for report, hits in distinct_breaks(traces, runs).items():
        measured = [costs[report] for costs in costs_us if report in costs]
        shares = [
            costs[report] * 1000 / charged.calls_ns
            for costs, charged in zip(costs_us, charges, strict=True)
            if report in costs and charged.calls_ns
        ]
        skipped = {
            part: own.text.enclosure
            for trace in traces
            if (own := ended_by.get(trace)) == report and own and (part := _eager_part(trace, own))
        }
        found.append(
            GraphBreak(
                file=report.file,
                line=report.line,
                reason=report.title,
                detail=report.detail,
                code=source_lines.text_at(report.file or "", report.line or 0) or None,
                hits=hits,
                cost_us=statistics.median(measured) if measured else None,
                cause=report.cause,
                summary=CAUSES.get(report.cause, OTHER).summary,
                skipped=", ".join(skipped) or None,
                library=source_lines.library_of(report.file or ""),
                caller_file=report.caller.file if report.caller else None,
                caller_line=report.caller.line if report.caller else None,
                subject=report.text.subject(),
                enclosure=next(filter(None, skipped.values()), None),
                share=min(statistics.median(shares), 1) if shares else None,
            )
        )
    return found


def _eager_part(trace: FrameTrace, report: Report) -> str | None:
    """Names the part of the frame's function that runs eagerly after the break that ended its tracing."""
    is_skipped, function = trace.compiled_code is None, trace.naming.function
    if report.text.enclosure == break_text.CHECKPOINT and not is_skipped:
        return _CHECKPOINTED
    if (
        report.cause == "comprehension"
        or _is_internal_frame(trace)
        or not (is_skipped or report.text.skips_rest)
    ):
        return None
    if trace.naming.is_wrapper and trace.wrapped_id is None:
        return _DECORATOR + function  # Dynamo goes on to compile the function itself.
    return function if is_skipped and not trace.is_resumed else f"the rest of {function}"


def _is_internal_frame(trace: FrameTrace) -> bool:
    is_layer = trace.wrapped_id is not None or trace.source.function == "forward"
    return not is_layer and source_lines.is_machinery(trace.code.co_filename)


def _costs_us(charged: BreakTimes, ended_by: Mapping[FrameTrace, Report]) -> dict[Report, float]:
    costs_us: dict[Report, float] = defaultdict(float)
    for owner, time_ns in charged.time_ns.items():
        if owner in ended_by:
            costs_us[ended_by[owner]] += time_ns / 1000
    for pair in charged.inseparable:
        if len(reports := {owner and ended_by.get(owner) for owner in pair}) > 1:
            costs_us = {report: cost for report, cost in costs_us.items() if report not in reports}
    return costs_us


def findings(
    breaks: Sequence[GraphBreak], period: str, hypothetical: Collection[GraphBreak] = ()
) -> Iterator[Finding]:
    """Yields the costliest break first. A line that breaks twice for the same cause gets one finding.

    `period` says what the costs cover, as in "per step". The `hypothetical` breaks are in code that the job
    doesn't compile.
    """
    groups: dict[object, list[GraphBreak]] = defaultdict(list)
    for row in sorted(breaks, key=lambda row: -(row.cost_us or 0)):
        groups[row.file, row.line, row.reason if row.cause == "other" else row.cause].append(row)
    for group in groups.values():
        row, cause = group[0], CAUSES.get(group[0].cause, OTHER)
        hits = max(each.hits or 0 for each in group)
        message = "Expected graph break" if cause.is_expected else "Graph break"
        message += f" in {row.library}" if row.library else ""
        if row.caller_file:
            message += f", called from {places.written(row.caller_file, row.caller_line, parts=1)}"
        message += f", reached {'once' if hits == 1 else f'{hits:,} times'}" if hits else ""
        message += f": {cause.summary}"
        if cause is OTHER:
            message += f". Torch's own text is: {own_words(row.reason, row.detail)}"
        elif subjects := dict.fromkeys(
            f"`{each.subject}`" for each in group if each.subject and each.cause != "print"
        ):
            message += f" ({', '.join(subjects)})"
        message += f".{_what_runs_eagerly(group)}"
        if costs_us := [each.cost_us for each in group if each.cost_us is not None]:
            message += f" Time outside graphs: {units.duration(sum(costs_us))} {period}."
        if any(each.skipped for each in group) and (share := sum(each.share or 0 for each in group)):
            percent = f"{min(share, 1):.0%}" if share >= 0.01 else "under 1%"
            message += f" That is {percent} of the time of the compiled code's calls."
        if all(each in hypothetical for each in group):
            message += f" {NOT_COMPILED}"
        fix = cause.cure
        if not cause.is_expected and any(each.enclosure == "a loop" for each in group):
            fix += (
                " If the break has to stay, move the loop's body into a function, which Dynamo then compiles."
            )
        if row.library and not cause.is_expected:
            fix = (
                f"The line is in {row.library}, so look for an option or input that avoids it, or compile "
                f"only the modules around it. If you can change that code: {fix[0].lower()}{fix[1:]}"
            )
        finding = Finding(
            "graph-break", "info" if cause.is_expected else "warning", message, fix, row.file, row.line
        )
        yield finding if cause.is_expected else _with_cures(finding, row)


def _with_cures(finding: Finding, row: GraphBreak) -> Diagnosis:
    edit = None if row.library else break_edits.edit_for(row.cause, row.file, row.line, row.detail or "")
    return Diagnosis.of(finding, row.cause, settings.for_break(row.cause, row.code), edit)


def own_words(reason: str, detail: str | None) -> str:
    """Quotes Dynamo's title for a break, and its explanation if that says more."""
    return '"' + ". ".join(dict.fromkeys(text.rstrip(". ") for text in (reason, detail) if text)) + '"'


def _what_runs_eagerly(group: Sequence[GraphBreak]) -> str:
    parts = list(dict.fromkeys(part for row in group if row.skipped for part in row.skipped.split(", ")))
    parts = [part for part in parts if not (part.startswith(_DECORATOR) and part[len(_DECORATOR) :] in parts)]
    if not parts:
        return ""
    enclosure = next(filter(None, (row.enclosure for row in group)), None)
    where = f"inside {enclosure}" if enclosure else "after this break"
    if parts == [_CHECKPOINTED]:
        return f" Dynamo can't resume {where}, so {_CHECKPOINTED} runs eagerly, with all that it calls."
    verb, pronoun = ("runs", "it calls") if len(parts) == 1 else ("run", "they call")
    return (
        f" Dynamo can't resume {where}, so {' and '.join(parts)} {verb} eagerly. Only the Python functions "
        f"that {pronoun} can still be compiled, each on its own."
    )
