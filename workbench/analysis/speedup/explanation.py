"""Decides whether compiling gained little, and puts the reason into words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis import observed
from workbench.analysis.speed import speed
from workbench.analysis.speedup.attribution import (
    FUSIBLE,
    LIBRARY,
    OUTSIDE,
    OUTSIDE_PYTHON,
    OVERHEAD,
    PARTS,
    PYTHON,
)
from workbench.analysis.speedup.shares import Shares, shares_by_backend
from workbench.record.schema import OBSERVED, Finding, records

Row = Mapping[str, Any]
LITTLE_GAIN = 0.9
"""A backend whose ratio is at least this has gained little."""
NOTABLE_OVERHEAD = 1.25
"""From this factor on, the profiler has slowed a step enough to bend its shares."""
_NOTABLE_SHARE, _LARGEST_BOUND, _CLEAR_LOSS = 0.1, 20, 1.1
_WITHOUT_KERNELS = ("aot_eager", "dynamo-eager", "aot_eager_decomp_partition")
_LEADS = {"graphs": "In replay, ", "parts": "As an estimate from the parts, "}
_SUBJECTS = {"step": "the step", "graphs": "the graphs", "observed": "the real step"}
_ADVICE = {
    LIBRARY: "Make the library calls cheaper, because a compiler mostly calls the same ones. A lower "
    "precision may help, and wb.tune tries it if you pass max_error.",
    OUTSIDE: "Get more of the step into graphs, because a compiler changes nothing outside them. Start with "
    "the costliest graph break.",
    OVERHEAD: "Give each compiled call more work, because its guards and wrappers cost the same at any size. "
    "Use a larger batch, or compile a function that covers more of the step.",
    FUSIBLE: "Look at the operators and kernels in run.diff(), because the time is in work that the "
    "compiler was free to change.",
    PYTHON: "Look at the backend's own code, because most of the time is outside torch's operators.",
}
_SLOWER_LIBRARY = (
    "Compare the library calls in run.diff(), because the compiled code makes more of them or slower ones, "
    "as it can with another memory layout."
)
_OUTSIDE_WITHOUT_BREAKS = (
    "Use a larger batch, or move the loss function into the compiled code. There is no graph break, so the "
    "time outside graphs is that of the loss function and of autograd."
)
_OUTSIDE_THE_MODEL = (
    "Start with the real step's phases and graph breaks, because most of its time is in no graph."
)
_USE_INDUCTOR = "Add inductor to `backends`, because {} generates no kernels and isn't meant to be faster."


@dataclass(frozen=True)
class Explanation:
    """The best compiled backend of a run in which none gained much."""

    baseline: Row
    best: Row
    shares: Mapping[str, Shares]
    meta: Row
    has_breaks: bool
    steps: Sequence[Row]

    @property
    def pair(self) -> tuple[Shares, Shares] | None:
        before, after = (self.shares.get(row["backend"]) for row in (self.baseline, self.best))
        return (before, after) if before and after else None

    @property
    def _real(self) -> Shares | None:
        return next((each for each in self.shares.values() if each.basis == OBSERVED), None)

    @property
    def losing_part(self) -> str | None:
        """The part with most of the loss under the profiler, if the timed rounds show a clear loss too."""
        if (
            (pair := self.pair) is None
            or self.best["verdict"] != "slower"
            or self.best["ratio"] < _CLEAR_LOSS
        ):
            return None
        before, after = pair
        part = max(PARTS, key=lambda part: after.time_us(part) - before.time_us(part))
        loss_us = after.total_us - before.total_us
        is_clear = loss_us > (_CLEAR_LOSS - 1) * before.total_us
        return part if is_clear and after.time_us(part) - before.time_us(part) > loss_us / 2 else None

    def _loss(self, before: Shares, after: Shares, part: str) -> str:
        times = (units.duration(each.time_us(part)) if each.of(part) else "none" for each in (after, before))
        return f"{after.backend} takes longer mostly in {after.title(part)}, with {' against '.join(times)}"

    def sentence(self) -> str | None:
        """The summary's sentence. It is None if the shares are unknown."""
        if (pair := self.pair) is None:
            return None
        before, after = pair
        part = max(PARTS, key=after.of)
        where = "In replay under the profiler" if after.basis == "graphs" else "Under the profiler"
        text = f"{where}, {after.percents()[part]}% of the time of {after.backend} is {after.title(part)}"
        if losing := self.losing_part:
            text = f"{where}, {self._loss(before, after, losing)}"
        if real := self._real:
            part = max(PARTS, key=real.of)
            text += f"; of the real step, {real.percents()[part]}% is {real.title(part)}"
        if bound := _bound(limiting := real or before):
            fixed = sum(limiting.percents()[part] for part in (LIBRARY, OUTSIDE))
            whose = "that step" if real else f"{before.backend}'s time"
            where = "library calls or outside graphs" if limiting.of(OUTSIDE) else "library calls"
            text += f"; {fixed}% of {whose} is in {where}, so {bound}"
        if not real and (graphs := self._graphs_of_a_step()) and graphs[1]:
            text += f"; but {graphs[0]}"
        return f"{text}."

    def finding(self) -> Finding:
        lead = _LEADS.get(self.best["basis"], "")
        sentences = [f"{lead}{self.best['backend']} {speed(self.best, self.baseline['backend'])}."]
        if pair := self.pair:
            before, after = pair
            sentences += [
                f"Under the profiler, the time of {before.backend} is {before.in_words()}.",
                f"That of {after.backend} is {after.in_words()}.",
                *([f"So {self._loss(before, after, part)}."] if (part := self.losing_part) else []),
                *describe_bounds(before),
                *describe_overhead(pair, [self.baseline, self.best]),
            ]
        else:
            sentences.append(f"Where the time is, and so what compiling could gain, is unknown{self._why()}.")
        return Finding("no-speedup", "info", " ".join([*sentences, *self._real_step()]), self.advice())

    def advice(self) -> str | None:
        name = self.meta.get("backend_names", {}).get(self.best["backend"])
        if name in _WITHOUT_KERNELS:
            return _USE_INDUCTOR.format(name)
        if (pair := self.pair) is None:
            return None
        if (graphs := self._graphs_of_a_step()) and graphs[1]:
            return _OUTSIDE_THE_MODEL
        if self.losing_part == LIBRARY:
            return _SLOWER_LIBRARY
        part = self.losing_part or max(PARTS, key=pair[1].of)
        return _OUTSIDE_WITHOUT_BREAKS if part == OUTSIDE and not self.has_breaks else _ADVICE[part]

    def _why(self) -> str:
        reason = why_unknown(self.meta)
        return f", because {reason}" if reason else ""

    def _real_step(self) -> list[str]:
        if real := self._real:
            return [f"The real step is {real.in_words()}.", *describe_bounds(real)]
        graphs = self._graphs_of_a_step()
        return [f"Note that {graphs[0]}."] if graphs else []

    def _graphs_of_a_step(self) -> tuple[str, bool] | None:
        """A clause about a watched job, and whether most of its real step is in no graph."""
        typical = observed.typical_step(self.steps)
        if typical is None or typical.caveat or self.baseline["basis"] != "graphs":
            return None
        graphs_us = self.baseline["step_us"] / len(self.steps)
        text = (
            f"the graphs of one step take {units.duration(graphs_us)} in eager's replay, while a real step "
            f"takes {units.duration(typical.wall_us)}"
        )
        return text, graphs_us < typical.wall_us / 2


