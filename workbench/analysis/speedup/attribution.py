"""Gives each moment of a traced phase to one part of the work, so that the parts add up to the phase.

A moment belongs to the innermost range that the host is in. While a GPU is busy, it belongs to the range that
launched the kernel instead. So on a GPU, the host's work counts only where the GPU has to wait for it.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.analysis.speedup.library_calls import kind_of_kernel, kind_of_operator

PARTS = LIBRARY, FUSIBLE, PYTHON, OUTSIDE, OVERHEAD = ("library", "fusible", "python", "outside", "overhead")


class Label(NamedTuple):
    part: str
    detail: str


Times = dict[Label, float]
"""In microseconds."""
OPERATORS, KERNELS = Label(FUSIBLE, "operators"), Label(FUSIBLE, "generated kernels")
BETWEEN_OPERATORS = Label(PYTHON, "Python and autograd")
OUTSIDE_OPERATORS, OUTSIDE_PYTHON = Label(OUTSIDE, "operators"), Label(OUTSIDE, "Python and autograd")
GUARDS, WRAPPERS = Label(OVERHEAD, "guards"), Label(OVERHEAD, "wrappers")
AROUND_GRAPHS = Label(OUTSIDE, "Python around graph breaks")
"""The compiled function's own Python. Without a graph break, it is all Dynamo's, and counts as wrappers."""

COMPILED_CALL, GRAPH_CALL = "compiled call", "graph call"
"""The names of the workbench's ranges around the compiled function, and around each of its graphs."""
COMPILED_FRAME, INDUCTOR_CALL = "Torch-Compiled Region", "## Call CompiledFxGraph"
_GUARD_CHECK = "TorchDynamo Cache Lookup"
_WRAPPING = ("Pregraph bytecode", "AOTDispatcher Runtime Wrapper")
_AUTOGRAD_NODE = "autograd::engine::evaluate_function"
_NO_OPERATORS = ("autograd::", "torch::", "inductor::_", "profiler::")
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")


class Span(NamedTuple):
    start_us: float
    end_us: float
    name: str
    category: str = "cpu_op"
    sequence: int | None = None
    """The number that an autograd node shares with its forward operator."""
    correlation: int | None = None
    """The number that a GPU kernel shares with its launch."""


def spans_of(events: Iterable[Mapping[str, Any]], us_per_tick: float = 1) -> list[Span]:
    """Takes the events of a Chrome trace. `us_per_tick` is the unit of their `ts`."""
    return [
        Span(
            start_us := event["ts"] * us_per_tick,
            start_us + event["dur"],
            event["name"],
            event.get("cat", ""),
            event.get("args", {}).get("Sequence number"),
            event.get("args", {}).get("correlation"),
        )
        for event in events
        if event["ph"] == "X"
    ]


class _Open(NamedTuple):
    end_us: float
    label: Label
    is_in_graph: bool


