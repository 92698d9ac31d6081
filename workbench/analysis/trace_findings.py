"""Derives the headline and the findings of an imported trace, including what the trace lacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pandas as pd

from workbench.analysis.idle_finding import gpu_idle
from workbench.analysis.operators import on_gpu
from workbench.analysis.steps import count_steps, length_in_words, means
from workbench.record.schema import Finding
from workbench.units import counted, duration, ranks_named

_LARGE_SHARE = 0.1
_CLEAR_LAG = 0.02
FIRST_LINES = (
    "The trace gives only the first line of each Python function, so a source line names the function and "
    "not the statement. A function that was running when the profiler started has its line at that moment."
)


def headline(steps: pd.DataFrame, *, partial: bool) -> str:
    mean, ranks = means(steps), steps["rank_id"].nunique()
    text = f"No step markers: the trace spans {duration(mean['duration_us'])}"
    if count_steps(steps):
        over = counted(steps["step"].nunique(), "step") + (f" on {ranks} ranks" if ranks > 1 else "")
        text = f"A step takes {length_in_words(mean)} (mean of {over})"
    if window_us := mean["window_us"]:
        text += f", and the GPU is busy for {1 - (mean['idle_us'] or 0) / window_us:.0%} of the time"
    return f"Partial trace. {text}." if partial else f"{text}."


def gaps(events: pd.DataFrame, file_name: str) -> Iterator[Finding]:
    is_gpu = on_gpu(events)
    is_unlinked = is_gpu & events["parent"].isna()
    if unlinked := int(is_unlinked.sum()):
        message = (
            f"In {file_name}, {unlinked:,} of {counted(int(is_gpu.sum()), 'GPU event')} can't be linked to a "
            "launch. They are included in the totals, but their operator is unknown."
        )
        if "line" in events and (inferred := int((is_unlinked & events["line"].notna()).sum())):
            message += (
                f" Of these, {inferred:,} were launched before the recording and match the end of the first "
                "step name for name, so they have that step's source lines."
            )
        yield Finding("unlinked-kernels", "info", message)
    if has_first_lines(events):
        yield Finding(
            "function-lines", "info", FIRST_LINES, "To get exact lines, profile the job with wb.capture."
        )


def has_first_lines(events: pd.DataFrame) -> bool:
    """Whether the lines come from the profiler's Python frames, which don't record the running statement."""
    return "line" in events and bool(((events["kind"] == "python") & events["line"].notna()).any())


def _unit(steps: pd.DataFrame) -> str:
    return "a step" if count_steps(steps) else "the trace"


def derive(steps: pd.DataFrame, idle: pd.DataFrame, ops: pd.DataFrame) -> Iterator[Finding]:
    mean = {name: time_us or 0.0 for name, time_us in means(steps).items()}

    def share(name: str, of: str) -> str:
        return f"{mean[name] / mean[of]:.0%} of the time ({duration(mean[name])} in {_unit(steps)})"

    def per_step_us(name: str) -> float | None:
        return mean[name] if count_steps(steps) else None

    if mean["data_loading_us"] > _LARGE_SHARE * mean["duration_us"]:
        message = f"Data loading takes {share('data_loading_us', 'duration_us')}."
        yield Finding(
            "data-loading",
            "warning",
            message,
            "Raise the DataLoader's num_workers.",
            cost_us=per_step_us("data_loading_us"),
        )
    if mean["exposed_communication_us"] > _LARGE_SHARE * mean["window_us"]:
        message = (
            "Communication that doesn't overlap with compute takes "
            f"{share('exposed_communication_us', 'window_us')}."
        )
        fix = (
            "This includes waiting for other ranks. To find a straggler, import a folder with the traces "
            "of all ranks."
        )
        alone = steps["rank_id"].nunique() == 1
        yield Finding(
            "exposed-communication",
            "warning",
            message,
            fix if alone else None,
            cost_us=per_step_us("exposed_communication_us"),
        )
    yield from gpu_idle(steps, idle, ops)
    if not count_steps(steps):
        message = "The trace has no step markers, so the time of a step is unknown."
        yield Finding(
            "no-steps",
            "info",
            message,
            "Give torch.profiler a schedule, and call its step() after each step.",
        )


def straggler(
    steps: pd.DataFrame, world_size: int | None, partial: Sequence[int] = ()
) -> Iterator[tuple[int, Finding]]:
    """The `partial` ranks aren't compared, because a file that is cut short lacks some of its collectives."""
    imported = steps["rank_id"].nunique()
    steps = steps[~steps["rank_id"].isin(partial)]
    ranks, unit = steps["rank_id"].nunique(), _unit(steps)
    if ranks < 2:
        return
    shared = steps[steps.groupby("step", dropna=False)["rank_id"].transform("nunique") == ranks]
    by_rank = (
        (steps if shared.empty else shared).groupby("rank_id")[["duration_us", "communication_us"]].mean()
    )
    # A collective lasts until the last rank has joined, so that rank spends the least time in it.
    communicates = bool((by_rank["communication_us"] > 0).all())
    times = by_rank["communication_us" if communicates else "duration_us"]
    rank_id = times.index[int(times.argmin() if communicates else times.argmax())]
    own_us, others_us = float(times[rank_id]), float(times.drop(rank_id).median())
    evidence = (
        f"spends {duration(own_us)} of {unit} in collectives, while the others wait there for "
        f"{duration(others_us)}"
        if communicates
        else f"takes {duration(own_us)} for {unit}, while the others take {duration(others_us)}"
    )
    among = f" Only {imported} of {world_size} ranks were imported." if (world_size or 0) > imported else ""
    if partial:
        among += f" This leaves out the partial data of {ranks_named(partial)}."
    if abs(own_us - others_us) > _CLEAR_LAG * by_rank["duration_us"].mean():
        fix = "Diff its trace against another rank's, to see what it does while the others wait."
        message = f"Rank {rank_id} is the straggler: it {evidence}.{among}"
        lag_us = abs(own_us - others_us) if count_steps(steps) else None
        yield int(rank_id), Finding("straggler", "warning", message, fix, cost_us=lag_us)
    else:
        message = f"No rank is a clear straggler. The slowest, rank {rank_id}, {evidence}.{among}"
        yield int(rank_id), Finding("straggler", "info", message)
