"""Compares backends on one workload: compile, weigh, check, then time in pairs."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.analysis.history import History
from workbench.analysis.statistics import Ratio
from workbench.backends.backend import Backend
from workbench.compat import compile_phases, compilers
from workbench.compat.allocations import recording_snapshot
from workbench.errors import OtherRankError
from workbench.measure import clock, paired
from workbench.measure.correctness import Check, Checker
from workbench.measure.failures import classify
from workbench.measure.memory import measure_peaks, with_residents
from workbench.measure.own_work import OwnWork, measure_own_work
from workbench.measure.traced import Excerpts, Traced, run_traced
from workbench.measure.workload import Runner, Workload, phases_of
from workbench.ranks import lockstep
from workbench.record.schema import Status
from workbench.state.vault import Vault

OUT_OF_BUDGET = "budget_s was spent"


@dataclass
class Measurement:
    """One phase of one workload under one backend. None is what wasn't measured."""

    status: Status = "ok"
    error: str | None = None
    check: str | None = None
    max_error: float | None = None
    median_us: float | None = None
    ratio: Ratio | None = None
    rounds: int | None = None
    compile_s: float | None = None
    compile_cached: bool | None = None
    peak_bytes: int | None = None


@dataclass
class Outcome:
    """One workload under one backend."""

    phases: dict[str, Measurement]
    code: str | None = None
    total_peak_bytes: int | None = None
    """Over all phases, with the parameters, buffers and inputs that are read."""
    history: History | None = None
    snapshot: dict[str, Any] | None = None
    without_cuda_graphs: bool = False
    """The backend was to use CUDA graphs, and didn't."""
    trace_error: str | None = None
    excerpts: Excerpts = field(default_factory=dict)
    rounds_us: Mapping[str, list[float]] = field(default_factory=dict)
    own_work: OwnWork | None = None
    compile_phases: Mapping[str, float] = field(default_factory=dict)
    communicates: bool = False

    @classmethod
    def unmeasured(cls, phases: tuple[str, ...], status: Status, error: str) -> Outcome:
        return cls({phase: Measurement(status, error) for phase in phases})


@dataclass
class Bench:
    """What all comparisons of a run share."""

    backends: Mapping[str, Backend]
    rtol: float | None = None
    atol: float | None = None
    deadline_s: float = math.inf
    snapshots: bool = False
    patience: float = 1
    """How many times the usual time a close call gets."""
    announce: Callable[[str], None] = lambda activity: None
    log: Callable[[str], None] = lambda text: None
    startup_s: dict[str, float] = field(default_factory=dict)
    head_start_s: Mapping[str, float] = field(default_factory=dict)
    """The part of each backend's start that is done already."""

    def is_out_of_time(self) -> bool:
        return lockstep.anyone("the budget", time.perf_counter() >= self.deadline_s)


def compare(workload: Workload, bench: Bench) -> dict[str, Outcome]:
    """The outcome for each backend. Whatever a backend raises ends up in its own outcome."""
    phases = phases_of(workload)
    entrants = {label: _Entrant(label, backend, workload, bench) for label, backend in bench.backends.items()}
    with contextlib.ExitStack() as stack:
        bench.announce(f"running {workload.title} eagerly")
        try:
            with lockstep.attempt("the eager run"):
                workload.survey()
                eager = Runner(workload, workload.compile(Backend(None)))
                vault = stack.enter_context(contextlib.closing(Vault()))
                checker = Checker(eager, vault, bench.rtol, bench.atol)
        except Exception as error:
            bench.log("".join(traceback.format_exception(error)))
            status, text = classify(error)
            return {label: Outcome.unmeasured(phases, status, f"in eager: {text}") for label in entrants}
        for entrant in entrants.values():
            stack.callback(entrant.close)
            entrant.prepare(checker)
        _time(entrants, workload, bench)
        if workload.to_trace:
            _trace(entrants, workload, bench)
    return {label: entrant.outcome for label, entrant in entrants.items()}


