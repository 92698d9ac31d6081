"""Dynamo's reports of breaks and failures, as one row for each place in the user's code."""

from __future__ import annotations

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from workbench.compat.graph_meta import SourceLine, function_name, parse_stack
from workbench.compat.routing import FrameTrace
from workbench.dynamo.captured import GraphBreak
from workbench.errors import describe
from workbench.record.schema import Finding

# The cause's own title is the line before its explanation; lines before that say how Dynamo carries on.
_CAUSE = re.compile(r"^(?:Graph Break Reason: )?(?P<title>.+)\n\s+Explanation: (?P<detail>.*)", re.MULTILINE)
_FIRST_LINE = re.compile(r"Graph Break Reason: (?P<title>.*)")
_USER_STACK = re.compile(r"(?:User code traceback|following user code):\n(.*?)\n\n", re.DOTALL)


_Place = tuple[str | None, int | None, str]


def distinct_breaks(traces: Sequence[FrameTrace]) -> list[GraphBreak]:
    # A break in a nested call is reported by each frame on the way down. The frames that are equally far
    # from it add up to the number of times that it was reached; the innermost may be reached most often.
    hits: dict[_Place, Counter[int]] = defaultdict(Counter)
    titles: dict[_Place, str] = {}
    for trace in traces:
        distances = {}
        for report in trace.break_reports:
            stack = _user_stack(report)
            cause = _CAUSE.search(report) or _FIRST_LINE.search(report)
            title = cause["title"].strip() if cause else report.strip().splitlines()[0]
            # Told apart by explanation: one cause gets another title inside a higher-order operator.
            detail = (cause and cause.groupdict().get("detail")) or title
            place = (stack[-1].file, stack[-1].line, detail) if stack else (None, None, detail)
            titles.setdefault(place, title)
            distances[place] = _distance(trace, stack)
        for place, distance in distances.items():
            hits[place][distance] += trace.runs
    return [
        GraphBreak(
            file, line, title, detail, _source_text(file, line), max(hits[file, line, detail].values())
        )
        for (file, line, detail), title in titles.items()
    ]


def _user_stack(report: str) -> list[SourceLine]:
    section = _USER_STACK.search(report)
    return parse_stack(section[1]) if section else []


def _distance(trace: FrameTrace, stack: Sequence[SourceLine]) -> int:
    """How many calls lie between the compiled frame and the break."""
    compiled = (trace.code.co_filename, function_name(trace.code.co_name))
    inward = [(frame.file, frame.function) for frame in reversed(stack)]
    return inward.index(compiled) if compiled in inward else len(stack)


def _source_text(file: str | None, line: int | None) -> str | None:
    return (linecache.getline(file, line).strip() or None) if file and line else None


def tracing_findings(traces: Sequence[FrameTrace]) -> list[Finding]:
    """The frames that ran eagerly because Dynamo failed on them or gave up."""
    findings = {}
    for trace in traces:
        name = function_name(trace.code.co_name)
        where = SourceLine(trace.code.co_filename, trace.code.co_firstlineno, name)
        if trace.error is not None:
            where = (parse_stack(str(trace.error).partition("from user code:")[2]) or [where])[-1]
            message = f"Dynamo failed in {where.function}, which ran eagerly: {describe(trace.error)}"
            fix = "Rewrite this line, or keep it out of Dynamo's way with torch.compiler.disable."
            findings[where] = Finding("dynamo-error", "error", message, fix, where.file, where.line)
        elif trace.limit_hit:
            message = (
                f"{name} reached Dynamo's recompile limit. "
                f"{trace.runs} of its calls ran eagerly and are in no graph."
            )
            fix = "Call it with fewer distinct arguments, or raise torch._dynamo.config.recompile_limit."
            findings[where] = Finding("recompile-limit", "warning", message, fix, where.file, where.line)
    return list(findings.values())
