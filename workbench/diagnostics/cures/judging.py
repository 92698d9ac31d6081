"""Decides whether a cure has worked, from the breaks and recompiles of a trace with it and one without."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.diagnostics.cures.diagnosis import Diagnosis
from workbench.diagnostics.cures.settings import Settings
from workbench.diagnostics.cures.trial import Counts
from workbench.diagnostics.graph_breaks import GraphBreak
from workbench.diagnostics.recompiles import Recompile
from workbench.record.schema import Finding

_FAILURES = ("dynamo-error", "replay-failed")


@dataclass(frozen=True)
class TraceResult:
    graphs: int
    breaks: Sequence[GraphBreak]
    recompiles: Sequence[Recompile]
    findings: Sequence[Finding]

    @property
    def counts(self) -> Counts:
        return Counts(self.graphs, len(self._broken_lines), sum(not row.limit_hit for row in self.recompiles))

    @property
    def _broken_lines(self) -> set[tuple[str | None, int | None]]:
        return {(row.file, row.line) for row in self.breaks}

    @property
    def _skipped(self) -> set[str]:
        return {function for row in self.breaks if row.skipped for function in row.skipped.split(", ")}

    @property
    def _at_the_limit(self) -> set[str]:
        return {row.function for row in self.recompiles if row.limit_hit}

    def _recompiles_of(self, function: str | None, cause: str | None = None) -> int:
        return sum(row.function == function and cause in (None, row.cause) for row in self.recompiles)

    def shows(self, problem: Diagnosis) -> bool:
        if problem.code == "graph-break":
            return (problem.file, problem.line) in self._broken_lines
        if problem.code == "recompile-limit":
            return problem.function in self._at_the_limit
        return self._recompiles_of(problem.function, problem.cause) > 0

    def new_failure(self, before: TraceResult) -> str | None:
        known = {(each.code, each.file, each.line) for each in before.findings}
        failures = (each for each in self.findings if each.code in _FAILURES)
        return next(
            (each.message for each in failures if (each.code, each.file, each.line) not in known), None
        )

    def has_cured(self, problem: Diagnosis, before: TraceResult) -> bool:
        """A problem that only moves to another line, or to another cause, isn't cured."""
        if self._at_the_limit - before._at_the_limit:
            return False
        if problem.code == "graph-break":
            # A function that is no longer skipped may show breaks that Dynamo hadn't reached before.
            is_better = self.counts.breaks < before.counts.breaks or self._skipped < before._skipped
            return is_better and not self.shows(problem)
        if self.counts.breaks > before.counts.breaks:
            return False
        if problem.code == "recompile-limit":
            return not self.shows(problem)
        return self.counts.recompiles < before.counts.recompiles and all(
            self._recompiles_of(problem.function, cause) < before._recompiles_of(problem.function, cause)
            for cause in (None, problem.cause)
        )

    def settings_for_the_rest(self, problem: Diagnosis, before: TraceResult) -> Settings:
        """The settings for what has taken the problem's place, such as a print() of what item() has read."""
        others = before._broken_lines - {(problem.file, problem.line)}

        def is_in_its_place(other: Diagnosis) -> bool:
            if problem.code == "graph-break":
                return other.code == "graph-break" and (other.file, other.line) not in others
            return other.code == "recompile" and other.function == problem.function

        rest = (each for each in self.findings if isinstance(each, Diagnosis) and is_in_its_place(each))
        return tuple(dict.fromkeys(s for each in rest for trial in each.trials for s in trial.settings))
