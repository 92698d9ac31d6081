"""Tries the settings that may cure a graph break or a recompile: traces again with them, checks and times."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

from workbench.compat.distributed import collectives
from workbench.compat.dynamo import cure_settings, tracing
from workbench.diagnostics.cures.diagnosis import Diagnosis
from workbench.diagnostics.cures.judging import TraceResult
from workbench.diagnostics.cures.settings import Settings
from workbench.diagnostics.cures.trial import Trial
from workbench.dynamo.captured import Capture
from workbench.dynamo.graph_capture import capture_step
from workbench.errors import describe
from workbench.measure.device_health import require_working_gpu
from workbench.measure.settings import OUT_OF_BUDGET
from workbench.session.cure_timing import CureTimer
from workbench.session.results import Results
from workbench.session.session import Session
from workbench.state import interrupts
from workbench.state.tensor_store import TensorStore
from workbench.watch.models import Model
from workbench.watch.sample_tracing import SampleTracer

_MOST_SETTINGS = 3
_HIGHEST_LIMIT = 64


@dataclass(frozen=True)
class _Retraced:
    result: TraceResult
    frames: Mapping[Model, int]


class CureTrials:
    """Several findings often have the same cure, which is then traced and timed once."""

    def __init__(self, session: Session, results: Results) -> None:
        assert session.captured is not None
        self._session, self._captured = session, session.captured
        self._before = _result_of(session.captured.capture)
        self._timer = CureTimer(session, results)
        self._retraced: dict[Settings, _Retraced | str] = {}

    def wanted(self) -> list[Diagnosis]:
        findings = self._captured.capture.findings if self._session.options.try_cures else ()
        return [each for each in findings if isinstance(each, Diagnosis) and each.trials]

    def tried(self, problem: Diagnosis) -> Diagnosis:
        return problem.with_trials([self._trial(problem, each.settings) for each in problem.trials])

    def _trial(self, problem: Diagnosis, settings: Settings) -> Trial:
        before = self._before
        if why := self._why_not(problem, settings):
            return Trial(settings, "untried", why)
        after = self._trace(settings)
        if isinstance(after, str):
            return Trial(settings, "failed", after, before.counts)
        trial = Trial(settings, "no-effect", None, before.counts, after.result.counts)
        if failure := after.result.new_failure(before):
            return dataclasses.replace(trial, outcome="failed", error=failure)
        if not after.result.has_cured(problem, before):
            more = tuple(dict.fromkeys((*settings, *after.result.settings_for_the_rest(problem, before))))
            return self._trial(problem, more) if len(settings) < len(more) <= _MOST_SETTINGS else trial
        return self._timer.timed(dataclasses.replace(trial, outcome="cured"), after.frames)

    def _why_not(self, problem: Diagnosis, settings: Settings) -> str | None:
        if (world := collectives.world()) is not None and world.size > 1:
            return "cures aren't tried in a job with several ranks"
        if not self._before.shows(problem):
            return "the replays of the recorded calls don't show the problem"
        if any(s.name == "recompile_limit" and int(s.value) > _HIGHEST_LIMIT for s in settings):
            return "so many compiles would take too long"
        if settings not in self._retraced and self._session.settings.is_out_of_time():
            return OUT_OF_BUDGET
        return None

    def _trace(self, settings: Settings) -> _Retraced | str:
        """Gives the error, if the code raises with these settings."""
        if settings not in self._retraced:
            self._session.settings.announce(f"tracing with {' and '.join(each.code for each in settings)}")
            try:
                with cure_settings.on_trial(settings), tracing.counters_kept():
                    self._retraced[settings] = self._trace_again()
            except Exception as error:
                interrupts.check()
                require_working_gpu()
                self._session.settings.log("".join(traceback.format_exception(error)))
                self._retraced[settings] = describe(error)
        return self._retraced[settings]

    def _trace_again(self) -> _Retraced:
        session = self._session
        with contextlib.closing(TensorStore()) as tensor_store:
            if session.step is not None:
                capture = capture_step(session.step, tensor_store, session.output_capture, warm_runs=0)
                return _Retraced(_result_of(capture), {})
            job = session.observation
            assert job is not None
            tracer = SampleTracer(job, session.options, tensor_store, session.output_capture)
            return _Retraced(_result_of(tracer.trace(job.samples, lambda activity: None)), tracer.frames)


def _result_of(capture: Capture) -> TraceResult:
    traced = capture.replayed or capture
    failures = [each for each in capture.findings if each.code == "replay-failed"]
    return TraceResult(len(traced.graphs), traced.breaks, traced.recompiles, [*traced.findings, *failures])
