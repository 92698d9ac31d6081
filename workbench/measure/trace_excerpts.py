"""Extracts each phase from the profiler's trace, and joins a backend's phases into the trace of one step."""

from __future__ import annotations

import bisect
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from workbench.compat.fx import graph_meta
from workbench.diagnostics.source_lines import SourceLine
from workbench.importers.chrome_trace.event import Mark
from workbench.measure.gpu_work import ON_GPU, Event, GpuWork, gpu_work
from workbench.split.subgraphs import Subgraph
from workbench.transforms.ranges import TOKEN, Note

_LEFT_OUT = ("Trace", "gpu_user_annotation", "cuda_sync", "overhead", "ac2g")
_Sources = dict[str, SourceLine | None]
"""The user's line for each text of a stack, which the nodes of equal blocks have in common."""


@dataclass(frozen=True)
class Excerpt:
    events: list[Event]
    """The phase's own range comes first. `ts` is in nanoseconds from the start of that range."""
    length_ns: int
    recording: Mapping[str, Any]
    """The recording's metadata, and under `traceEvents` the names of its threads."""
    is_complete: bool = True
    """It is false if the profiler lost some of the phase's kernels."""
    repeats: tuple[Excerpt, ...] = ()
    """The other executions of this phase, if it was traced in several rounds."""


def _nanoseconds(time_us: float) -> int:
    whole = math.floor(time_us)
    return whole * 1000 + round((time_us - whole) * 1000)


class ProfilerTrace:
    """A profiler trace. The workbench's ranges are named by number, to keep user text out of its JSON."""

    def __init__(self, trace: dict[str, Any], notes: Sequence[Note], *, is_of_gpu: bool = False) -> None:
        self._notes, self._is_of_gpu = notes, is_of_gpu
        self._host: list[Event] = []
        self._launched: dict[object, list[Event]] = {}
        self._marks: dict[Subgraph | None, _Marks] = {}
        self._sources: _Sources = {}
        names = []
        for event in trace["traceEvents"]:
            category = event.get("cat")
            if event["ph"] == "M":
                names.append({**event, "ts": 0})
            elif category in ON_GPU or category == "ac2g":
                self._launched.setdefault(event.get("id") or event["args"].get("correlation"), []).append(
                    event
                )
            elif event["ph"] in "Xsf" and category not in _LEFT_OUT:
                self._host.append(event)
        self._host.sort(key=lambda event: (event["ts"], -event.get("dur", 0)))
        self._starts = [event["ts"] for event in self._host]
        self._positions = {e["name"]: i for i, e in enumerate(self._host) if e["name"].startswith(TOKEN)}
        kept = ("schemaVersion", "deviceProperties", "distributedInfo")
        self._metadata = {**{key: trace[key] for key in kept if key in trace}, "traceEvents": names}

    def length_us(self, number: int) -> float:
        return float(self._host[self._positions[f"{TOKEN}{number}"]]["dur"])

    def gpu_work(self, numbers: Sequence[int]) -> GpuWork:
        """What was launched inside the ranges with these numbers."""
        return gpu_work((event for number in numbers for event in self._inside(number)), self._launched)

    def is_complete(self, numbers: Sequence[int]) -> bool:
        return not self._is_of_gpu or self.gpu_work(numbers).is_complete

    def _inside(self, number: int) -> list[Event]:
        """The range comes first."""
        first = self._positions[f"{TOKEN}{number}"]
        outer = self._host[first]
        return self._host[first : bisect.bisect_left(self._starts, outer["ts"] + outer["dur"])]

    def excerpt(self, number: int, subgraph: Subgraph | None, phase: str) -> Excerpt:
        """A phase of a whole step has no subgraph."""
        events = self._inside(number)
        outer = events[0]
        if subgraph not in self._marks:
            self._marks[subgraph] = _Marks(subgraph, self._sources)
        self._name_ranges(events, self._marks[subgraph], phase)
        launches = (event.get("args", {}).get("correlation") for event in events)
        events += [work for key in launches if key is not None for work in self._launched.get(key, ())]
        origin_ns = _nanoseconds(outer["ts"])
        shifted = [{**event, "ts": _nanoseconds(event["ts"]) - origin_ns} for event in events]
        return Excerpt(shifted, _nanoseconds(outer["dur"]), self._metadata, self.is_complete([number]))

    def _name_ranges(self, events: list[Event], marks: _Marks, phase: str) -> None:
        evaluation: Event | None = None
        for event in events:
            if event["name"].startswith("autograd::engine::evaluate_function"):
                evaluation = event
            elif event["name"].startswith(TOKEN):
                note = self._notes[int(event["name"].removeprefix(TOKEN))]
                name = note.name.removeprefix("kernel ") if note.is_cpu_kernel else note.name
                name = f"phase {phase}" if event is events[0] else name
                event.update(name=name, cat="cpu_op" if note.is_cpu_kernel else "user_annotation")
                if note.nodes or event is events[0]:
                    event.setdefault("args", {})["workbench"] = mark = marks.of(note, phase)
                    # Autograd's own work around a node, such as accumulating gradients, counts for that node.
                    if note.is_autograd_step and evaluation is not None:
                        evaluation.setdefault("args", {})["workbench"] = mark


