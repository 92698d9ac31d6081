"""The time that each frame took to compile, by phase."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from workbench.compat.compile_phases import Span, exclusive_seconds
from workbench.compat.frame_trace import FrameTrace


def by_trace(traces: Sequence[FrameTrace], spans: Sequence[Span]) -> dict[FrameTrace, dict[str, float]]:
    """A frame's phases include what its backend put off until later, such as the backward graph."""
    ordered = sorted(traces, key=lambda trace: trace.start_ns)
    starts_ns = [trace.start_ns for trace in ordered]
    # The frame's own span stands first, so that what no stopwatch of torch's covers counts as tracing.
    owned = {trace: [Span("tracing", trace.start_ns - 1, trace.end_ns)] for trace in ordered}
    by_id = {trace.compile_id: trace for trace in ordered if trace.compile_id}
    # Enclosing spans first: those of a pool's threads have no compile id, and go with the one around them.
    around: tuple[Span, FrameTrace] | None = None
    for span in sorted(spans, key=lambda span: (span.start_ns, -span.end_ns)):
        position = bisect.bisect_right(starts_ns, span.start_ns) - 1
        if position >= 0 and span.end_ns <= ordered[position].end_ns:
            owned[ordered[position]].append(span)
        elif around is not None and span.end_ns <= around[0].end_ns:
            owned[around[1]].append(span)
        elif span.compile_id in by_id:
            around = span, by_id[span.compile_id]
            owned[around[1]].append(span)
    return {trace: exclusive_seconds(own) for trace, own in owned.items()}
