"""Takes one variant through the stages of a comparison, and contains whatever it raises."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from workbench import units
from workbench.backends.backend import Backend
from workbench.compat.dynamo import compile_phases
from workbench.compat.inductor import compilers, cuda_graph_skips, kernel_reuse
from workbench.compat.runtime import cuda_capture
from workbench.compat.runtime.allocations import recording_snapshot
from workbench.distributed import lockstep, own_work
from workbench.errors import NotApplicableError
from workbench.measure import clock
from workbench.measure.correctness.checker import Checker, CheckResult
from workbench.measure.failures import classify
from workbench.measure.memory import NoPeaks, measure_peaks, with_residents
from workbench.measure.outcome import Measurement, Outcome
from workbench.measure.settings import OUT_OF_BUDGET, Settings
from workbench.measure.variant import Variant
from workbench.measure.workload import Runner, phases_of

WARM_CALLS_OF_CUDA_GRAPHS = 3
"""Inductor warms up in the first call, and records the forward and backward graphs in the next ones."""
_MOST_WARM_UP_US = 3e6
"""What libraries such as cuDNN may take to prepare their kernels in a first call."""


def release_cuda_graphs(backend: Backend, run: Runner) -> None:
    """Their memory pools would stay reserved."""
    if backend.cuda_graphs:
        run.compiled.close()
    if backend.release is not None:
        backend.release()


def free_cuda_graph_pools(backends: Iterable[Backend]) -> None:
    """Inductor's CUDA graphs end with their code, which is in reference cycles."""
    if torch.cuda.is_initialized() and any(b.cuda_graphs and b.release is None for b in backends):
        gc.collect()
        torch.cuda.empty_cache()


def in_recording_order(variants: Sequence[Variant]) -> list[Variant]:
    """Our own CUDA graphs come last. When Inductor records one, it frees their cuBLAS workspace."""
    return sorted(variants, key=lambda variant: variant.backend.release is not None)


