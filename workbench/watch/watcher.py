"""Listens to a job's activities, and turns them into steps with their phases, memory and samples.

Only one thread's time is measured: the one that last started a model call, a backward pass or an optimizer's
step while no other thread was inside one. The calls of all threads are sampled.
"""

from __future__ import annotations

import contextlib
import gc
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor, nn

from workbench.compat.runtime import autograd, job_hooks
from workbench.compat.runtime.dispatch import tensors_in
from workbench.compat.runtime.job_hooks import FAILED, CompiledCall, End
from workbench.diagnostics import source_lines
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.errors import UnavailableError
from workbench.measure.optimizers import parameters_of
from workbench.options import Options, Window
from workbench.state.user_state import live_instances
from workbench.watch import losses, models
from workbench.watch.compile_listener import CompileListener
from workbench.watch.memory_meter import CpuMeter, MemoryMeter, meter_of
from workbench.watch.observation import DataSource, Observation
from workbench.watch.optimizer_log import OptimizerLog
from workbench.watch.phase_clock import IN_OPTIMIZER, OWN_WORK, PhaseClock
from workbench.watch.samples import Sample, SampleBook, Unsampled
from workbench.watch.step_log import Boundary, StepLog
from workbench.watch.step_profiler import StepProfiler

_OUTSIDE_THE_WINDOW = Unsampled("they seemed to lie outside the window when they were made")
_MOST_CALLS_BEFORE_AN_OPTIMIZER = 1000
_MOST_CALLS_SAMPLED_IN_DOUBT = 64


class _Thread(threading.local):
    def __init__(self) -> None:
        self.phases: list[str] = []
        self.boundary: tuple[Boundary, Hashable] | None = None
        """The boundary that the outermost activity will end in."""


