"""Collects compile time by phase, from the events that Dynamo, AOTAutograd and Inductor time themselves."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from torch._guards import CompileContext

from workbench.compat import patches
from workbench.diagnostics.compile_times import Span, exclusive_seconds, phase_of

_is_recorded = contextvars.ContextVar("is_recorded", default=True)


def listening(report: Callable[[Span], None]) -> contextlib.AbstractContextManager[None]:
    """Reports the span of each phase as it ends."""

    def record(
        logger: object,
        event_name: str,
        time_ns: int,
        metadata: object,
        start_time_ns: int,
        log_pt2_compile_event: bool = False,
        compile_id: object = None,
        *other_args: Any,
        **other_kwargs: Any,
    ) -> None:
        if _is_recorded.get() and (phase := phase_of(event_name)):
            compile_id = compile_id or CompileContext.current_compile_id()
            report(Span(phase, start_time_ns, time_ns, str(compile_id) if compile_id else None))

    return patches.observed(patches.COMPILE_EVENT_END, record)


@contextlib.contextmanager
def unreported() -> Iterator[None]:
    """Leaves whatever this thread compiles inside the context out of every graph's compile time."""
    token = _is_recorded.set(False)
    try:
        yield
    finally:
        _is_recorded.reset(token)


@contextlib.contextmanager
def timing() -> Iterator[dict[str, float]]:
    """Yields a dict. On exit, it is filled with the seconds that each compile phase took inside."""
    seconds: dict[str, float] = {}
    spans: list[Span] = []
    try:
        with listening(spans.append):
            yield seconds
    finally:
        seconds.update(exclusive_seconds(spans))