class Candidate:
    """`run` is None before the variant is compiled, and after it has dropped out.

    `is_reference` says that the variant is the eager run which the others are checked against.
    """

    def __init__(self, variant: Variant, settings: Settings, *, is_reference: bool) -> None:
        self.variant = variant
        self.outcome = Outcome({})
        self.run: Runner | None = None
        self._label, self._backend, self._workload = variant.label, variant.backend, variant.workload
        self._settings, self._is_reference = settings, is_reference
        self._first_calls_s: dict[str, float] = {}
        self._first_calls = 1

    @functools.cached_property
    def _devices(self) -> list[torch.device]:
        return self._workload.mutations.devices()

    @property
    def _device(self) -> torch.device:
        return self._devices[0]

    def prepare(self, checker: Checker | None) -> None:
        """Compiles the variant, measures its peak and, if there is a checker, checks its results.

        A variant that asks for a check has no checker if eager ran out of memory.
        """
        if self._settings.is_out_of_time():
            self.outcome = Outcome.unmeasured(phases_of(self._workload), "skipped", OUT_OF_BUDGET)
            return
        self.outcome = Outcome({phase: Measurement() for phase in phases_of(self._workload)})
        self.outcome.devices = tuple(map(str, self._devices))
        with self._failures_contained():
            self._start_backend()
            with (
                compile_phases.timing() as self.outcome.compile_phases,
                kernel_reuse.watching(self._backend.name or self._label) as kernels,
            ):
                self._compile()
            self._account_for(kernels)
            self._drop_if_hopeless()
        with self._failures_contained():
            if self.run is not None and self._settings.measures_peak:
                self._measure_peak(self.run)
            if self.run is not None and self.is_compiled and self._has_written():
                self.mark_as_writing()
            elif self.run is not None and checker is not None:
                self._check(self.run, checker)
                if self.is_compiled and self._has_written():
                    self.mark_as_writing()
            elif self.run is not None and self.variant.check is not None:
                self.outcome.lacks_reference = True
                for measurement in self._working_phases().values():
                    measurement.check = "unchecked"

    @property
    def is_compiled(self) -> bool:
        return self._backend.compile is not None

    def writes_in_one_run(self) -> bool:
        with self._failures_contained():
            if self.run is not None:
                self.run()
        return self._has_written()

    def mark_as_writing(self) -> None:
        """The variant has changed a tensor that eager leaves alone, so it may not run again."""
        for phase in self._working_phases():
            error = "it changed an input or a weight that eager leaves alone."
            self.outcome.phases[phase] = Measurement("mismatch", error, "elementwise")
        self._drop_out()

    def _has_written(self) -> bool:
        has_written = self._workload.mutations.undo_stray_writes()
        if lockstep.anyone("stray writes", has_written) and not has_written:
            for phase in self._working_phases():
                error = "on another rank, it changed an input that eager leaves alone"
                self.outcome.phases[phase] = Measurement("skipped", error)
            return True
        return has_written

    def time_once(self) -> dict[str, float]:
        assert self.run is not None
        while not self.run.guard.is_free:  # A guarded execution waits before each collective.
            self.run()
        stopwatch = clock.stopwatch(self._devices, flushes_cache=not self._workload.is_whole_step)
        self.run(stopwatch)
        return stopwatch.read_us()

    def take_times(self, times_us: Mapping[str, list[float]], error: Exception | None) -> None:
        assert self.run is not None
        with self._failures_contained():
            if error is not None:
                raise error
            self.run.compiled.confirm()
            self.outcome.rounds_us, self.outcome.communicates = times_us, self.run.guard.communicates
            for phase, times in times_us.items():
                measurement = self.outcome.phases[phase]
                measurement.median_us, measurement.rounds = statistics.median(times), len(times)
                # Backends delay some compiling, such as that of the backward pass, until the first call.
                extra_s = max(self._first_calls_s[phase] - self._first_calls * measurement.median_us / 1e6, 0)
                measurement.compile_s = 0.0 if self._backend.compile is None else extra_s

    def measure_own_work(self) -> None:
        with self._failures_contained():
            if self.run is not None:
                self.outcome.own_work = own_work.measure(self.run, self.run.guard, self.outcome.rounds_us)

    def leave(self) -> None:
        """Ends the comparison. The compiled code stays with its workload's cache, for later comparisons."""
        if self.run is not None:
            release_cuda_graphs(self._backend, self.run)
        self.run = None

    def _drop_out(self) -> None:
        if self.run is not None:
            self.run.compiled.close()
        self.leave()

    def _start_backend(self) -> None:
        settings = self._settings
        if self._backend.start is not None and self._label not in settings.startup_s:
            settings.announce(f"starting {self._label}")
            start_s = time.perf_counter() - settings.warmup_s.get(self._label, 0)
            self._backend.start(self._device)
            settings.startup_s[self._label] = time.perf_counter() - start_s

    def _compile(self) -> None:
        if self._backend.compile is not None:
            doing = "preparing" if self.variant.check is None else "compiling and checking"
            self._settings.announce(f"{doing} {self._workload.title} under {self._label}")
            self._workload.mutations.copies.undo_drift()  # The backend may fold the weights into its code.
        hits, refusals = compilers.cache_hits(), compilers.cuda_graph_refusals()
        skips = self.outcome.cuda_graph_skips
        with cuda_graph_skips.listening(skips) if self._backend.cuda_graphs else contextlib.nullcontext():
            run = self._compile_and_call()
        run.compiled.confirm()
        self.outcome.code, self.outcome.fallbacks = run.compiled.code(), run.compiled.fallbacks()
        refused = self._device.type != "cuda" or compilers.cuda_graph_refusals() > refusals or bool(skips)
        self.outcome.without_cuda_graphs = self._backend.cuda_graphs and refused
        for measurement in self._working_phases().values():
            measurement.compile_cached = compilers.cache_hits() > hits

    def _drop_if_hopeless(self) -> None:
        """One slow call may be a stall, or a second compile. A very slow eager call is neither."""
        limit_us = self.variant.hopeless_us
        time_us = sum(self._first_calls_s.values()) * 1e6
        if time_us <= limit_us:
            return
        if self.is_compiled or time_us < limit_us + _MOST_WARM_UP_US:
            for _ in range(2):
                if (time_us := sum(self.time_once().values())) <= limit_us:
                    return
        raise NotApplicableError(f"a call took {units.duration(time_us)}, so it wasn't measured further")

    def _account_for(self, kernels: kernel_reuse.Kernels) -> None:
        build_s, phases_s = self._settings.kernel_build_s, dict(self.outcome.compile_phases)
        for measurement in self._working_phases().values():
            measurement.compile_cached = measurement.compile_cached or kernels.has_another_backends
        if self._settings.counts_earlier_kernels and (
            spared_s := sum(build_s.get(k, 0) for k in kernels.asked)
        ):
            self._first_calls_s[next(iter(self._first_calls_s))] += spared_s
            self.outcome.compile_phases = {
                **phases_s,
                "kernel_build": phases_s.get("kernel_build", 0) + spared_s,
            }
        build_s.update({key: phases_s.get("kernel_build", 0) / len(kernels.new) for key in kernels.new})

    def _compile_and_call(self) -> Runner:
        stopwatch, context = clock.HostStopwatch(self._devices), self.variant.context
        if self._backend.cuda_graphs and self._device.type == "cuda":
            self._first_calls = WARM_CALLS_OF_CUDA_GRAPHS
        with lockstep.attempt("the compile"), stopwatch(next(iter(self.outcome.phases))):
            self.run = run = Runner(self._workload, self._workload.compile(self._backend, context), context)
        try:
            with run.compiled.first_call():
                run(stopwatch)
                for _ in range(1, self._first_calls):
                    with cuda_capture.failure_contained(self._device):
                        run(stopwatch)
        except Exception as error:
            if lockstep.anyone("where it failed", run.phase != "backward"):
                raise
            self._mark_failed(["backward"], error)
            run.with_backward = False
        self._first_calls_s = {phase: time_us / 1e6 for phase, time_us in stopwatch.read_us().items()}
        return run

    def _measure_peak(self, run: Runner) -> None:
        if self._backend.cuda_graphs and self._device.type == "cuda":
            return  # A replay allocates nothing, so the allocator's peak doesn't show the graph's pool.
        peaks = measure_peaks(run, with_history=self._workload.with_history and self._settings.may_profile)
        if isinstance(peaks, NoPeaks):
            self.outcome.why_no_peak = peaks.why
        else:
            for phase, peak_bytes in peaks.by_phase.items():
                self.outcome.phases[phase].peak_bytes = peak_bytes
            if run.with_backward == self._workload.has_backward:
                held_bytes = self._workload.mutations.resident_bytes() + run.compiled.constants_bytes()
                self.outcome.total_peak_bytes = held_bytes + peaks.overall
                if peaks.history is not None:
                    self.outcome.history = with_residents(peaks.history, run)
                if self._settings.snapshots and self._workload.with_history and self._device.type == "cuda":
                    self._record_snapshot(run)

    def _record_snapshot(self, run: Runner) -> None:
        if torch.cuda.get_allocator_backend() == "native":  # The others raise.
            with recording_snapshot(self._device) as self.outcome.snapshot:
                run()

    def _check(self, run: Runner, checker: Checker) -> None:
        working = self._working_phases()
        if self._is_reference:
            checks = dict.fromkeys(working, CheckResult("reference", 0.0, 0.0))
        else:
            checks = checker.check(run)
            run.compiled.confirm()
        self.outcome.precision = self.variant.check.precision if self.variant.check else None
        earlier_error = None
        for phase, measurement in working.items():
            measurement.check, measurement.max_error = checks[phase].method, checks[phase].max_error
            measurement.relative_error = checks[phase].relative_error
            self.outcome.lacks_counterparts |= checks[phase].lacks_counterparts
            self.outcome.remark = self.outcome.remark or checks[phase].remark
            if error := checks[phase].error or earlier_error:
                measurement.status, measurement.error = "mismatch", error
                earlier_error = f"its {phase} pass is wrong."

    def _working_phases(self) -> dict[str, Measurement]:
        return {phase: m for phase, m in self.outcome.phases.items() if m.status == "ok"}

    def _mark_failed(self, phases: list[str], error: Exception) -> None:
        details = "".join(traceback.format_exception(error))
        self._settings.log(f"{self._label} on {self._workload.title}:\n{details}")
        for phase in phases:
            self.outcome.phases[phase] = Measurement(*classify(error))
        self.outcome.total_peak_bytes = self.outcome.history = None
        # The traceback's frames hold the failed run's tensors, and the next variant may need their memory.
        traceback.clear_frames(error.__traceback__)

    @contextlib.contextmanager
    def _failures_contained(self) -> Iterator[None]:
        try:
            with lockstep.attempt(f"a turn of {self._label}"):
                yield
        except Exception as error:
            self._mark_failed(list(self.outcome.phases), error)
            self._drop_out()
            self._workload.mutations.undo_stray_writes()
