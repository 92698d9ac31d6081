"""Finds the lines of the step that called a frame which Dynamo compiled on its own, as after a break."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.source_lines import SourceLine, innermost_own, is_machinery, is_workbench_driver


def callers_in_step(trace: FrameTrace, job_callers: Sequence[SourceLine]) -> tuple[SourceLine, ...]:
    """Returns the lines outermost first. `job_callers` led to the real call that a replay stands for.

    The code that started the workbench is no part of the step. Of a job, only the call of the model is.
    """
    start = max(
        (n + 1 for n, frame in enumerate(trace.callers) if is_workbench_driver(frame.file)), default=0
    )
    stack = list(trace.callers[start:])
    while stack and is_machinery(stack[-1].file):
        stack.pop()
    if trace.is_resumed:
        stack.append(trace.source)
    # At a graph break, a function calls the rest of itself. The line of the break is no caller of that rest.
    parts = [[*same][-1] for _, same in itertools.groupby(stack, lambda frame: (frame.file, frame.function))]
    model_call = innermost_own(job_callers)
    return (*([model_call] if model_call else []), *(parts[:-1] if trace.is_resumed else parts))
