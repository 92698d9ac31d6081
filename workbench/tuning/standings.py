"""Holds every candidate that was tried, decides which is the best so far, and says why the others aren't."""

from __future__ import annotations

from dataclasses import dataclass, field

from workbench import units
from workbench.measure.outcome import Measurement, Outcome, Outcomes
from workbench.record.statistics import SMALLEST_DIFFERENCE, Ratio, paired_ratio
from workbench.tuning.choices import BASELINE, DEFAULT, Choices

_BETTER = 1 / (1 + SMALLEST_DIFFERENCE)
_PROBLEMS = {
    "mismatch": "its results are wrong: ",
    "failed": "it failed: ",
    "oom": "it ran out of memory: ",
    "unavailable": "it is unavailable: ",
    "skipped": "",
}


@dataclass(frozen=True)
class Goal:
    kind: str
    memory_limit: int | None
    max_error: float | None
    budget_s: float


@dataclass
class Trial:
    choices: Choices | None
    """None for the code as it stands."""
    outcome: Outcome
    baseline_us: float | None = None
    """The baseline's time in the same rounds."""

    @property
    def label(self) -> str:
        return BASELINE if self.choices is None else self.choices.label

    @property
    def step(self) -> Measurement:
        return self.outcome.phases["step"]

    @property
    def peak_bytes(self) -> int | None:
        return self.outcome.total_peak_bytes

    @property
    def ratio(self) -> float | None:
        """Its time over the baseline's, if its results are right."""
        return self.step.ratio.value if self.step.status == "ok" and self.step.ratio else None


@dataclass
class Standings:
    goal: Goal
    trials: dict[str, Trial] = field(default_factory=dict)
    best: Trial | None = None
    is_confirmed: bool = False
    against_default: Ratio | None = None

    def add(self, trial: Trial, outcomes: Outcomes) -> None:
        """`outcomes` are those of the same rounds, which the best candidate so far has taken part in."""
        self.trials[trial.label] = trial
        if self.obstacle(trial) is None and (self.best is None or self._beats(trial, self.best, outcomes)):
            self.best = trial

    def finalists(self) -> list[Trial]:
        default = self.trials.get(DEFAULT)
        wanted = [self.trials[BASELINE], default if default and default.ratio else None, self.best]
        return list({trial.label: trial for trial in wanted if trial}.values())

    def confirm(self, outcomes: Outcomes) -> None:
        """Judges the finalists anew by fresh rounds. A less plain one has to be clearly better."""
        self.best = None
        for label, outcome in outcomes.items():
            trial, step = self.trials[label], outcome.phases["step"]
            if step.status == "ok":  # It was compiled and checked when it was first tried.
                for name in ("compile_s", "compile_cached", "check", "max_error", "relative_error"):
                    setattr(step, name, getattr(trial.step, name))
                for name in ("compile_phases", "precision", "lacks_counterparts", "output_summary"):
                    setattr(outcome, name, getattr(trial.outcome, name))
            trial.outcome, trial.baseline_us = outcome, outcomes[BASELINE].phases["step"].median_us
            if self.obstacle(trial) is None and (
                self.best is None or self._beats(trial, self.best, outcomes, clearly=True)
            ):
                self.best = trial
        self.is_confirmed = self.best is not None
        if self.best is not None and self.best.label != DEFAULT:
            self.against_default = _ratio(outcomes, self.best.label, DEFAULT)

    def is_too_inexact(self, trial: Trial) -> bool:
        return self._error_obstacle(trial) is not None

    def obstacle(self, trial: Trial) -> str | None:
        """Says why the candidate can't be the recipe, however fast it is."""
        step, limit = trial.step, self.goal.memory_limit
        if step.status != "ok":
            return f"{_PROBLEMS[step.status]}{step.error}".removesuffix(".")
        if step.ratio is None:
            return "it couldn't be timed beside the code as it stands"
        if trial.choices is not None and step.check in ("partial", "unchecked") and step.max_error is None:
            return "none of its results could be checked, because the step has none that it repeats"
        if trial.choices is not None and (obstacle := self._error_obstacle(trial)):
            return obstacle
        if trial.peak_bytes is None and (limit is not None or self.goal.kind == "memory"):
            return "its peak memory can't be measured"
        if limit is not None and trial.peak_bytes is not None and trial.peak_bytes > limit:
            return f"its peak of {units.size(trial.peak_bytes)} is above the limit of {units.size(limit)}"
        return None

    def why_dropped(self, trial: Trial) -> str | None:
        if (obstacle := self.obstacle(trial)) or self.best is None or trial is self.best:
            return obstacle
        best = "the code as it stands" if self.best.choices is None else self.best.label
        if self.goal.kind == "memory" and (self.best.peak_bytes or 0) < _BETTER * (trial.peak_bytes or 0):
            return f"it needs more memory than {best}"
        if (self.best.ratio or 0) < _BETTER * (trial.ratio or 0):
            return f"it is slower than {best}"
        return f"it isn't clearly better than {best}"

    def _error_obstacle(self, trial: Trial) -> str | None:
        error, most = trial.step.relative_error, self.goal.max_error
        if error is None and trial.choices is not None and trial.choices.lowers_precision:
            return "its error can't be measured, because it draws other random numbers"
        if most is not None and error is not None and error > most:
            return f"its relative error of {error:.1e} is above max_error={most:g}"
        return None

    def _beats(self, trial: Trial, other: Trial, outcomes: Outcomes, *, clearly: bool = False) -> bool:
        if self.goal.kind == "memory":
            assert trial.peak_bytes is not None and other.peak_bytes is not None
            if min(trial.peak_bytes, other.peak_bytes) < _BETTER * max(trial.peak_bytes, other.peak_bytes):
                return trial.peak_bytes < other.peak_bytes
            clearly = True
        if (ratio := _ratio(outcomes, trial.label, other.label)) is None:
            return (trial.ratio or 1) < _BETTER * (other.ratio or 1)
        return ratio.verdict == "faster" if clearly else ratio.value < _BETTER


def _ratio(outcomes: Outcomes, label: str, other: str) -> Ratio | None:
    own, theirs = (
        outcomes[each].rounds_us.get("step") if each in outcomes else None for each in (label, other)
    )
    return paired_ratio(own, theirs) if own and theirs else None
