"""Compile time by phase, from the stopwatches that Dynamo, AOTAutograd and Inductor run themselves.

Their spans nest, and overlap where a pool of threads builds kernels. Each instant is given to the span
that began last, so the phases add up to the time on the clock.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch._dynamo.utils import ChromiumEventLogger
from torch._guards import CompileContext

from workbench.compat.taps import Tap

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
_span_ends = Tap(ChromiumEventLogger, "log_event_end")
_is_heard = contextvars.ContextVar("is_heard", default=True)


@dataclass(frozen=True)
class Span:
    """On the clock of ``time.time_ns``."""

    phase: str
    start_ns: int
    end_ns: int
    compile_id: str | None = None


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
        tunes = event_name.endswith(("_template_autotuning", "_template_precompiling"))
        if _is_heard.get() and (phase := "autotuning" if tunes else _PHASES.get(event_name)):
            compile_id = compile_id or CompileContext.current_compile_id()
            spans.append(Span(phase, start_time_ns, time_ns, str(compile_id) if compile_id else None))

    return _span_ends.listening(hear)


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


def exclusive_seconds(spans: Iterable[Span]) -> dict[str, float]:
    """By phase, in the order in which a graph passes through them. A span of any other name is left out."""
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
