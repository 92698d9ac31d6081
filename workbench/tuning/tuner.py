"""Makes the run of `tune`: measures the search's candidates within the budget, and confirms the best."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench import units
from workbench.errors import OptionError
from workbench.measure.outcome import Outcome, Outcomes
from workbench.measure.settings import OUT_OF_BUDGET
from workbench.planning.module_plan import ModulePlan
from workbench.record.schema import Finding, Status
from workbench.record.statistics import FEWEST_ROUNDS, ratio_columns
from workbench.session.run_recorder import Progress
from workbench.state import interrupts
from workbench.state.user_state import lost_change_findings
from workbench.tuning import plain_loops, recipe
from workbench.tuning.choices import BASELINE, DEFAULT, Choices, Compilers, usual_backends
from workbench.tuning.claim import claim_of
from workbench.tuning.screen import can_screen
from workbench.tuning.search import Search
from workbench.tuning.standings import Goal, Standings, Trial
from workbench.tuning.trial_host import TrialHost
from workbench.tuning.trial_runner import TuningJob
from workbench.tuning.worker import WorkerError
from workbench.variants.isolation import isolated
from workbench.variants.recorder import VariantRecorder, findings_about, row_of

# Shares of the budget for which each side is timed: at most in a trial, and at least in the last rounds.
_TRIAL_SHARE, _LEAST_SHARE = 1 / 100, 1 / 60
_LONGEST_CONFIRMATION_S = 10
_HOPELESS, _HOPELESS_FOR_MEMORY = 3, 6
"""A candidate is dropped at once if a call takes this many times as long as the baseline's."""
_WORTH_SCREENING_S = 20
"""If the whole step compiles sooner, capturing its subgraphs would cost more than it saves."""
_PLAN = "a checkpoint plan"