class _Marks:
    """Makes the marks of one subgraph. Finding a node's line and module is slow, so it is done once."""

    def __init__(self, subgraph: Subgraph | None, sources: _Sources) -> None:
        self._subgraph, self._sources = subgraph, sources
        self._nodes = {node.name: node for node in subgraph.fx.nodes} if subgraph else {}
        self._order = {name: position for position, name in enumerate(self._nodes)}
        self._paths: dict[tuple[Any, ...], list[str]] = {}
        self._made: dict[tuple[object, ...], Mark] = {}

    def of(self, note: Note, phase: str) -> Mark:
        if (key := (phase, note.is_cpu_kernel, *note.nodes)) not in self._made:
            self._made[key] = self._make(note, phase)
        return self._made[key]

    def _make(self, note: Note, phase: str) -> Mark:
        if self._subgraph is None:
            return Mark(phase=phase, is_kernel=note.is_cpu_kernel)
        names = sorted(self._order.keys() & note.nodes, key=self._order.__getitem__)
        nodes, subgraph = [self._nodes[name] for name in names], self._subgraph
        source = next(filter(None, map(self._source, nodes)), None)
        return Mark(
            subgraph=subgraph.id,
            phase=phase,
            nodes=",".join(names) or None,
            module=".".join(os.path.commonprefix([*map(self._path, nodes)])) or None,  # noqa: RUF071
            file=source.file if source else None,
            line=source.line if source else None,
            calls=max(subgraph.backward_calls if phase == "backward" else subgraph.calls, 1),
            is_kernel=note.is_cpu_kernel,
        )

    def _source(self, node: Node) -> SourceLine | None:
        if (text := graph_meta.stack_text(node)) not in self._sources:
            self._sources[text] = next(reversed(graph_meta.source_stack(node)), None)
        return self._sources[text]

    def _path(self, node: Node) -> list[str]:
        if (key := graph_meta.module_sources(node)) not in self._paths:
            self._paths[key] = (graph_meta.module_path(node) or "").split(".")
        return self._paths[key]


_Step = Sequence[tuple[Subgraph | None, Excerpt]]


def joined(
    backend: str, subgraphs: Sequence[Subgraph], excerpts: Mapping[tuple[Subgraph, str], Excerpt]
) -> dict[str, Any]:
    """Joins the phases into a Chrome trace, in the order of a step: all forward, then all backward."""
    return _trace_of(backend, {0: _in_order(subgraphs, excerpts)})


def joined_repeats(
    backend: str, subgraphs: Sequence[Subgraph], excerpts: Mapping[tuple[Subgraph, str], Excerpt]
) -> dict[str, Any] | None:
    """Joins the executions that `joined` leaves out. Step n has the nth repeat of each phase that has one."""
    repeats = (
        [(subgraph, repeat) for repeat in excerpt.repeats]
        for subgraph, excerpt in _in_order(subgraphs, excerpts)
    )
    steps = {n: [*filter(None, step)] for n, step in enumerate(itertools.zip_longest(*repeats), 1)}
    return _trace_of(backend, steps) if steps else None


def joined_steps(steps: Sequence[Sequence[Excerpt]]) -> dict[str, Any]:
    """Joins the phases of whole steps, without what the workbench did between them."""
    return _trace_of("", {n: [(None, excerpt) for excerpt in step] for n, step in enumerate(steps)})


def _in_order(subgraphs: Sequence[Subgraph], excerpts: Mapping[tuple[Subgraph, str], Excerpt]) -> _Step:
    order = [(s, "forward") for s in subgraphs] + [(s, "backward") for s in reversed(subgraphs)]
    return [(key[0], excerpts[key]) for key in order if key in excerpts]


def _trace_of(backend: str, steps: Mapping[int, _Step]) -> dict[str, Any]:
    first = next(iter(steps.values()))[0][1]
    lane = {key: first.events[0][key] for key in ("pid", "tid")}

    def span(name: str, start_ns: int, end_ns: int, **args: Any) -> Event:
        times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
        return {"ph": "X", "cat": "user_annotation", "name": name, **lane, **times, "args": args}

    def enclosing(subgraph: Subgraph | None) -> Iterator[tuple[int, str]]:
        if subgraph is None:
            return iter(())
        names = (f"backend {backend}", f"subgraph {subgraph.title}", f"graph {subgraph.graph}")
        return enumerate(names, 1)  # Each is a little wider than the last, so they nest in any viewer.

    markers, events, start_ns = [], [], 0
    for number, step in steps.items():
        step_ns, start_ns = start_ns, start_ns + 4
        for subgraph, excerpt in step:
            end_ns, mark = start_ns + excerpt.length_ns, excerpt.events[0]["args"]["workbench"]
            events += [
                span(name, start_ns - gap, end_ns + gap, workbench=mark) for gap, name in enclosing(subgraph)
            ]
            events += [{**event, "ts": (event["ts"] + start_ns) / 1000} for event in excerpt.events]
            start_ns = end_ns + 7
        markers.append(span(f"ProfilerStep#{number}", step_ns, start_ns))
    return {**first.recording, "traceEvents": [*markers, *events, *first.recording["traceEvents"]]}
