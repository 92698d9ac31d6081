"""Works out a logged compile's time, and divides it among its phases."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.diagnostics.compile_times import Span, exclusive_seconds
from workbench.importers.compile_log.compiles import Compile


def total_s(logged: Compile) -> float | None:
    """The time that torch itself reports, under the key of either release."""
    if (metrics := logged.metrics) is None:
        return None
    if metrics.entire_frame_compile_time_s is not None:
        return metrics.entire_frame_compile_time_s
    time_us = metrics.dynamo_cumulative_compile_time_us
    return None if time_us is None else time_us / 1e6


def of_frame(logged: Compile) -> dict[str, float]:
    """The phases add up to `total_s`. Time that no span covers counts as tracing."""
    phases_s, metrics = exclusive_seconds(logged.spans), logged.metrics
    if not phases_s and metrics and (backend_s := metrics.backend_compile_time_s):
        inductor_s = min(metrics.inductor_compile_time_s or 0, backend_s)
        phases_s = {"backend": backend_s - inductor_s, "inductor": inductor_s}
    return _adding_up(phases_s, total_s(logged), "tracing")


def of_backward(logged: Compile) -> dict[str, float]:
    """Inductor compiles the backward graph when it first runs."""
    if logged.backward_s is None:
        return {}
    return _adding_up(exclusive_seconds(_inside_backward(logged.later_spans)), logged.backward_s, "backend")


def _inside_backward(spans: Sequence[Span]) -> list[Span]:
    """Leaves out the autotuning of kernels at their first launch."""
    outer = [span for span in spans if span.phase in ("backend", "inductor")]
    start_ns = min((span.start_ns for span in outer), default=0)
    end_ns = max((span.end_ns for span in outer), default=0)
    return [span for span in spans if start_ns <= span.start_ns and span.end_ns <= end_ns]


def _adding_up(phases_s: dict[str, float], whole_s: float | None, outermost: str) -> dict[str, float]:
    if whole_s is None:
        return phases_s
    inner_s = {phase: time_s for phase, time_s in phases_s.items() if phase != outermost and time_s}
    covered_s = sum(inner_s.values())
    if covered_s > whole_s:  # The spans and the total are timed separately.
        return {phase: time_s * whole_s / covered_s for phase, time_s in inner_s.items()}
    return {outermost: whole_s - covered_s, **inner_s}