@dataclass
class Attribution:
    """Attributes the phases of one execution, in their order."""

    _made_in_graph: dict[int, bool] = field(default_factory=dict)
    _has_inductor: bool = False
    _has_kernel_ranges: bool = False

    def times(self, spans: Sequence[Span], start_us: float, end_us: float, *, is_in_graph: bool) -> Times:
        """`is_in_graph` says that the whole phase is a graph, or eager code that might become one."""
        host = sorted(
            (span for span in spans if span.category not in _ON_GPU and start_us <= span.start_us < end_us),
            key=lambda span: (span.start_us, -span.end_us),
        )
        self._has_inductor = any(span.name.startswith(INDUCTOR_CALL) for span in host)
        self._has_kernel_ranges = any(span.name.startswith(("cpp_", "kernel ", "node ")) for span in host)
        root = _Open(end_us, self._within_graph() if is_in_graph else OUTSIDE_PYTHON, is_in_graph)
        launchers: dict[int | None, tuple[Label, bool]] = {}
        stretches = list(self._stretches(host, start_us, root, launchers))
        kernels = sorted(span for span in spans if span.category in _ON_GPU and span.correlation in launchers)
        return _with_kernels(stretches, kernels, launchers, start_us, end_us)

    def _stretches(
        self,
        host: Sequence[Span],
        now_us: float,
        root: _Open,
        launchers: dict[int | None, tuple[Label, bool]],
    ) -> Iterator[tuple[float, float, Label]]:
        """Yields stretches of time that follow each other without a gap, and fills `launchers`."""
        stack = [root]
        for span in [*host, Span(math.inf, math.inf, "")]:
            while stack and stack[-1].end_us <= span.start_us:
                ended = stack.pop()
                yield now_us, ended.end_us, ended.label
                now_us = ended.end_us
            if not stack:
                return
            yield now_us, span.start_us, stack[-1].label
            now_us = span.start_us
            stack.append(_Open(min(span.end_us, stack[-1].end_us), *self._classify(span, stack[-1])))
            if span.category in _LAUNCHES:
                launchers[span.correlation] = stack[-1].label, "GraphLaunch" in span.name
            elif span.sequence is not None and "::" in span.name and not span.name.startswith(_NO_OPERATORS):
                self._made_in_graph[span.sequence] = stack[-1].is_in_graph

    def _within_graph(self) -> Label:
        """Inductor leaves no Python between operators, other than its own and AOTAutograd's."""
        return WRAPPERS if self._has_inductor else BETWEEN_OPERATORS

    def _classify(self, span: Span, outer: _Open) -> tuple[Label, bool]:
        name, is_in_graph = span.name, outer.is_in_graph
        if outer.label.part == LIBRARY:
            return outer.label, is_in_graph
        if name.startswith(_AUTOGRAD_NODE):
            if name.endswith("CompiledFunctionBackward"):
                return self._within_graph(), True
            if span.sequence is not None and self._made_in_graph.get(span.sequence):
                return BETWEEN_OPERATORS, True
            return (outer.label, True) if is_in_graph else (OUTSIDE_PYTHON, False)
        if "::" in name and span.category == "cpu_op" and not name.startswith(_NO_OPERATORS):
            if kind := kind_of_operator(name):
                return Label(LIBRARY, kind), is_in_graph
            return OPERATORS if is_in_graph else OUTSIDE_OPERATORS, is_in_graph
        if name == GRAPH_CALL or name == "CompiledFunction":
            return self._within_graph(), True
        if name.startswith(INDUCTOR_CALL):
            return WRAPPERS if self._has_kernel_ranges else KERNELS, True
        if name.startswith(("cpp_", "triton_")) or (name.startswith("kernel ") and "." not in name):
            return KERNELS, is_in_graph
        if name == COMPILED_CALL or (name.startswith(COMPILED_FRAME) and not is_in_graph):
            return AROUND_GRAPHS, False
        if name == _GUARD_CHECK:
            return GUARDS, is_in_graph
        return WRAPPERS if name.startswith(_WRAPPING) else outer.label, is_in_graph


def _with_kernels(
    stretches: Sequence[tuple[float, float, Label]],
    kernels: Sequence[Span],
    launchers: Mapping[int | None, tuple[Label, bool]],
    start_us: float,
    end_us: float,
) -> Times:
    times: Times = defaultdict(float)
    for first_us, last_us, label in stretches:
        times[label] += last_us - first_us
    ends_us = [last_us for _, last_us, _ in stretches]
    for kernel in kernels:
        # Where kernels overlap, the one that started first has the time.
        start_us, stop_us = max(start_us, kernel.start_us), min(kernel.end_us, end_us)
        label = _label_of_kernel(kernel.name, *launchers[kernel.correlation])
        position = bisect.bisect_right(ends_us, start_us)
        while start_us < stop_us:
            taken_us = min(ends_us[position], stop_us) - start_us
            times[stretches[position][2]] -= taken_us
            times[label] += taken_us
            start_us, position = min(ends_us[position], stop_us), position + 1
    return {label: time_us for label, time_us in times.items() if time_us > 1e-6}


def _label_of_kernel(name: str, launcher: Label, is_replayed: bool) -> Label:
    if is_replayed and (kind := kind_of_kernel(name)):
        return Label(LIBRARY, kind)
    if launcher.part == OUTSIDE:
        return OUTSIDE_OPERATORS
    return launcher if launcher.part in (LIBRARY, FUSIBLE) else KERNELS
