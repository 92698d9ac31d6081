"""Compile time by phase, from the stopwatches that Dynamo, AOTAutograd and Inductor run themselves."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from torch._guards import CompileContext

from workbench.compat import patches
from workbench.diagnostics.compile_times import Span, exclusive_seconds, phase_of

_is_heard = contextvars.ContextVar("is_heard", default=True)


def listening(spans: list[Span]) -> contextlib.AbstractContextManager[None]:
    """Appends the span of each phase as it ends."""

    def hear(
        logger: object,
        event_name: str,
        time_ns: int,
        metadata: object,
        start_time_ns: int,
        log_pt2_compile_event: bool = False,
        compile_id: object = None,
        *later_additions: Any,
        **later_keywords: Any,
    ) -> None:
        if _is_heard.get() and (phase := phase_of(event_name)):
            compile_id = compile_id or CompileContext.current_compile_id()
            spans.append(Span(phase, start_time_ns, time_ns, str(compile_id) if compile_id else None))

    return patches.observed(patches.COMPILE_EVENT_END, hear)


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """What this thread compiles inside is no part of any graph's compile time."""
    token = _is_heard.set(False)
    try:
        yield
    finally:
        _is_heard.reset(token)


@contextlib.contextmanager
def timing() -> Iterator[dict[str, float]]:
    """Gives a dict that is filled on exit, with the seconds of each phase of the compiling done inside."""
    seconds: dict[str, float] = {}
    spans: list[Span] = []
    try:
        with listening(spans):
            yield seconds
    finally:
        seconds.update(exclusive_seconds(spans))
