"""What happened when a cure's settings were applied, and the code was traced again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from workbench import units
from workbench.diagnostics.cures.settings import Settings, instructions
from workbench.record.statistics import Ratio

Outcome = Literal["cured", "no-effect", "failed", "mismatch", "untried"]


@dataclass(frozen=True)
class Counts:
    graphs: int
    breaks: int
    recompiles: int


@dataclass(frozen=True)
class Timing:
    backend: str
    subject: str
    """What was timed, as in "the step"."""
    ratio: Ratio | None
    """The time with the settings, divided by the time without them."""


@dataclass(frozen=True)
class Trial:
    settings: Settings
    outcome: Outcome
    error: str | None = None
    """Why it failed, or wasn't tried."""
    before: Counts | None = None
    after: Counts | None = None
    timing: Timing | None = None

    def offer(self, finding_code: str) -> str | None:
        """The sentences for a finding's `fix`. A cure that didn't work has none."""
        remarks = " ".join(dict.fromkeys(s.remark for s in self.settings if s.remark))
        if self.outcome == "cured":
            result = f"(tried). With this, {self._effects(finding_code)}."
        elif self.outcome == "untried":
            result = f"(untried, because {self.error})." if self.error else "(untried)."
        else:
            return None
        return " ".join(filter(None, (instructions(self.settings), result, remarks)))

    def _effects(self, finding_code: str) -> str:
        before, after = self.before, self.after
        assert before is not None and after is not None
        if finding_code == "recompile":
            effects = [_becomes(before.recompiles, after.recompiles, "recompile")]
            effects[0] += " in the whole run" if after.recompiles else ""
        else:
            effects = ["the break is gone" if finding_code == "graph-break" else "the limit isn't reached"]
        if finding_code == "graph-break" and (revealed := after.breaks - before.breaks + 1) > 0:
            effects[0] += f" (Dynamo then reaches {units.counted(revealed, 'later break')})"
        if after.graphs and not before.graphs:
            effects.append(f"the code is compiled into {units.counted(after.graphs, 'graph')}")
        elif before.graphs != after.graphs:
            effects.append(_becomes(before.graphs, after.graphs, "graph"))
        if (timing := self.timing) is None or (ratio := timing.ratio) is None:
            return ", and ".join(effects)
        conjunction, time = "and", "about the same time"
        if ratio.verdict == "faster":
            time = f"{ratio.value:.2f} of the time"
        elif ratio.verdict == "slower":
            conjunction, time = "but", f"{ratio.value:.2f} times as long"
        elif ratio.verdict == "unclear":
            time = f"between {ratio.low:.2f} and {ratio.high:.2f} of the time"
        return f"{', '.join(effects)}, {conjunction} {timing.subject} takes {time} under {timing.backend}"


def _becomes(before: int, after: int, noun: str) -> str:
    return f"{units.counted(before, noun)} {'becomes' if before == 1 else 'become'} {after:,}"