def _trace(entrants: Mapping[str, _Entrant], workload: Workload, bench: Bench) -> None:
    bench.announce(f"tracing {workload.title}")
    runs = {label: entrant.run for label, entrant in entrants.items() if entrant.run is not None}
    time_us = sum(m.median_us or 0 for e in entrants.values() for m in e.outcome.phases.values())
    try:
        with lockstep.attempt("the traced pass"):
            results = run_traced(workload, runs, time_us) if runs else {}
    except Exception as error:  # The profiler's own failure costs no measurement.
        results = dict.fromkeys(runs, Traced(error=error))
    for label, traced in results.items():
        outcome = entrants[label].outcome
        outcome.excerpts = traced.excerpts
        if traced.error is not None:
            details = "".join(traceback.format_exception(traced.error))
            bench.log(f"Tracing {label} on {workload.title}:\n{details}")
            outcome.trace_error = classify(traced.error)[1]


def _time(entrants: Mapping[str, _Entrant], workload: Workload, bench: Bench) -> None:
    baseline = next(iter(entrants))
    ready = {label: entrant for label, entrant in entrants.items() if entrant.run is not None}
    if not ready:
        return
    bench.announce(f"timing {workload.title} under {', '.join(ready)}")
    rounds = paired.run_rounds(
        {label: entrant.timed for label, entrant in ready.items()},
        baseline,
        patience_s=paired.PATIENCE_S * bench.patience,
        deadline_s=bench.deadline_s,
    )
    for label, entrant in ready.items():
        entrant.finish(rounds.times_us.get(label, {}), rounds.errors.get(label))
    if lockstep.team() is not None:
        entrants[baseline].tell_own_work_from_waiting()
    for label, entrant in ready.items():
        for phase, measurement in entrant.outcome.phases.items():
            # Fast and wrong is not faster: a ratio needs both sides to be right.
            if measurement.status == entrants[baseline].outcome.phases[phase].status == "ok":
                measurement.ratio = rounds.ratio(label, baseline, phase)


