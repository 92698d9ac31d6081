"""Works out how long each frame took to compile, by phase.

The spans that torch reports are nested, and they overlap when a thread pool builds kernels. Each instant
counts for the span that began last, so the phases add up to the wall time.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench.diagnostics.frame_trace import FrameTrace

_EVENTS = {
    "tracing": "dynamo entire_frame_compile",
    "guards": "build_guards",
    "backend": "backend_compile entire_backward_compile",
    "aot_autograd": "create_aot_dispatcher_function min_cut_rematerialization_partition",
    "graph_passes": "_recursive_pre_grad_passes _recursive_joint_graph_passes _recursive_post_grad_passes",
    "inductor": (
        "inductor_compile inductor_import compile_fx.<locals>.fw_compiler_base "
        "compile_fx.<locals>.bw_compiler AOTAutogradCache.inductor_load"
    ),
    "lowering": "GraphLowering.run",
    "scheduling": "Scheduler.__init__",
    "codegen": "code_gen",
    "kernel_build": "PyCodeCache.load_by_key_path compile_file async_compile.precompile async_compile.wait",
    "autotuning": "CachingAutotuner.benchmark_all_configs CachingAutotuner.coordinate_descent_tuning",
}
_PHASES = {event: phase for phase, events in _EVENTS.items() for event in events.split()}


@dataclass(frozen=True)
class Span:
    """One timed phase of a compile. Its times come from ``time.time_ns``."""

    phase: str
    start_ns: int
    end_ns: int
    compile_id: str | None = None


def phase_of(event_name: str) -> str | None:
    """The phase that one of torch's timed events belongs to, if any."""
    tunes = event_name.endswith(("_template_autotuning", "_template_precompiling"))
    return "autotuning" if tunes else _PHASES.get(event_name)


def by_trace(traces: Sequence[FrameTrace], spans: Sequence[Span]) -> dict[FrameTrace, dict[str, float]]:
    """Gives each frame's seconds by phase, including lazy compiles such as that of the backward graph."""
    ordered = sorted(traces, key=lambda trace: trace.start_ns)
    starts_ns = [trace.start_ns for trace in ordered]
    # A span over the whole frame comes first, so that time which torch doesn't report counts as tracing.
    owned = {trace: [Span("tracing", trace.start_ns - 1, trace.end_ns)] for trace in ordered}
    by_id = {trace.compile_id: trace for trace in ordered if trace.compile_id}
    # Outer spans are visited first. A span from a thread pool has no compile id, so it belongs to the same
    # frame as the span around it.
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


def exclusive_seconds(spans: Iterable[Span]) -> dict[str, float]:
    """Gives the seconds of each phase in compile order, without its nested phases or any unknown phase."""
    waiting = sorted(spans, key=lambda span: (-span.start_ns, span.end_ns))
    edges = sorted({edge for span in waiting for edge in (span.start_ns, span.end_ns)})
    begun: list[Span] = []
    totals_ns: dict[str, int] = defaultdict(int)
    for start_ns, end_ns in itertools.pairwise(edges):
        while waiting and waiting[-1].start_ns <= start_ns:
            begun.append(waiting.pop())
        while begun and begun[-1].end_ns <= start_ns:
            begun.pop()
        if begun:
            totals_ns[begun[-1].phase] += end_ns - start_ns
    return {phase: totals_ns[phase] / 1e9 for phase in _EVENTS if phase in totals_ns}