def why_unknown(meta: Row) -> str | None:
    """Why a run has no breakdown, if its options tell."""
    options = meta.get("options", {})
    if not options.get("trace", True):
        return "the run has trace=False"
    return None if options.get("end_to_end", True) else "the run has end_to_end=False"


def _bound(shares: Shares) -> str | None:
    is_compiled_job = shares.basis == OBSERVED and shares.of(OVERHEAD)
    if is_compiled_job or (factor := shares.most_speedup()) > _LARGEST_BOUND:
        return None
    return f"compiling could make {_SUBJECTS[shares.basis]} at most {factor:.2f}× as fast"


def describe_bounds(shares: Shares) -> list[str]:
    if (bound := _bound(shares)) is None:
        return []
    fixed = "the library calls and the time outside graphs" if shares.of(OUTSIDE) else "the library calls"
    text = f"While {fixed} stay as they are, {bound}"
    avoidable = shares.of(OUTSIDE) - shares.times_us.get(OUTSIDE_PYTHON, 0) / shares.total_us
    if avoidable >= _NOTABLE_SHARE and (factor := shares.most_speedup(LIBRARY)) <= _LARGEST_BOUND:
        text += f"; with no time outside graphs, the limit would be {factor:.2f}×"
    return [f"{text}."]


def describe_overhead(shares: Sequence[Shares], totals: Sequence[Row]) -> list[str]:
    timed_us = {row["backend"]: row["step_us"] for row in totals}
    factors = (each.total_us / timed_us[each.backend] for each in shares if timed_us.get(each.backend))
    if (factor := max(factors, default=0)) < NOTABLE_OVERHEAD:
        return []
    return [f"These shares are rough, because the work took up to {factor:.1f}× as long under the profiler."]


def compiled_rows(totals: pd.DataFrame, meta: Row) -> list[dict[str, Any]]:
    """The rows of `totals` with a ratio to eager's. There are none if the baseline is another backend."""
    rows, names = records(totals), meta.get("backend_names", {})
    if not rows or names.get(rows[0]["backend"]) != "eager":
        return []
    return [row for row in rows[1:] if row["ratio"] is not None and names.get(row["backend"]) != "eager"]


def explain(tables: Mapping[str, pd.DataFrame], meta: Row) -> Explanation | None:
    """`tables` has `totals`, `breakdown`, `breaks` and `observed`. It gives None if a backend gained much."""
    rows = compiled_rows(tables["totals"], meta)
    if not rows or any(row["ratio"] < LITTLE_GAIN for row in rows):
        return None
    best = min(
        rows, key=lambda row: (meta["backend_names"].get(row["backend"]) in _WITHOUT_KERNELS, row["ratio"])
    )
    baseline, shares = records(tables["totals"])[0], shares_by_backend(tables["breakdown"])
    return Explanation(baseline, best, shares, meta, not tables["breaks"].empty, records(tables["observed"]))
