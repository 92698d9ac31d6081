"""Runs each backend again under the profiler, inside named ranges. These runs never count as timings."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from workbench.compat.runtime import profiling
from workbench.distributed import lockstep
from workbench.measure import clock
from workbench.measure.trace_excerpts import Excerpt, ProfilerTrace
from workbench.measure.workload import Runner, Workload
from workbench.record.statistics import FEWEST_EXECUTIONS
from workbench.split.subgraphs import Subgraph
from workbench.transforms import ranges

Excerpts = dict[tuple[Subgraph, str], Excerpt]
"""The excerpts by subgraph and phase."""
_WANTED_EXECUTIONS = 5
_SPARE_US = 100_000
"""How long the further rounds of one set of equal subgraphs may take."""
_NODE_US = 150
"""About what it costs to record, export and read the events of one node under one backend."""
_SPARE_KERNELS = 20
"""A profiler can lose its first kernels, so it is given some that don't matter."""


@dataclass
class Traced:
    """One backend's traced pass over a set of equal subgraphs."""

    excerpts: Excerpts = field(default_factory=dict)
    error: Exception | None = None


def run_traced(workload: Workload, runs: Mapping[str, Runner], time_us: float) -> dict[str, Traced]:
    """Traces the workload for each of the equal subgraphs that it represents, in one or more rounds.

    `time_us` is how long one run under all backends takes. Ranges nest as graph, subgraph, backend, phase,
    node.
    """
    device, equals = workload.mutations.device(), workload.to_trace
    tracer = _Tracer(equals[0], runs)
    # NVTX ranges nest within a thread, and on a GPU the backward pass would run in another.
    with torch.autograd.set_multithreading_enabled(False), contextlib.closing(tracer):
        tracer.prepare(workload)
        if profiling.why_not_profiled(device) is not None:
            for subgraph in equals:
                tracer.run(subgraph)
            return tracer.results
        affordable = count_rounds(len(equals), time_us, len(equals[0].fx.nodes) * len(runs))
        rounds = min(lockstep.gather("the rounds to trace", affordable))
        with recording(device) as recorded:
            for turn in range(rounds):
                for subgraph in equals:
                    with ranges.without_nvtx() if turn else contextlib.nullcontext():
                        tracer.run(subgraph)
    tracer.cut(recorded[0])
    return tracer.results


def count_rounds(equals: int, time_us: float, nodes: int) -> int:
    """How often to trace each of the equal subgraphs, so that together they show the spread of their times.

    A subgraph that is too slow for that is traced once, and a diff takes its spread from the timed rounds.
    """
    fewest, wanted = math.ceil(FEWEST_EXECUTIONS / equals), math.ceil(_WANTED_EXECUTIONS / equals)
    if (fewest - 1) * equals * time_us > _SPARE_US:
        return 1
    affordable = 1 + int(_SPARE_US / (equals * (time_us + _NODE_US * max(nodes, 1))))
    return min(max(affordable, fewest), wanted)


@contextlib.contextmanager
def recording(device: torch.device) -> Iterator[list[ProfilerTrace]]:
    """Runs the profiler. Yields a list, to which the trace is added at the end."""
    is_of_gpu, recorded = device.type == "cuda", list[ProfilerTrace]()
    with (
        profiling.profiling(**{"use_device": "cuda"} if is_of_gpu else {}) as profiler,
        ranges.noting() as notes,
    ):
        torch.empty(0, device=device)  # The first event pays for the profiler's buffers.
        for _ in range(_SPARE_KERNELS if is_of_gpu else 0):
            torch.ones(1, device=device)
            torch.cuda.synchronize(device)
        yield recorded
    recorded.append(ProfilerTrace(_exported(profiler), notes, is_of_gpu=is_of_gpu))


def phase_ranges(run: Runner) -> dict[str, list[int]]:
    """Runs once, as a timed run would. Gives the numbers of each phase's ranges, which hold its GPU work."""
    numbers: dict[str, list[int]] = {}
    gpus = [device for device in run.workload.mutations.devices() if device.type == "cuda"]

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        for gpu in gpus:
            if not run.workload.is_whole_step:
                clock.flush_cache(gpu)
            torch.cuda.synchronize(gpu)
        with ranges.named(f"phase {name}") as number:
            numbers.setdefault(name, []).append(number)
            yield
            for gpu in gpus:
                torch.cuda.synchronize(gpu)

    run(phase)
    return numbers


def _exported(profiler: torch.autograd.profiler.profile) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        with profiling.native_stderr_closed():
            profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        from workbench.importers.chrome_trace.parser import read_json

        return read_json(path)


class _Tracer:
    def __init__(self, original: Subgraph, runs: Mapping[str, Runner]) -> None:
        self.results = {label: Traced() for label in runs}
        self._original, self._runs = original, dict(runs)
        self._stack = contextlib.ExitStack()
        self._rounds: dict[tuple[str, Subgraph], list[dict[str, int]]] = {}

    def prepare(self, workload: Workload) -> None:
        for label, run in list(self._runs.items()):
            with self._contained(label):
                compiled = self._stack.enter_context(run.compiled.with_ranges())
                ranged = self._runs[label] = Runner(workload, compiled, run.context)
                ranged.with_backward, ranged.guard = run.with_backward, run.guard
                if ranged.compiled is not run.compiled:
                    ranged()  # Run it once, so that lazy compiling stays out of the trace.

    def run(self, subgraph: Subgraph) -> None:
        names = {a.name: b.name for a, b in zip(self._original.fx.nodes, subgraph.fx.nodes, strict=True)}
        with (
            ranges.renaming(names),
            ranges.named(f"graph {subgraph.graph}", outermost=True),
            ranges.named(f"subgraph {subgraph.title}"),
        ):
            for label, run in list(self._runs.items()):
                with self._contained(label), ranges.named(f"backend {label}"):
                    self._rounds.setdefault((label, subgraph), []).append(
                        {phase: number for phase, (number,) in phase_ranges(run).items()}
                    )

    def cut(self, trace: ProfilerTrace) -> None:
        for (label, subgraph), rounds in self._rounds.items():
            if label in self._runs:
                rounds = [each for each in rounds if trace.is_complete([*each.values()])] or rounds
                lengths = [sum(map(trace.length_us, phases.values())) for phases in rounds]
                # A single execution may be stalled, so the trace of the step gets the median one.
                for phase, number in rounds.pop(lengths.index(statistics.median_low(lengths))).items():
                    repeats = tuple(trace.excerpt(other[phase], subgraph, phase) for other in rounds)
                    self.results[label].excerpts[subgraph, phase] = dataclasses.replace(
                        trace.excerpt(number, subgraph, phase), repeats=repeats
                    )

    def close(self) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def _contained(self, label: str) -> Iterator[None]:
        try:
            with lockstep.attempt(f"a trace of {label}"):
                yield
        except Exception as error:
            self.results[label].error = error
            del self._runs[label]
