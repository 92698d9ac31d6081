"""Runs each backend again under the profiler, inside named ranges. These runs never count as timings."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from workbench.compat.runtime import profiling
from workbench.distributed import lockstep
from workbench.measure.trace_excerpts import Excerpt, ProfilerTrace
from workbench.measure.workload import Runner, Workload
from workbench.split.subgraphs import Subgraph
from workbench.transforms import ranges

Excerpts = dict[tuple[Subgraph, str], Excerpt]
"""The excerpts by subgraph and phase."""
_ROUNDS = 3
_QUICK_US = 50_000


@dataclass
class Traced:
    """One backend's traced pass over a set of equal subgraphs."""

    excerpts: Excerpts = field(default_factory=dict)
    error: Exception | None = None


def run_traced(workload: Workload, runs: Mapping[str, Runner], time_us: float) -> dict[str, Traced]:
    """Traces the workload once for each of the equal subgraphs that it represents.

    `time_us` is how long one run under all backends takes. Ranges nest as graph, subgraph, backend, phase,
    node.
    """
    device, equals = workload.mutations.device(), workload.to_trace
    tracer = _Tracer(device, equals[0], runs)
    # NVTX ranges nest within a thread, and on a GPU the backward pass would run in another.
    with torch.autograd.set_multithreading_enabled(False), contextlib.closing(tracer):
        tracer.prepare(workload)
        if profiling.why_not_profiled(device) is not None:
            for subgraph in equals:
                tracer.run(subgraph)
            return tracer.results
        # A single execution may be stalled. If more are cheap, the one with the median time is kept.
        is_quick = lockstep.everyone("more traces", len(equals) < _ROUNDS and time_us < _QUICK_US)
        options = {"use_device": "cuda"} if device.type == "cuda" else {}
        with profiling.profiling(**options) as profiler, ranges.noting() as notes:
            torch.empty(0, device=device)  # The first event pays for the profiler's buffers.
            for turn in range(_ROUNDS if is_quick else 1):
                for subgraph in equals:
                    with ranges.without_nvtx() if turn else contextlib.nullcontext():
                        tracer.run(subgraph)
    tracer.cut(ProfilerTrace(_exported(profiler), notes))
    return tracer.results


def _exported(profiler: torch.autograd.profiler.profile) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        with profiling.native_stderr_closed():
            profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        from workbench.importers.chrome_trace.parser import read_json

        return read_json(path)


class _Tracer:
    def __init__(self, device: torch.device, original: Subgraph, runs: Mapping[str, Runner]) -> None:
        self.results = {label: Traced() for label in runs}
        self._device, self._original, self._runs = device, original, dict(runs)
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
                    self._rounds.setdefault((label, subgraph), []).append(self._run_phases(run))

    def cut(self, recording: ProfilerTrace) -> None:
        for (label, subgraph), rounds in self._rounds.items():
            if label in self._runs:
                lengths = [sum(map(recording.length_us, phases.values())) for phases in rounds]
                for phase, number in rounds[lengths.index(statistics.median_low(lengths))].items():
                    self.results[label].excerpts[subgraph, phase] = recording.excerpt(number, subgraph, phase)

    def close(self) -> None:
        self._stack.close()

    def _run_phases(self, run: Runner) -> dict[str, int]:
        """Gives the number of each phase's range."""
        numbers = {}

        @contextlib.contextmanager
        def phase(name: str) -> Iterator[None]:
            self._synchronize()
            with ranges.named(f"phase {name}") as numbers[name]:
                yield
                self._synchronize()

        run(phase)
        return numbers

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    @contextlib.contextmanager
    def _contained(self, label: str) -> Iterator[None]:
        try:
            with lockstep.attempt(f"a trace of {label}"):
                yield
        except Exception as error:
            self.results[label].error = error
            del self._runs[label]