class _Entrant:
    """One backend's way through a comparison. `run` is None once it is out."""

    def __init__(self, label: str, backend: Backend, workload: Workload, bench: Bench) -> None:
        self.outcome = Outcome({phase: Measurement() for phase in phases_of(workload)})
        self.run: Runner | None = None
        self._label, self._backend, self._workload, self._bench = label, backend, workload, bench
        self._first_call_s: dict[str, float] = {}

    @functools.cached_property
    def _device(self) -> torch.device:
        return self._workload.footprint.device()

    def prepare(self, checker: Checker) -> None:
        if self._bench.is_out_of_time():
            self.outcome = Outcome.unmeasured(phases_of(self._workload), "skipped", OUT_OF_BUDGET)
            return
        with self._failures_contained():
            self._start_backend()
            with compile_phases.timing() as self.outcome.compile_phases:
                self._compile()
        with self._failures_contained():
            if self.run is not None:
                strayed = self._workload.footprint.undo_stray_writes()
                self._weigh(self.run)
                self._check(self.run, checker, strayed)

    def timed(self) -> dict[str, float]:
        assert self.run is not None
        while not self.run.track.is_free:  # A guarded execution waits before each collective.
            self.run()
        stopwatch = clock.stopwatch(self._device)
        self.run(stopwatch)
        return stopwatch.read_us()

    def finish(self, times_us: Mapping[str, list[float]], error: Exception | None) -> None:
        assert self.run is not None
        with self._failures_contained():
            if error is not None:
                raise error
            self.run.compiled.confirm()
            self.outcome.rounds_us, self.outcome.communicates = times_us, self.run.track.communicates
            for phase, times in times_us.items():
                measurement = self.outcome.phases[phase]
                measurement.median_us, measurement.rounds = statistics.median(times), len(times)
                # Backends put off part of their work, the whole backward pass for one, until the first call.
                extra_s = max(self._first_call_s[phase] - measurement.median_us / 1e6, 0)
                measurement.compile_s = 0.0 if self._backend.compile is None else extra_s

    def tell_own_work_from_waiting(self) -> None:
        with self._failures_contained():
            if self.run is not None:
                self.outcome.own_work = measure_own_work(self.run, self.outcome.rounds_us)

    def close(self) -> None:
        if self.run is not None:
            self.run.compiled.close()
        self.run = None

    def _start_backend(self) -> None:
        if self._backend.start is not None and self._label not in self._bench.startup_s:
            self._bench.announce(f"starting {self._label}")
            start_s = time.perf_counter() - self._bench.head_start_s.get(self._label, 0)
            self._backend.start(self._device)
            self._bench.startup_s[self._label] = time.perf_counter() - start_s

    def _compile(self) -> None:
        if self._backend.compile is not None:
            self._bench.announce(f"compiling and checking {self._workload.title} under {self._label}")
        hits, refusals = compilers.cache_hits(), compilers.cuda_graph_refusals()
        stopwatch = clock.HostStopwatch(self._device)
        with lockstep.attempt("the compile"), stopwatch(next(iter(self.outcome.phases))):
            self.run = run = Runner(self._workload, self._workload.compile(self._backend))
        try:
            with run.compiled.first_call():
                run(stopwatch)
        except Exception as error:
            if lockstep.anyone("where it failed", run.phase != "backward"):
                raise
            self._mark(["backward"], error)
            run.with_backward = False
        run.compiled.confirm()
        self._first_call_s = {phase: time_us / 1e6 for phase, time_us in stopwatch.read_us().items()}
        self.outcome.code = run.compiled.code()
        refused = self._device.type != "cuda" or compilers.cuda_graph_refusals() > refusals
        self.outcome.without_cuda_graphs = self._backend.cuda_graphs and refused
        for measurement in self._standing().values():
            measurement.compile_cached = compilers.cache_hits() > hits

    def _weigh(self, run: Runner) -> None:
        if self._backend.cuda_graphs and self._device.type == "cuda":
            run()  # This call records the graph. Its pool is out of the allocator's sight, so no peak.
        elif peaks := measure_peaks(run, self._device, with_history=self._workload.with_history):
            for phase, peak_bytes in peaks.by_phase.items():
                self.outcome.phases[phase].peak_bytes = peak_bytes
            if run.with_backward == self._workload.has_backward:
                self.outcome.total_peak_bytes = self._workload.footprint.resident_bytes() + peaks.overall
                if peaks.history is not None:
                    self.outcome.history = with_residents(peaks.history, self._workload)
                if self._bench.snapshots and self._workload.with_history and self._device.type == "cuda":
                    with recording_snapshot(self._device) as self.outcome.snapshot:
                        run()

    def _check(self, run: Runner, checker: Checker, strayed: bool) -> None:
        standing = self._standing()
        if self._backend.compile is None:
            checks = dict.fromkeys(standing, Check("reference", 0.0))
        elif lockstep.anyone(
            "stray writes", (strayed := self._workload.footprint.undo_stray_writes() or strayed)
        ):
            if not strayed:
                raise OtherRankError("on another rank, it changed an input that eager leaves alone")
            checks = dict.fromkeys(
                standing, Check("elementwise", None, "it changed an input that eager leaves alone.")
            )
            self.close()
        else:
            checks = checker.check(run)
            run.compiled.confirm()
        earlier_error = None
        for phase, measurement in standing.items():
            measurement.check, measurement.max_error = checks[phase].method, checks[phase].max_error
            if error := checks[phase].error or earlier_error:
                measurement.status, measurement.error = "mismatch", error
                earlier_error = f"its {phase} pass is wrong."

    def _standing(self) -> dict[str, Measurement]:
        return {phase: m for phase, m in self.outcome.phases.items() if m.status == "ok"}

    def _mark(self, phases: list[str], error: Exception) -> None:
        self._bench.log(
            f"{self._label} on {self._workload.title}:\n{''.join(traceback.format_exception(error))}"
        )
        for phase in phases:
            self.outcome.phases[phase] = Measurement(*classify(error))
        self.outcome.total_peak_bytes = self.outcome.history = None
        # The traceback's frames hold the failed run's tensors, which the next backend may need room for.
        traceback.clear_frames(error.__traceback__)

    @contextlib.contextmanager
    def _failures_contained(self) -> Iterator[None]:
        try:
            with lockstep.attempt(f"a turn of {self._label}"):
                yield
        except Exception as error:
            self._mark(list(self.outcome.phases), error)
            self.close()
            self._workload.footprint.undo_stray_writes()
