"""A finding about a graph break or a recompile, together with the cures that it may offer.

Its `fix` is written from those cures: at first they are all untried, and later the trials decide.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.diagnostics.cures.settings import Settings
from workbench.diagnostics.cures.statements import Edit
from workbench.diagnostics.cures.trial import Trial
from workbench.record.schema import Finding


@dataclass(frozen=True)
class Diagnosis(Finding):
    cause: str = field(default="other", compare=False)
    function: str | None = field(default=None, compare=False)
    """The function that recompiles, as the table `recompiles` names it."""
    advice: str = field(default="", compare=False)
    """The cure that needs an edit, in words."""
    edit: Edit | None = field(default=None, compare=False)
    trials: tuple[Trial, ...] = field(default=(), compare=False)

    @classmethod
    def of(
        cls,
        finding: Finding,
        cause: str,
        settings: Iterable[Settings],
        edit: Edit | None,
        function: str | None = None,
    ) -> Diagnosis:
        """The `fix` of `finding` is the advice."""
        made = cls(**vars(finding), cause=cause, function=function, advice=finding.fix or "", edit=edit)
        return made.with_trials([Trial(each, "untried") for each in settings])

    def with_trials(self, trials: Sequence[Trial]) -> Diagnosis:
        offers = [offer for trial in trials if (offer := trial.offer(self.code))]
        offers[1:] = [f"Or {offer[0].lower()}{offer[1:]}" for offer in offers[1:]]
        if not self.advice:
            fix = " ".join(offers)
        elif offers:
            fix = f"{' '.join(offers)} Another cure needs an edit, and is untried. {self.advice}"
        else:
            fix = f"{self.advice} This {'edit' if self.edit else 'advice'} is untried."
        if self.edit is not None:
            fix += f"\n{self.edit.diff()}"
        return dataclasses.replace(self, trials=tuple(trials), fix=fix or None)

    def without_settings_in(self, configs: Sequence[Mapping[str, Any]]) -> Diagnosis:
        """Leaves out the settings that the user has applied already."""
        trials = []
        for trial in self.trials:
            if new := tuple(s for s in trial.settings if not any(map(s.is_in, configs))):
                trials.append(dataclasses.replace(trial, settings=new))
        return self.with_trials(trials)