class Watcher:
    """Implements `job_hooks.Listener`. `on_window_end` is called at each boundary after the window."""

    def __init__(self, options: Options, on_window_end: Callable[[], None] | None = None) -> None:
        self._options, self._window, self._on_window_end = options, Window.of(options.steps), on_window_end
        self._thread = _Thread()
        self._timed_phases = self._thread.phases
        """The phases of the thread whose time is measured."""
        self._has_begun = self._is_watching = False
        self._expects_an_optimizer: bool | None = None
        self._hooks = job_hooks.JobHooks(self)
        self._only_counts = self._has_stepped_inside_a_call = False
        self._meter, self._device = MemoryMeter(), torch.device("cpu")
        self._found = Observation(self._window)
        self._samples = SampleBook(self._aside)
        self._optimizers = OptimizerLog()
        self._profiler = StepProfiler(self._window, with_trace=options.trace)
        self._compiles = CompileListener(self._compiling, self._compiled, self._compiled_late)
        self._later_compiles: list[FrameTrace] = []
        self._modules: dict[int, nn.Module] = {}
        self._longest_collection_us = self._collection_start_ns = 0.0
        self._clock = PhaseClock()
        self._steps = StepLog(self._window, self._clock.read())

    def close(self) -> None:
        self._samples.close()
        self._profiler.close()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                self._meter = CpuMeter()
            except UnavailableError as error:
                self._found.why_no_memory = str(error)
            stack.callback(lambda: self._meter.close())
            stack.callback(self._profiler.stop)
            stack.enter_context(self._hooks.installed())
            stack.enter_context(self._compiles.listening())
            gc.callbacks.append(self._collecting)
            stack.callback(gc.callbacks.remove, self._collecting)
            stack.callback(setattr, self, "_is_watching", False)
            self._clock = PhaseClock()
            self._steps, self._is_watching = StepLog(self._window, self._clock.read()), True
            yield

    def result(self, error: BaseException | None) -> Observation:
        """`error` is what ended the job, if it didn't end well."""
        steps, found = self._steps, self._found
        steps.finish()
        self._clock.finish()
        found.rows, found.step_count, found.boundary = list(steps.rows()), steps.number, steps.kind
        found.counts, found.device = steps.counts, self._device
        found.samples = [sample for sample in self._samples.samples if steps.counts[sample]]
        found.compiles = self._compiles.result(steps.counts, self._later_compiles, error)
        found.optimizers = self._optimizers.result(self._modules.values(), self._device)
        found.profiled, found.why_not_profiled = self._profiler.result, self._profiler.why_not
        if len(found.devices) > 1:  # One device's share would pass for the whole.
            found.rows = [{**row, "peak_bytes": None, "end_bytes": None} for row in found.rows]
            if found.profiled is not None:
                found.profiled.has_allocations, found.profiled.holder = False, None
        return found

    # What the hooks report.

    def is_inside_a_call(self) -> bool:
        phases = self._thread.phases
        return (bool(phases) and phases[-1] != IN_OPTIMIZER) or autograd.is_in_backward()

    def module_called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End:
        return self._model_called(module, None, (args, kwargs), is_in_optimizer=False)

    def compiled_called(self, call: CompiledCall) -> End | None:
        target = call.target()
        optimizer = models.optimizer_stepped_by(target, call.args)
        if optimizer is None and self._only_counts:
            return None
        is_in_optimizer = bool(optimizer or self._thread.phases) and not any(
            isinstance(value, nn.Module) for value in (*models.modules_of(target), *call.args)
        )
        if optimizer is not None:
            self._before_optimizer(optimizer)
        return self._model_called(target, call.function, (call.args, call.kwargs), is_in_optimizer, optimizer)

    def backward_started(self, roots: Iterable[Any]) -> End | None:
        if autograd.is_in_backward() or "data" in self._thread.phases:
            return None
        self._take_over()
        self._upgrade(Boundary.BACKWARD)
        self._samples.note_backward(roots, self._steps.running.counts)
        self._check_loss(roots)
        key, depth = bool(self._steps.running.calls), self._enter("backward")

        def end(result: Any) -> None:
            if IN_OPTIMIZER in self._thread.phases and self._is_timed():
                self._clock.move(IN_OPTIMIZER, "other")  # The optimizer was running the job's closure.
            self._leave(depth, result, (Boundary.BACKWARD, key))

        return end

    def optimizer_started(self, optimizer: torch.optim.Optimizer | None) -> End | None:
        phases = self._thread.phases
        # This is zero_grad(), or a step in a gradient's hook.
        if optimizer is None or autograd.is_in_backward():
            if optimizer is not None:
                self._optimizers.note(optimizer)
            depth = self._enter("optimizer")
            return lambda result: self._leave(depth, result, None)
        if self._only_counts and not phases and self._steps.is_ended_by_alone(id(optimizer)):
            phases.append(IN_OPTIMIZER)
            return self._count_step
        self._before_optimizer(optimizer)
        if IN_OPTIMIZER in phases:  # A scaler, or another optimizer, has called this one.
            return None
        self._has_stepped_inside_a_call |= bool(phases)
        before = self._take_peak(), len(self._samples.samples), self._compiles.call_number
        depth = self._enter(IN_OPTIMIZER)

        def end(result: Any) -> None:
            peak_bytes, now_bytes = self._take_peak(), self._meter.current_bytes()
            # A closure, or compiled code, has its memory in the graphs that are replayed.
            if peak_bytes is not None and now_bytes is not None and before[2] == self._compiles.call_number:
                self._optimizers.note_temporaries(optimizer, peak_bytes - now_bytes)
            self._leave(depth, result, (Boundary.OPTIMIZER, id(optimizer)))

        return end

    def data_requested(self, loader: Any) -> End | None:
        if "data" in self._thread.phases:
            return None
        dataset, workers = job_hooks.loader_settings(loader)
        if self._is_timed():
            if isinstance(loader, torch.utils.data.DataLoader) and workers:
                self._stop_profiler()  # The workers that are about to be forked would inherit it.
            self._stop_a_provisional_profile()
            self._begin()
            if self._found.data_source is None and self._steps.may_be_in_window:
                self._found.data_source = DataSource(type(dataset).__name__, workers, _users_line())
        depth = self._enter("data")
        return lambda result: self._leave(depth, result, None)

    def profiler_requested(self) -> None:
        if not self._profiler.is_starting:
            self._stop_profiler()
            self._profiler.why_not = "other code in the job starts a torch profiler"

    def mark_step(self) -> None:
        """Ends a step by hand."""
        if self._is_watching:
            self._take_over()
            self._has_begun = True
            self._upgrade(Boundary.MANUAL)
            self._end_stretch(None)

    # Model calls and optimizers.

    def _model_called(
        self,
        target: Any,
        compiled: Callable[[], Any] | None,
        arguments: Any,
        is_in_optimizer: bool,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> End:
        self._take_over()
        self._compiles.call_number += 1
        identity = models.identity_of(target)
        if self._steps.has_had(identity) or (self._steps.kind is Boundary.BACKWARD and not is_in_optimizer):
            self._stop_a_provisional_profile()
        steps, sample = self._steps, self._sample(target, compiled, arguments, is_in_optimizer)
        self._begin()
        if self._profiler.is_running and not is_in_optimizer and not self._profiler.call_began():
            self._stop_profiler()
        steps.running.calls += not is_in_optimizer
        boundary = (Boundary.OPTIMIZER, id(optimizer)) if optimizer else (Boundary.CALL, identity)
        depth, position = self._enter("optimizer" if is_in_optimizer else "forward"), autograd.next_position()

        def end(output: Any) -> None:
            # A call that Dynamo failed in is replayed too, for the graphs before the failure.
            if output is not FAILED or self._compiles.has_raised_after_a_graph():
                steps.running.counts[sample] += 1
            if output is not FAILED and isinstance(sample, Sample):
                self._samples.note_output(sample, output, position)
            self._leave(depth, output, boundary)

        return end

    def _sample(
        self, target: Any, compiled: Callable[[], Any] | None, arguments: Any, is_in_optimizer: bool
    ) -> Sample | Unsampled:
        steps = self._steps
        # These calls may yet turn out to be the micro-batches of step 0.
        is_in_doubt = steps.kind < Boundary.OPTIMIZER and steps.number < _MOST_CALLS_SAMPLED_IN_DOUBT
        if not (steps.may_be_in_window or (is_in_doubt and 0 in self._window)):
            if self._compiles.call_number <= _MOST_CALLS_SAMPLED_IN_DOUBT:
                self._note_model(models.modules_of(target), [])
            return _OUTSIDE_THE_WINDOW
        sample, tensors = self._samples.sample_of(
            target, compiled, arguments, is_in_optimizer=is_in_optimizer
        )
        if tensors is not None and isinstance(sample, Sample):
            self._note_model(sample.model.modules, tensors)
        return sample

    def _note_model(self, modules: list[nn.Module], inputs: list[Tensor]) -> None:
        """Finds the job's device, and counts the memory that the model had before it was watched."""
        modules = [module for module in modules if id(module) not in self._modules]
        if not (modules or inputs):
            return
        with self._aside():
            weights = models.weights_of(modules)
            self._modules.update({id(module): module for module in modules if weights})
            devices = dict.fromkeys(
                tensor.device for tensor in (*weights, *inputs) if not (tensor.is_cpu or tensor.is_meta)
            )
            # A batch in shared memory or in a NumPy array isn't torch's allocation, and isn't counted.
            allocated = [tensor for tensor in inputs if models.is_allocated_by_torch(tensor)]
            gradients = [weight.grad for weight in weights if weight.is_leaf and weight.grad is not None]
            self._steps.add_resident(self._meter.include([*weights, *gradients, *allocated]))
        if devices and self._device.type == "cpu":
            self._move_to(next(iter(devices)))
        self._found.devices.update(devices)

    def _move_to(self, device: torch.device) -> None:
        self._stop_profiler()
        self._profiler.steps_renumbered()
        self._meter.close()
        self._device, self._steps.running.peak_bytes = device, None
        self._meter, self._found.why_no_memory = meter_of(device)
        self._meter.take_peak_bytes()
        if device.type == "cuda":
            self._clock.follow_device(lambda: _recorded_event(device))

    def _check_loss(self, roots: Iterable[Any]) -> None:
        with self._aside() if self._profiler.is_running else contextlib.nullcontext():
            value = None if self._found.bad_loss else losses.bad_value(roots)
        if value is not None:
            with self._aside():
                self._found.bad_loss = losses.bad_loss(value, self._steps.number, self._modules.values())

    def _before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._take_over()
        self._begin()
        self._upgrade(Boundary.OPTIMIZER)
        if optimizer not in self._optimizers.stepped:
            with self._aside():
                if self._optimizers.note(optimizer):
                    held = [*parameters_of(optimizer), *tensors_in(list(optimizer.state.values()))]
                    self._steps.add_resident(self._meter.include(held))

    # Phases.

    def _is_timed(self) -> bool:
        return self._thread.phases is self._timed_phases

    def _take_over(self) -> None:
        if not self._timed_phases:
            self._timed_phases = self._thread.phases

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._meter.take_peak_bytes()
            self._steps.running.gc_us = 0
            self._steps.begin(self._clock.read())
            self._start_profiler_if_due()

    def _enter(self, phase: str) -> int:
        phases = self._thread.phases
        phases.append(phase)
        if phases is self._timed_phases:
            self._switch(phase)
        return len(phases) - 1

    def _leave(self, depth: int, result: Any, boundary: tuple[Boundary, Hashable] | None) -> None:
        thread = self._thread
        was_in_optimizer = IN_OPTIMIZER in thread.phases[depth:]
        del thread.phases[depth:]
        if boundary is not None and result is not FAILED and boundary[0] is self._steps.kind:
            thread.boundary = boundary
        is_timed = self._is_timed() and self._is_watching
        if is_timed:
            self._switch(thread.phases[-1] if thread.phases else "other")
            if was_in_optimizer:
                self._clock.move(IN_OPTIMIZER, "optimizer")
        if not thread.phases:
            boundary, thread.boundary = thread.boundary, None
            if is_timed and boundary is not None and result is not FAILED and boundary[0] is self._steps.kind:
                self._end_stretch(boundary[1])

    def _switch(self, phase: str) -> None:
        self._clock.switch(phase)
        self._profiler.phase_began("optimizer" if phase == IN_OPTIMIZER else phase)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Keeps the workbench's own work out of the job's time and memory."""
        if not self._is_timed() or self._clock.phase == OWN_WORK:
            yield
            return
        phase = self._clock.phase
        self._switch(OWN_WORK)
        try:
            with self._meter.paused():
                yield
        finally:
            self._switch(phase)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        self._stop_profiler()  # It would record the compiler's own operators, and trace all its lines.
        depth = self._enter("compile")
        try:
            yield
        finally:
            self._leave(depth, None, None)

    def _compiled(self, trace: FrameTrace) -> None:
        self._steps.running.counts[trace] += 1
        self._steps.running.has_compiled = True
        where = source_lines.innermost([*trace.callers, trace.source]) or trace.source
        self._found.compile_lines.setdefault(self._steps.number, where)
        if self._steps.number >= (self._window.stop or math.inf):
            self._later_compiles.append(trace)

    def _compiled_late(self, time_us: float) -> None:
        if self._clock.phase in ("forward", "backward"):
            self._clock.move(self._clock.phase, "compile", time_us)

    def _collecting(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._collection_start_ns = perf_counter_ns()
        elif self._clock.phase not in (OWN_WORK, "compile"):
            time_us = (perf_counter_ns() - self._collection_start_ns) / 1000
            self._steps.running.gc_us += time_us
            if time_us > max(self._longest_collection_us, 1000) and self._steps.number:
                self._longest_collection_us, self._found.collection_line = time_us, _users_line()

    # Steps.

    def _upgrade(self, kind: Boundary) -> None:
        if kind > self._steps.kind:
            self._steps.upgrade(kind)
            self._found.compile_lines = dict(enumerate([*self._found.compile_lines.values()][:1]))
            self._found.bad_loss = self._found.bad_loss and self._found.bad_loss._replace(step=0)
            self._later_compiles.clear()
            with self._aside():
                self._profiler.steps_renumbered()

    def _take_peak(self) -> int | None:
        self._steps.running.note_peak(peak_bytes := self._meter.take_peak_bytes())
        return peak_bytes

    def _end_stretch(self, key: Hashable) -> None:
        steps, number = self._steps, self._steps.number
        self._take_peak()
        steps.running.end_bytes = self._meter.current_bytes()
        steps.add_boundary(key, self._clock.read(), is_last=self._must_end_step_0())
        if self._profiler.is_provisional and (not steps.number or self._profiler.is_running):
            self._profiler.extend_step_0()
            if steps.number or steps.kind >= Boundary.OPTIMIZER:
                self._stop_profiler()
        if steps.number > number and self._profiler.is_running:
            is_certain = steps.kind >= Boundary.OPTIMIZER
            if not (
                steps.is_between_steps and self._profiler.step_ended(steps.number - 1, is_certain=is_certain)
            ):
                self._stop_profiler()
        if steps.is_between_steps:
            self._start_profiler_if_due()
        steps.running.profiled = self._profiler.is_running
        self._after_boundary()

    def _count_step(self, result: Any) -> None:
        self._thread.phases.clear()
        if result is not FAILED:
            self._steps.number += 1
            self._after_boundary()

    def _after_boundary(self) -> None:
        """Far from the window, steps are only counted. Memory is still followed, and so are compiles."""
        steps, window = self._steps, self._window
        is_far = steps.number + 2 < window.start or steps.number >= (window.stop or math.inf)
        # A mark by hand may yet show that all of this is part of step 0.
        is_in_doubt = (
            0 in window and steps.kind < Boundary.MANUAL and steps.number < _MOST_CALLS_SAMPLED_IN_DOUBT
        )
        can_count = steps.kind >= Boundary.OPTIMIZER and not self._has_stepped_inside_a_call
        self._only_counts = is_far and can_count and steps.number > 1 and not is_in_doubt
        self._hooks.report_only_optimizers(self._only_counts)
        if self._on_window_end is not None and self._has_passed_the_window():
            self._on_window_end()

    def _must_end_step_0(self) -> bool:
        """A window that ends with step 0 or 1 can't wait for a boundary to repeat."""
        if self._steps.number or self._window.stop is None or self._window.stop > 2:
            return False
        with self._aside():
            return self._steps.kind is not Boundary.OPTIMIZER or not self._optimizers.expects_another()

    def _stop_a_provisional_profile(self) -> None:
        """Is called where step 1 may begin."""
        if self._profiler.is_provisional and self._profiler.is_running and not self._steps.is_between_steps:
            self._stop_profiler()
            self._steps.running.profiled = False

    def _start_profiler_if_due(self) -> None:
        last = self._steps.last_step
        is_wanted = self._options.trace or self._options.memory
        if is_wanted and self._profiler.wants(self._steps.number, follows_a_compile=last.has_compiled):
            with self._aside():
                self._profiler.start(
                    self._steps.number, self._meter, self._device, self._owners, 4 * last.calls + 16
                )
            self._steps.running.profiled |= self._profiler.is_running

    def _owners(self) -> list[Any]:
        return [*self._modules.values(), *self._optimizers.stepped]

    def _stop_profiler(self) -> None:
        if self._profiler.is_running:
            with self._aside():
                self._profiler.stop()

    def _has_passed_the_window(self) -> bool:
        """Before an optimizer's first step, what look like steps may be micro-batches or an evaluation."""
        steps, stop = self._steps, self._window.stop
        if stop is None or steps.number < stop:
            return False
        if steps.kind >= Boundary.OPTIMIZER:
            return True
        if self._expects_an_optimizer is None:
            with self._aside():
                self._expects_an_optimizer = bool(live_instances(torch.optim.Optimizer))
        if self._expects_an_optimizer:
            return steps.number >= stop + _MOST_CALLS_BEFORE_AN_OPTIMIZER
        may_see_backward = steps.kind is Boundary.CALL and torch.is_grad_enabled()
        return steps.number > 3 or not may_see_backward


def _users_line() -> source_lines.SourceLine | None:
    return source_lines.innermost_own(source_lines.current_stack())


def _recorded_event(device: torch.device) -> torch.cuda.Event | None:
    if torch.cuda.is_current_stream_capturing():
        return None
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event
