"""Compiles a cure under a real backend, checks its results, and times it beside the code as it stands."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping

from workbench.backends.backend import EAGER, Backend
from workbench.compat.dynamo import cure_settings, job_compiles, tracing
from workbench.diagnostics.cures.settings import Settings
from workbench.diagnostics.cures.trial import Timing, Trial
from workbench.measure.compile_cache import CompileCache
from workbench.measure.outcome import Outcomes
from workbench.measure.variant import Variant
from workbench.measure.whole_step import StepWorkload
from workbench.measure.workload import Context, Runner
from workbench.session.results import Results
from workbench.session.session import Session
from workbench.watch.models import Model
from workbench.watch.sample_steps import step_of

_MOST_FRAMES = 32
"""A job's model with more frames than this would take too long to compile twice more."""
_PATIENCE = 3


class CureTimer:
    def __init__(self, session: Session, results: Results) -> None:
        self._session, self._results = session, results
        self._measured: dict[Settings, tuple[str, Outcomes] | None] = {}

    def timed(self, trial: Trial, frames: Mapping[Model, int]) -> Trial:
        """Returns the trial as it is if nothing can be timed. `frames` are those of the trial's trace."""
        if (label := self._label()) is None or self._session.settings.is_out_of_time():
            return trial
        if trial.settings not in self._measured:
            self._measured[trial.settings] = self._measure(trial, label, frames)
        if (measured := self._measured[trial.settings]) is None:
            return trial
        subject, outcomes = measured
        without, cured = (outcome.phases["step"] for outcome in outcomes.values())
        if cured.status == "ok":
            return dataclasses.replace(trial, timing=Timing(label, subject, cured.ratio))
        if cured.status == "skipped" or (without.status, without.error) == (cured.status, cured.error):
            return trial
        trial = dataclasses.replace(trial, error=cured.error, timing=Timing(label, subject, None))
        return dataclasses.replace(trial, outcome="mismatch" if cured.status == "mismatch" else "failed")

    def _label(self) -> str | None:
        """The first backend that compiles, and that has given no wrong result or error."""
        results = self._results
        compared = [*results.checked.values(), *([results.step] if results.step else [])]
        for label, backend in self._session.backends.items():
            phases = (m for each in compared if label in each for m in each[label].phases.values())
            has_failed = any(m.status in ("mismatch", "unavailable", "oom", "failed") for m in phases)
            if backend.compile is not None and not backend.settings and not has_failed:
                return label if self._session.options.end_to_end else None
        return None

    def _measure(self, trial: Trial, label: str, frames: Mapping[Model, int]) -> tuple[str, Outcomes] | None:
        session, backend = self._session, self._session.backends[label]
        context = functools.partial(cure_settings.on_trial, trial.settings)
        assert session.captured is not None and trial.before is not None
        # Without a graph, the code as it stands runs eagerly.
        backends = (backend if trial.before.graphs else EAGER), backend
        if session.step is not None:
            workload = session.step_workload()
            try:
                return "the step", self._compare(workload, label, backends, context)
            finally:
                workload.compile(backend, context).close()
        known = session.captured.frames
        changed = [model for model in frames if frames[model] != known.get(model)]
        for model in (changed or [model for model in frames if frames[model]])[:1]:
            if max(frames[model], known.get(model, 0)) <= _MOST_FRAMES:
                outcomes = self._compare_in_job(model, label, backends, context)
                return outcomes and (f"the most frequent call of {model.name}", outcomes)  # type: ignore[return-value]
        return None

    def _compare_in_job(
        self, model: Model, label: str, backends: tuple[Backend, Backend], context: Context
    ) -> Outcomes | None:
        """The model's calls are first made in the job's order, because Dynamo learns from it what varies."""
        job, options = self._session.observation, self._session.options
        assert job is not None
        samples = [sample for sample in job.samples if sample.model is model]
        if any(sample.is_in_optimizer for sample in samples):
            return None
        with (
            contextlib.closing(CompileCache()) as cache,
            job_compiles.unskipped(job.compiles.traces),
            tracing.counters_kept(),
        ):
            self._session.settings.announce(f"compiling {model.name} under {label}, with and without a cure")
            for sample in samples:
                with step_of(sample, job, options) as step:
                    workload = StepWorkload(step, cache, job=model)
                    for backend, each in zip(backends, (None, context), strict=True):
                        with contextlib.suppress(Exception):  # The comparison reports a failure.
                            Runner(workload, workload.compile(backend, each), each)()
            with step_of(max(reversed(samples), key=job.counts.__getitem__), job, options) as step:
                return self._compare(StepWorkload(step, cache, job=model), label, backends, context)

    def _compare(
        self, workload: StepWorkload, label: str, backends: tuple[Backend, Backend], context: Context
    ) -> Outcomes:
        session, check = self._session, self._session.check
        cured = f"{label} with a cure"
        variants = [
            Variant(label, workload, backends[0], check=check),
            Variant(cured, workload, backends[1], context, check),
        ]
        started = {**session.settings.startup_s, cured: 0.0}
        return session.compare(
            variants, patience=_PATIENCE, measures_peak=False, may_profile=False, startup_s=started
        )
