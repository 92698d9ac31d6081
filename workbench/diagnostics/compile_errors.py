"""Turns a failure of Dynamo, or of the user's backend, into a finding at the user's line."""

from __future__ import annotations

import traceback
from collections.abc import Iterable

from workbench.diagnostics import source_lines
from workbench.diagnostics.break_causes import CAUSES, OTHER
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.graph_breaks import own_words, read_report
from workbench.diagnostics.values import TensorValue
from workbench.record import places
from workbench.record.schema import Finding

_UNBOUND_SYMBOLS = "we only expect to bind basic symbols"


def finding_of(trace: FrameTrace) -> Finding:
    failure = trace.failure
    assert failure is not None
    where = source_lines.innermost([*trace.callers, trace.source, *failure.stack]) or trace.source
    who = f"The backend {trace.backend}" if failure.is_backends else "Dynamo"
    outcome = "" if trace.raised else ", which ran eagerly"
    message = f"{who} failed in {trace.naming.function}{outcome}: {failure.description}"
    views = [
        name for name, value in trace.values.items() if isinstance(value, TensorValue) and value.placements
    ]
    if _UNBOUND_SYMBOLS in failure.description and views:
        # The fix belongs on the line that makes the view. The line being traced only uses the view.
        where = source_lines.innermost_own(trace.callers) or where
        fix = (
            "A view of a DTensor parameter can't have dynamic sizes. Detach it before the call: "
            "p.view(-1).detach(). If it needs gradients, take the view inside the compiled function."
        )
    elif failure.is_break and trace.break_reports:
        report = read_report(trace.break_reports[-1], trace)
        cause = CAUSES.get(report.cause, OTHER)
        message = (
            f"{trace.naming.function} must compile to one graph, as under fullgraph=True, "
            f"but {cause.summary}."
        )
        if cause is OTHER:
            message += f" Torch's own text is: {own_words(report.title, report.detail)}."
        fix = f"{cause.cure} Or allow graph breaks."
    elif failure.is_backends:
        fix = "Try another backend. wb.profile compiles each subgraph separately, and shows which one fails."
    else:
        fix = "Rewrite this line, or exclude it from compiling with torch.compiler.disable."
        fix = f"Check that the code runs without torch.compile. {fix}" if trace.raised else fix
    return Finding("dynamo-error", "error", message, fix, where.file, where.line)


def without_users_errors(traces: Iterable[FrameTrace], error: BaseException) -> list[FrameTrace]:
    """Drops the failures that were the user's own error, which Dynamo only ran into first.

    Such a frame raised `error` when it ran eagerly after Dynamo had failed on it.
    """
    codes = {id(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__)}
    return [t for t in traces if t.failure is None or t.raised or t.limit_hit or id(t.code) not in codes]


def annotate(error: BaseException, finding: Finding) -> None:
    """Adds the user's line and the fix to the exception as a note. Its type and arguments don't change."""
    place = places.written(finding.file or "", finding.line, parts=None)
    note = f"workbench: this error comes from {place}. {finding.fix}"
    # This is what `add_note` does, but Python 3.10 doesn't have that method.
    vars(error).setdefault("__notes__", []).append(note)
