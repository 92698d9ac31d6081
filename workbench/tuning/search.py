"""Decides which candidates to try, with the likeliest first. Each builds on the best ones before it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from workbench.planning.module_plan import ModulePlan
from workbench.tuning.choices import BASELINE, Choices, CompilerChoice
from workbench.tuning.standings import Standings, Trial
from workbench.tuning.step_facts import StepFacts

Change = dict[str, Any]
_PROMISING, _HARMLESS = 0.97, 1.25
"""A setting with a ratio up to the first in eager mode is compiled first, and one up to the second later."""
_UNDONE = ("channels_last", "attention")
_BUDGETS_FOR_LEAST_MEMORY = (0.25, 0.1)
_MOST_BUDGETS, _FILLED = 3, 0.9


class Attempts(Protocol):
    def attempt(self, choices: Choices, *, varies: Choices | None = None) -> Trial:
        """Measures a candidate, unless that has been done. It differs from `varies` in one choice."""

    def plan(self, memory_limit: int) -> ModulePlan | None:
        """Gives the checkpoints for a limit, or those with the least peak. None if there are none."""


class Search:
    def __init__(
        self, attempts: Attempts, standings: Standings, facts: StepFacts, compilers: Sequence[CompilerChoice]
    ) -> None:
        self._attempts, self._standings, self._facts, self._compilers = attempts, standings, facts, compilers
        self._attempt, self._goal = attempts.attempt, standings.goal
        self._plan: ModulePlan | None = None

    def run(self) -> None:
        promising, later = self._try_in_eager_mode()
        eager = Choices().changed(**promising)
        if promising or self._facts.unwrapped:
            self._attempt(eager)
        if self._needs_less_memory():
            self._plan = self._try_plans(eager)
        untried = list(self._compilers)
        while untried and not self._try_compiler(untried.pop(0), eager):
            pass
        changes = [*later, *({"compiler": compiler} for compiler in untried)]
        # What helps eager mode may be what the compiler does better by itself.
        changes += [{name: getattr(Choices(), name)} for name in _UNDONE if name in promising]
        if self._facts.blocks:
            changes.append({"is_regional": True})
        for change in changes:
            if (base := self._best_compiled()) is not None:
                self._attempt(base.changed(**change), varies=base)

    def _try_compiler(self, compiler: CompilerChoice, eager: Choices) -> bool:
        """Tries it alone, and with the settings that are likely to help. Gives whether it works at all."""
        facts = self._facts
        plain, guess = Choices(compiler), eager.changed(compiler=compiler, freezing=not facts.is_training)
        # Equal blocks compile once, which gives an answer in a fraction of the time.
        if facts.blocks and facts.blocks.are_equal and facts.is_training:
            self._attempt(guess.changed(is_regional=True, plan=self._plan))
        if self._attempt(plain).ratio is None:
            return False
        if self._attempt(guess).ratio is None or self._standings.is_too_inexact(self._attempt(guess)):
            for part in (plain.changed(freezing=guess.freezing), guess.changed(freezing=False)):
                self._attempt(part)
            guess = plain
        self._try_less_memory(guess)
        return True

    def _try_in_eager_mode(self) -> tuple[Change, list[Change]]:
        """These need no compiling. Gives the settings that help, and those that may help compiled code."""
        helping: list[tuple[float, Change]] = []
        later = []
        baseline = self._standings.trials[BASELINE]
        for change in self._settings():
            trial = self._attempt(Choices().changed(**change))
            if trial.ratio is None or self._standings.is_too_inexact(trial):
                continue
            cost = trial.ratio
            if self._needs_less_memory() and trial.peak_bytes and baseline.peak_bytes:
                share = trial.peak_bytes / baseline.peak_bytes
                if self._goal.kind == "memory" or (share < cost <= _HARMLESS):
                    cost = share
            if cost <= _PROMISING:
                helping.append((cost, change))
            elif cost <= _HARMLESS or self._facts.unwrapped:  # Eager mode is slow beside a compiled baseline.
                later.append(change)
        promising: Change = {}
        for _, change in sorted(helping, key=lambda pair: -pair[0]):
            promising |= change
        return promising, later

    def _settings(self) -> Iterator[Change]:
        facts = self._facts
        for name in facts.lower_precisions if self._goal.max_error else ():
            yield {"tf32": True} if name == "TF32" else {"autocast": name}
        if facts.has_convolutions:
            yield {"channels_last": True}
        yield from ({"attention": kernel} for kernel in facts.other_attention)

    def _needs_less_memory(self) -> bool:
        peak_bytes, limit = self._standings.trials[BASELINE].peak_bytes, self._goal.memory_limit
        return self._goal.kind == "memory" or (limit is not None and (peak_bytes or 0) > limit)

    def _try_plans(self, eager: Choices) -> ModulePlan | None:
        """A plan that is above the limit when it is measured gets a second chance, with that much less."""
        limit = wanted = 1 if self._goal.kind == "memory" else self._goal.memory_limit or 1
        plan = None
        for _ in range(2):
            if not self._facts.is_training or (plan := self._attempts.plan(wanted)) is None:
                return None
            trial = self._attempt(eager.changed(plan=plan))
            if not plan.fits or trial.peak_bytes is None or trial.peak_bytes <= limit:
                break
            wanted = plan.peak_bytes - (trial.peak_bytes - limit)
        return plan

    def _try_less_memory(self, compiled: Choices) -> None:
        full, limit = self._attempt(compiled), self._goal.memory_limit
        fits = self._goal.kind == "time" and (limit is None or (full.peak_bytes or 0) <= limit)
        if fits or not self._facts.is_training or compiled.compiler is None:
            return
        if self._plan is not None:
            self._attempt(compiled.changed(plan=self._plan))
        if compiled.compiler.takes_memory_budget and self._goal.kind == "memory":
            for budget in _BUDGETS_FOR_LEAST_MEMORY:
                self._attempt(compiled.changed(memory_budget=budget))
        elif compiled.compiler.takes_memory_budget and limit is not None and full.peak_bytes is not None:
            self._try_budgets(compiled, limit, full.peak_bytes)

    def _try_budgets(self, compiled: Choices, limit: int, full_bytes: int) -> None:
        """Looks for the largest budget that fits, and takes the peak to be linear in it."""
        low, high = (0.0, self._facts.resident_bytes), (1.0, full_bytes)
        for _ in range(_MOST_BUDGETS):
            share = (limit - low[1]) / max(high[1] - low[1], 1)
            budget = round(low[0] + _FILLED * share * (high[0] - low[0]), 2)
            if not low[0] < budget < high[0]:
                return
            peak_bytes = self._attempt(compiled.changed(memory_budget=budget)).peak_bytes
            if peak_bytes is None or _FILLED * limit <= peak_bytes <= limit:
                return
            low, high = ((budget, peak_bytes), high) if peak_bytes <= limit else (low, (budget, peak_bytes))

    def _best_compiled(self) -> Choices | None:
        standings = self._standings
        compiled = [t for t in standings.trials.values() if t.choices and t.choices.compiler and t.ratio]
        if standings.best is not None and any(trial is standings.best for trial in compiled):
            return standings.best.choices
        best = min(compiled, key=lambda t: (standings.obstacle(t) is not None, t.ratio), default=None)
        return best.choices if best else None
