"""Times each finalist in a plain loop, in a new process of its own, which is how its user will run it.

On the CPU, the allocator's thresholds rise with the largest block that a process has freed. In a new process,
eager mode has thousands of page faults in each step, and after a search it has none. That can move a gain by
a fifth, so the worker's own rounds won't do for a claim. A GPU's caching allocator has no such history.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from workbench.compat.dynamo import routing
from workbench.compat.inductor import provenance
from workbench.dynamo.step import Step
from workbench.measure import paired
from workbench.measure.outcome import Outcomes
from workbench.state import interrupts
from workbench.state.tensor_store import TensorStore
from workbench.state.user_state import live_leaves
from workbench.tuning.choices import BASELINE, Choices
from workbench.tuning.recipe import optimize_of
from workbench.tuning.standings import Trial
from workbench.tuning.step_facts import StepFacts
from workbench.tuning.trial_runner import TuningJob
from workbench.tuning.worker import Worker, WorkerError

_LEAST_BYTES = 2**20
_TURN_US, _FEWEST_CALLS, _WARM_CALLS = 250_000, 2, 3
_MOST_DEPARTURE = 2
"""A loop puts no state back. If that changes the time by this factor, it isn't the step that was tuned."""


def may_differ(facts: StepFacts, baseline: Trial) -> bool:
    """Whether the step allocates enough on the CPU for the allocator's history to matter."""
    return facts.device_type == "cpu" and (baseline.peak_bytes or 0) - facts.resident_bytes >= _LEAST_BYTES


class PlainLoop:
    """This runs in a worker that ends afterwards, so it may train its copy of the model."""

    def __init__(self, job: TuningJob, announce: Callable[[str], None], log: Callable[[str], None]) -> None:
        self._job = job
        # With the search's annotations, the code is found in Inductor's cache.
        annotate = provenance.annotate if job.options.memory else lambda module: module
        self._route = routing.Route(lambda module, inputs, users: users(annotate(module), inputs))

    def start(self, choices: Choices | None, facts: StepFacts) -> None:
        job = self._job
        self._fn = job.fn if choices is None else optimize_of(choices, facts, job.compilers)(job.fn)
        with torch.no_grad() if facts.drops_autograd else contextlib.nullcontext():
            self._step = Step(job.fn, job.args, job.kwargs, job.options, TensorStore())
        self._leaves = live_leaves()
        is_compiled = facts.unwrapped is not None or (choices is not None and choices.compiler is not None)
        with provenance.commenting([]) if is_compiled else contextlib.nullcontext():
            with self._route.active():
                self._step.first_forward(self._fn)
            self.run(_WARM_CALLS)

    def run(self, calls: int) -> dict[str, float]:
        step = self._step
        with self._route.active(), step.ambient.applied():
            start_s = time.perf_counter()
            for _ in range(calls):
                self._one_step()
            return {"step": (time.perf_counter() - start_s) / calls * 1e6}

    def _one_step(self) -> None:
        output, loss = self._step.forward(self._fn)
        if self._step.has_backward:
            self._step.first_backward(output, loss)
            for leaf in self._leaves:
                leaf.grad = None


def to_start(finalists: Sequence[Trial]) -> list[Trial]:
    """Eager's page faults differ by half between equal processes, so it gets three, which take turns."""
    baseline = finalists[0]
    return [*finalists, *([] if baseline.step.compile_s else [baseline, baseline])]


def _next_turn(workers: Iterator[Worker], calls: int) -> dict[str, float]:
    return next(workers).call("run", calls)  # type: ignore[no-any-return]


def time_in_turns(
    finalists: Sequence[Trial], workers: Sequence[Worker], facts: StepFacts, least_s: float
) -> paired.Rounds | None:
    """Gives None if a loop fails, or doesn't resemble the step that was tuned."""
    calls = max(math.ceil(_TURN_US / (finalists[0].step.median_us or math.inf)), _FEWEST_CALLS)
    own: dict[str, list[Worker]] = {}
    with interrupts.ExitStack() as stack:
        for trial, worker in zip(to_start(finalists), workers, strict=True):
            stack.callback(worker.stop)
            worker.start()
            worker.begin("start", trial.choices, facts)
            own.setdefault(trial.label, []).append(worker)
        turns = {
            label: functools.partial(_next_turn, itertools.cycle(each), calls) for label, each in own.items()
        }
        try:
            for worker in workers:
                worker.result()
        except WorkerError:
            return None
        rounds = paired.run_rounds(turns, BASELINE, patience_s=least_s, least_s=least_s, most_s=least_s)
    if rounds.errors:
        return None
    departures = (
        statistics.median(rounds.times_us[t.label]["step"]) / (t.step.median_us or 1) for t in finalists
    )
    return rounds if all(1 / _MOST_DEPARTURE < each < _MOST_DEPARTURE for each in departures) else None


def replace_times(outcomes: Outcomes, rounds: paired.Rounds) -> None:
    for label, outcome in outcomes.items():
        if (step := outcome.phases["step"]).status == "ok":
            outcome.rounds_us = times = rounds.times_us[label]
            step.median_us, step.rounds = statistics.median(times["step"]), len(times["step"])
            step.ratio = rounds.ratio(label, BASELINE, "step")