class Tuner:
    def __init__(self, job: TuningJob, goal: Goal, progress: Progress, *, has_own_backends: bool) -> None:
        self._job, self._goal, self._has_own_backends = job, goal, has_own_backends
        self._end_s = time.perf_counter() + goal.budget_s
        self._recorder = VariantRecorder(job.options, progress)
        self._standings = Standings(goal)
        self._unplanned: Outcomes = {}
        self._whole_compile_s = self._longest_compile_s = 0.0
        """How long the latest and the longest trial took that compiled the whole step."""
        self._start_s = 0.0
        """How long it took to start a worker."""
        self._is_short_of_time = self._has_ended = False

    def run(self) -> Path:
        """After Ctrl-C it gives the best so far, if the code as it stands has been measured."""
        try:
            with isolated(), self._recorder.recording(), interrupts.ExitStack() as stack:
                self._host = TrialHost(self._job, self._recorder.announce, self._recorder.output_capture)
                stack.callback(self._host.close)
                self._facts = self._host.start()
                self._start_s = time.perf_counter() - (self._end_s - self._goal.budget_s)
                stack.callback(self._write_the_last)
                self._measure_baseline()
                Search(self, self._standings, self._facts, self._compilers().choices).run()
                self._confirm()
        except KeyboardInterrupt:
            if BASELINE not in self._standings.trials:
                raise
        else:
            if self._standings.best is None:
                raise OptionError(f"{self._why_no_winner()} The run {self._folder.name} has all candidates.")
        return self._folder

    @property
    def _folder(self) -> Path:
        assert self._recorder.folder is not None
        return self._recorder.folder

    def _compilers(self) -> Compilers:
        if self._has_own_backends:
            return self._job.compilers
        return Compilers.of(usual_backends(self._facts.device_type, is_training=self._facts.is_training))

    def _measure_baseline(self) -> None:
        facts, limit = self._facts, self._goal.memory_limit
        if limit is not None and limit < facts.resident_bytes:
            raise OptionError(
                f"Nothing can meet the memory_limit of {units.size(limit)}: the weights, the inputs and any "
                f"state of the optimizer alone take {units.size(facts.resident_bytes)}."
            )
        outcomes = self._host.call("measure", [], [], is_new=True, most_s=_TRIAL_SHARE * self._goal.budget_s)
        if (problem := outcomes[BASELINE].first_problem()) is not None:
            raise OptionError(f"The step can't be measured as it stands: {problem.error}")
        self._standings.add(Trial(None, outcomes[BASELINE]), outcomes)
        self._recorder.open(facts.name, {"step": facts.description, **facts.machine, **self._meta()})
        self._write()

    def attempt(self, choices: Choices, *, varies: Choices | None = None) -> Trial:
        standings = self._standings
        if (known := standings.trials.get(choices.label)) is not None and known.choices == choices:
            return known
        if known is not None:  # Another plan has as many checkpoints.
            return self.attempt(dataclasses.replace(choices, number=choices.number + 1), varies=varies)
        start_s, outcomes = time.perf_counter(), dict[str, Outcome]()
        is_whole = choices.compiler is not None and not choices.is_regional
        try:
            if why := self._why_not(choices, varies):
                outcome = _unmeasured("skipped", why)
            else:
                outcomes = self._measure(choices)
                outcome = outcomes[choices.label]
        except WorkerError as error:
            self._is_short_of_time |= error.is_timeout
            outcome = _unmeasured("skipped" if error.is_timeout else "failed", str(error))
        trial = Trial(choices, outcome, outcomes[BASELINE].phases["step"].median_us if outcomes else None)
        if is_whole and trial.ratio is not None:
            self._whole_compile_s = time.perf_counter() - start_s
            self._longest_compile_s = max(self._longest_compile_s, self._whole_compile_s)
        self._take_eager_error(trial)
        standings.add(trial, outcomes)
        self._write()
        rows = [row_of(BASELINE, outcomes[BASELINE], is_baseline=True, items=None)] if outcomes else []
        own = row_of(choices.label, outcome, is_baseline=False, items=None)
        self._recorder.show_verdicts("the whole step", [*rows, own])
        return trial

    def plan(self, memory_limit: int) -> ModulePlan | None:
        if self._facts.model is None:
            why = "the function names no module to checkpoint. Pass the model itself, and its loss as loss="
            self._unplanned[_PLAN] = _unmeasured("skipped", why)
        elif self._left_s() > 0:
            try:
                plan: ModulePlan = self._host.call("plan", memory_limit, limit_s=self._left_s() / 2)
                if plan.names:
                    return plan
                self._unplanned[_PLAN] = _unmeasured(
                    "skipped", "no checkpoint around a submodule saves memory"
                )
            except WorkerError as error:
                self._unplanned[_PLAN] = _unmeasured("skipped" if error.is_timeout else "failed", str(error))
        return None

    def _why_not(self, choices: Choices, varies: Choices | None) -> str | None:
        if self._left_s() <= self._expected_s(choices):
            self._is_short_of_time = True
            return OUT_OF_BUDGET
        is_worthwhile = self._whole_compile_s > _WORTH_SCREENING_S and self._goal.kind == "time"
        if varies is not None and is_worthwhile and can_screen(choices, varies):
            return self._host.call("screen", choices, varies, limit_s=self._left_s() / 2)  # type: ignore[no-any-return]
        return None

    def _expected_s(self, choices: Choices) -> float:
        """Stopping a candidate ends the worker, and the finalists' code with it. So few should be stopped."""
        if choices.compiler is None or (
            choices.is_regional and self._facts.blocks and self._facts.blocks.are_equal
        ):
            return 0
        # Each kind of block is compiled anew, and often again with dynamic shapes.
        return 2 * self._longest_compile_s if choices.is_regional else self._whole_compile_s

    def _measure(self, choices: Choices) -> Outcomes:
        """One candidate may take half of the time that is left, unless it is known to need more."""
        standings, left_s = self._standings, self._left_s()
        best = standings.best.choices if standings.best else None
        is_first = choices.compiler is not None and choices.compiler.is_inductor and not self._whole_compile_s
        wants_memory = (
            self._goal.kind == "memory" or standings.obstacle(standings.trials[BASELINE]) is not None
        )
        outcomes: Outcomes = self._host.call(
            "measure",
            [*filter(None, [best]), choices],
            [trial.choices for trial in standings.finalists() if trial.choices],
            is_new=True,
            limit_s=left_s if is_first else min(left_s, max(left_s / 2, 2 * self._longest_compile_s)),
            hopeless_us=(_HOPELESS_FOR_MEMORY if wants_memory else _HOPELESS) * self._baseline_s * 1e6,
            patience=3,
            most_s=_TRIAL_SHARE * self._goal.budget_s,
        )
        return outcomes

    def _take_eager_error(self, trial: Trial) -> None:
        """Compiled code draws other random numbers, which hides the error of its precision."""
        if (choices := trial.choices) and choices.lowers_precision and trial.step.check == "statistical":
            alone = (Choices(autocast=choices.autocast), Choices(tf32=choices.tf32))
            eager = (self._standings.trials.get(each.label) for each in alone if each.lowers_precision)
            errors = [each.step.relative_error for each in eager if each is not None]
            if errors and None not in errors:
                trial.step.relative_error = max(error or 0 for error in errors)

    @property
    def _baseline_s(self) -> float:
        return (self._standings.trials[BASELINE].step.median_us or 0) / 1e6

    @property
    def _confirming_s(self) -> float:
        return min(_LEAST_SHARE * self._goal.budget_s, _LONGEST_CONFIRMATION_S)

    def _left_s(self) -> float:
        """Some of the budget is kept for three finalists' rounds, peaks and traces."""
        kept_s = 3 * (max(self._confirming_s, FEWEST_ROUNDS * self._baseline_s) + 10 * self._baseline_s)
        if self._wants_plain_loops:
            kept_s += self._start_s + self._longest_compile_s / 4
        return self._end_s - min(kept_s, self._goal.budget_s / 3) - time.perf_counter()

    @property
    def _wants_plain_loops(self) -> bool:
        return plain_loops.may_differ(self._facts, self._standings.trials[BASELINE])

    def _confirm(self) -> None:
        if self._standings.best is None:
            return
        finalists = self._standings.finalists()
        self._recorder.announce("confirming the winner")
        rounds, workers = None, []
        # Longer rounds see more of a shared machine's changes of speed.
        spare_s = (self._end_s - time.perf_counter() - 2 * self._start_s) / (len(finalists) + 2)
        least_s = max(min(spare_s, 3 * self._confirming_s), self._confirming_s) if finalists[1:] else 0
        if finalists[1:] and self._wants_plain_loops and time.perf_counter() < self._end_s:
            workers = self._host.fresh_workers(plain_loops.PlainLoop, len(plain_loops.to_start(finalists)))
        if workers:
            rounds = plain_loops.time_in_turns(finalists, workers, self._facts, least_s)
        with contextlib.suppress(WorkerError):  # The recipe then says that it isn't confirmed.
            outcomes = self._host.call(
                "measure",
                [trial.choices for trial in finalists if trial.choices],
                [],
                is_new=False,
                is_profiled=True,
                with_traces=self._job.options.trace,
                least_s=0 if rounds else least_s,
                most_s=0 if rounds else 1.5 * least_s,
            )
            if rounds is not None:
                plain_loops.replace_times(outcomes, rounds)
            self._standings.confirm(outcomes)

    def _write_the_last(self) -> None:
        self._has_ended = True
        if self._recorder.folder is not None:
            self._write()

    def _write(self) -> None:
        standings, items = self._standings, self._job.options.items_per_step
        outcomes = {label: trial.outcome for label, trial in standings.trials.items()} | self._unplanned
        rows = []
        for label, outcome in outcomes.items():
            trial = standings.trials.get(label) or Trial(Choices(), outcome)
            row = row_of(label, outcome, is_baseline=label == BASELINE, items=items)
            rows.append({**row, "dropped": standings.why_dropped(trial)})
        # A candidate that fails is a part of the search, so only the winner has findings.
        chosen = [row for row in rows if standings.best and row["backend"] == standings.best.label]
        found = findings_about({"": (chosen, {row["backend"]: outcomes[row["backend"]] for row in chosen})})
        self._recorder.write(rows, outcomes, [*found, *self._findings()], **self._meta())

    def _meta(self) -> dict[str, Any]:
        standings, best = self._standings, self._standings.best
        text = None
        if best is not None:
            code = recipe.UNCHANGED if best.choices is None else recipe.code_of(best.choices, self._facts)
            text = f"{claim_of(best, standings, self._facts)}{code}"
        labels = [*standings.trials, *self._unplanned]
        about: dict[str, Any] = {
            "variants": dict.fromkeys(labels, ""),
            "sweep": [],
            "point": None,
            "items": None,
            "metric": None,
        }
        goal = self._goal
        return {
            "backends": labels,
            "benchmark": about,
            "tune": {
                "goal": goal.kind,
                **{name: getattr(goal, name) for name in ("memory_limit", "max_error", "budget_s")},
                "default": DEFAULT,
                "winner": best and best.label,
                "is_confirmed": standings.is_confirmed,
                "against_default": ratio_columns(standings.against_default) or None,
                "recipe": text,
            },
        }

    def _findings(self) -> Iterator[Finding]:
        yield from self._host.findings
        yield from lost_change_findings(self._facts.lost_changes)
        if self._is_short_of_time:
            message = f"The budget of {self._goal.budget_s:g} s was too short for some candidates."
            yield Finding(
                "budget-spent", "warning", message, "Raise budget_s. Compiled code is found in the cache."
            )
        if self._has_ended and self._standings.best is None:
            yield Finding(
                "limit-not-met", "error", self._why_no_winner(), "Raise the limit, or use a smaller batch."
            )
        elif self._has_ended and not self._standings.is_confirmed:
            message = (
                "The winner wasn't confirmed in fresh rounds. As the best of many, it may have been lucky."
            )
            yield Finding(
                "unconfirmed", "warning", message, "Compare it with the plain step, using wb.benchmark."
            )

    def _why_no_winner(self) -> str:
        standings, limit = self._standings, self._goal.memory_limit
        usable = [t for t in standings.trials.values() if t.ratio and not standings.is_too_inexact(t)]
        least = min(usable, key=lambda trial: trial.peak_bytes or math.inf, default=None)
        if least is None or least.peak_bytes is None or limit is None:
            return "No candidate's peak memory could be measured, so none can be chosen by it."
        more = ", and the budget was too short for some candidates" if self._is_short_of_time else ""
        return (
            f"No candidate meets the memory_limit of {units.size(limit)}. The lowest peak is "
            f"{units.size(least.peak_bytes)} ({least.label}){more}."
        )


def _unmeasured(status: Status, why: str) -> Outcome:
    return Outcome.unmeasured(("step",), status, why)
