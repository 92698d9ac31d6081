"""Makes the run of `benchmark`: measures the variants at each point in turn, and has the results stored."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from workbench.compat.inductor import provenance
from workbench.dynamo.step import name_of
from workbench.measure.failures import classify
from workbench.measure.outcome import Outcome, Outcomes
from workbench.measure.settings import OUT_OF_BUDGET, Settings
from workbench.measure.step_comparison import StepComparison
from workbench.options import Options
from workbench.record.schema import Finding, Status
from workbench.session import environment
from workbench.session.results import NOT_REACHED
from workbench.session.run_recorder import Progress
from workbench.state import interrupts
from workbench.state.user_state import lost_change_findings
from workbench.variants.entries import Entry
from workbench.variants.isolation import isolated
from workbench.variants.metric import Metric
from workbench.variants.recorder import Row, VariantRecorder, findings_about, row_of
from workbench.variants.sweep import Point, Sweep

ArgumentCheck = Callable[[Any, Any], tuple[Sequence[Any], Mapping[str, Any]]]
_SWEEP_PATIENCE = 3
"""The verdict at one point of many matters less than a lone one."""


class Benchmark:
    def __init__(
        self,
        entries: Mapping[str, Entry],
        sweep: Sweep,
        metric: Metric | None,
        options: Options,
        progress: Progress,
    ) -> None:
        self._entries, self._sweep, self._metric, self._options = entries, sweep, metric, options
        self._labels, self._points = list(entries), sweep.points()
        self._recorder = recorder = VariantRecorder(options, progress)
        self._place = ""
        self._lost_changes: list[str] = []
        self._settings = Settings(
            deadline_s=time.perf_counter() + (math.inf if options.budget_s is None else options.budget_s),
            announce=lambda activity: recorder.announce(f"{self._place}{self._place and ': '}{activity}"),
            log=recorder.output_capture.add,
        )
        self._results = [self._unmeasured("skipped", NOT_REACHED) for _ in self._points]
        self._shown = len(self._points) - 1
        """The point that `totals` holds: the last one at which the baseline ran."""

    def run(self, checked: ArgumentCheck) -> Path:
        with isolated(), self._recorder.recording():
            last = len(self._points) - 1
            for position in range(last + 1):
                self._recorder.position = (position, last + 1) if last else (0, 0)
                self._results[position] = outcomes = self._measure(
                    position, checked, is_profiled=position == last
                )
                if outcomes[self._labels[0]].first_problem() is None:
                    self._shown = position
                self._write()
                self._recorder.show_verdicts(self._place or "the whole step", self._rows(position))
            wants_profile = self._options.trace or self._options.memory
            if self._shown != last and wants_profile and not self._settings.is_out_of_time():
                for label, again in self._measure(self._shown, checked, is_profiled=True).items():
                    outcome = self._results[self._shown][label]
                    outcome.trace, outcome.history = again.trace, again.history
                self._write()
        assert self._recorder.folder is not None
        return self._recorder.folder

    def _measure(self, position: int, checked: ArgumentCheck, *, is_profiled: bool) -> Outcomes:
        """The profiler runs only at the end, because on a GPU it slows all later launches."""
        point, baseline = self._points[position], self._labels[0]
        self._place = self._sweep.title(point)
        if position and self._settings.is_out_of_time():
            return self._unmeasured("skipped", OUT_OF_BUDGET)
        try:
            args, kwargs = checked(*self._sweep.arguments(point))
        except Exception as error:
            status, text = classify(error)
            if status != "oom" and not position:
                raise
            self._settings.log("".join(traceback.format_exception(error)))
            self._open(None)
            return self._unmeasured(status, f"in args: {text}")
        with interrupts.ExitStack() as stack:
            comparison = StepComparison(args, kwargs, self._options, self._settings)
            stack.callback(comparison.close)
            for label, entry in self._entries.items():
                # The user sees the output and the errors of the very first call, as without the workbench.
                is_first_call = label == baseline and not position
                with contextlib.nullcontext() if is_first_call else self._recorder.output_capture.diverted():
                    comparison.add(label, entry.fn, entry.backend, may_fail=not is_first_call)
                if label == baseline:
                    self._open(comparison)
            self._lost_changes += comparison.lost_changes()
            if any(variant.backend.compile for variant in comparison.variants.values()):
                provenance.load_inductor()  # now, so that it is in no variant's compile time
            changes: dict[str, Any] = {"patience": _SWEEP_PATIENCE} if self._sweep.values else {}
            if self._metric is not None:
                changes["with_runs"] = functools.partial(self._metric.apply, baseline)
            with self._recorder.output_capture.diverted():
                return comparison.measure(
                    self._labels, is_profiled=is_profiled, with_traces=self._options.trace, **changes
                )

    def _open(self, comparison: StepComparison | None) -> None:
        baseline = self._labels[0]
        step = comparison.step_of(baseline) if comparison and baseline in comparison.variants else None
        is_new = self._recorder.folder is None
        if step is None and not is_new:
            return
        device = step.state.mutations.device() if step else torch.get_default_device()
        meta: dict[str, Any] = {"step": step.description if step else "unknown", "backends": self._labels}
        meta |= {"benchmark": self._about(), **environment.describe_machine(device)}
        self._recorder.open(name_of(self._entries[baseline].fn), meta)
        if is_new:
            self._write()

    def _about(self) -> dict[str, Any]:
        return {
            "variants": {label: entry.description for label, entry in self._entries.items()},
            "sweep": list(self._sweep.values),
            "point": self._sweep.shown(self._points[self._shown]) or None,
            "items": self._sweep.what_items_are(),
            "metric": self._metric and self._metric.name,
        }

    def _write(self) -> None:
        rows = [self._rows(position) for position in range(len(self._points))]
        places = zip(map(self._sweep.title, self._points), rows, self._results, strict=True)
        found = findings_about({place: (own, outcomes) for place, own, outcomes in places})
        self._recorder.write(
            rows[self._shown],
            self._results[self._shown],
            [*found, *self._own_findings([row for own in rows for row in own])],
            swept=[
                (self._sweep.shown(point), row)
                for point, own in zip(self._points, rows, strict=True)
                for row in own
                if point
            ],
            benchmark=self._about(),
            backend_startup_s=self._settings.startup_s,
        )

    def _own_findings(self, rows: Sequence[Row]) -> Iterator[Finding]:
        yield from lost_change_findings(self._lost_changes)
        if any(row["error"] == OUT_OF_BUDGET for row in rows):
            message = f"The budget of {self._options.budget_s:g} s was spent, and what remained was skipped."
            yield Finding("budget-spent", "warning", message, "Raise budget_s.")
        if labels := list(dict.fromkeys(row["backend"] for row in rows if row["check"] == "unchecked")):
            message = (
                f"Some results of {' and '.join(labels)} weren't checked, because {self._labels[0]} gave "
                "none to compare them with: it failed, or it returns and changes no value."
            )
            yield Finding("unchecked", "warning", message)

    def _rows(self, position: int) -> list[Row]:
        point: Point = self._points[position]
        return [
            row_of(label, outcome, is_baseline=label == self._labels[0], items=self._sweep.items(point))
            for label, outcome in self._results[position].items()
        ]

    def _unmeasured(self, status: Status, error: str) -> Outcomes:
        return {label: Outcome.unmeasured(("step",), status, error) for label in self._labels}
