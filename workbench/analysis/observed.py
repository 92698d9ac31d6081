"""Summarizes the table `observed`: the typical real step, its peak, and what a backend would save of it."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench import units
from workbench.record.schema import STEP_PHASES

Row = Mapping[str, Any]
SMALLEST_GROWTH_BYTES = 16 * 2**10
"""Growth in a step below this isn't reported. A list of detached losses, for example, is harmless."""


@dataclass(frozen=True)
class TypicalStep:
    rows: Sequence[Row]
    """The steps that it stands for."""
    wall_us: float
    phases_us: dict[str, float]
    """These are the phases of the median step, so they add up to `wall_us`."""
    caveat: str | None
    """Why the time is too high, if no step was free of that."""


def typical_step(rows: Sequence[Row]) -> TypicalStep | None:
    """Leaves out the steps that were profiled, that compiled, and step 0, as long as others remain."""
    plain = [row for row in rows if not (row["profiled"] or row["compile_us"])]
    for chosen, caveat in (
        ([row for row in plain if row["step"]], None),
        (plain, "it is the first step, and includes warm-up"),
        ([row for row in rows if not row["compile_us"]], "it includes the profiler's overhead"),
        (rows, "it includes compiling"),
    ):
        if chosen:
            ordered = sorted(chosen, key=lambda row: row["wall_us"])
            middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
            phases_us = {name: statistics.fmean(row[f"{name}_us"] for row in middle) for name in STEP_PHASES}
            return TypicalStep(chosen, sum(phases_us.values()), phases_us, caveat)
    return None


def peak_bytes(rows: Sequence[Row]) -> float | None:
    return max((row["peak_bytes"] for row in rows if row["peak_bytes"] is not None), default=None)


def describe_step(rows: Sequence[Row], job: Row) -> str:
    """`job` is the entry of that name in a run's meta."""
    if (typical := typical_step(rows)) is None:
        made = units.counted(job["steps"], "step")
        return f"No step was recorded: the job made {made}." if job["steps"] else "The job made no step."
    count, peak = len(typical.rows), peak_bytes(rows)
    basis = typical.caveat or (f"median of {count:,}" if count > 1 else f"step {typical.rows[0]['step']}")
    memory = "" if peak is None else f" and peaks at {units.size(peak)}"
    return f"A real step takes {units.duration(typical.wall_us)} ({basis}){memory}."


def describe_split(typical: TypicalStep) -> str:
    shares = {phase: time_us / (typical.wall_us or 1) for phase, time_us in typical.phases_us.items()}
    ordered = sorted(shares, key=lambda phase: -shares[phase])
    return ", ".join(f"{phase} {shares[phase]:.0%}" for phase in ordered if shares[phase] >= 0.005)


def describe_saving(rows: Sequence[Row], job: Row, totals: Sequence[Row], names: Mapping[str, str]) -> str:
    """Says what the fastest backend would save of the real step, compared with the job's own backend.

    The ratio comes from the paired replays. It is applied to the time that the graphs took in replay, but to
    no more than the real step spent in forward and backward. `names` maps labels to backends.
    """
    judged = [row for row in totals if row["status"] == "ok" and row["ratio"] is not None]
    if (typical := typical_step(rows)) is None or typical.caveat or len(judged) < 2:
        return ""
    best = min(judged, key=lambda row: row["ratio"])
    own = next((row for row in judged if names.get(row["backend"]) == job.get("backend")), None)
    if own is None:
        if job.get("backend") is None:
            return "Only parts of the job are compiled, so the saving for the real step is unknown."
        return f"The job itself runs under {job['backend']}, so add that backend to learn the saving."
    if not is_clearly_faster(best, own):
        return f"No backend would clearly shorten the real step, which runs under {own['backend']}."
    saved_us = saving_us(typical, len(rows), own, best)
    share = saved_us / typical.wall_us
    return f"{best['backend']} would save about {units.duration(saved_us)} ({share:.0%}) of the real step."


def is_clearly_faster(row: Row, other: Row) -> bool:
    """Compares two rows of `totals` by their ratios to the baseline."""
    return bool(row["ratio_high"] < other["ratio_low"] and row["ratio"] <= 0.98 * other["ratio"])


def saving_us(typical: TypicalStep, step_count: int, own: Row, best: Row) -> float:
    """What the typical step would save if its graphs ran under the backend `best` instead of `own`."""
    replayed_us = own["parts_us" if own["basis"] == "parts" else "step_us"] / step_count
    in_graphs_us = min(replayed_us, typical.phases_us["forward"] + typical.phases_us["backward"])
    return float(in_graphs_us * (1 - best["ratio"] / own["ratio"]))
