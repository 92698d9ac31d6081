"""Adds up the `idle` table, and words the finding `gpu-idle` from it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis.idle import SHORT_GAP_US
from workbench.analysis.steps import matching, means
from workbench.record.schema import Finding, records

Row = dict[str, Any]
DESCRIPTIONS = {
    "queued": "next kernel launched already",
    "compile": "compiling",
    "data": "loading data",
    "sync": "waiting in a synchronisation or a blocking copy",
    "cpu-ops": "running operators on the CPU",
    "launch": "launching small kernels",
    "python": "running Python",
    "unknown": "on something that the trace doesn't record",
}
_PLACE = ["cause", "name", "op", "annotation", "file", "line"]
_GRAPH_LAUNCH = re.compile(r"^(?:cuda|cu|hip)GraphLaunch")
_MOSTLY_IDLE, _LONG_WAIT, _WORTH_NAMING = 0.3, 0.1, 0.01


def by_place(idle: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """Returns the mean times for each cause and place, over the steps, GPUs and ranks in `steps`."""
    keys = ["rank_id", "step", "device"]
    counted = steps.dropna(subset="idle_us")[keys]
    groups = idle.merge(counted, on=keys).groupby(_PLACE, dropna=False, sort=False)
    sums = groups[["idle_us", "short_gaps_us", "wait_us"]].sum() / max(len(counted), 1)
    return sums.reset_index().sort_values(["idle_us", "wait_us"], ascending=False, ignore_index=True)


def by_cause(places: pd.DataFrame) -> pd.DataFrame:
    """Returns each cause's time and its share of the idle time, the largest first."""
    sums = places.groupby("cause")[["idle_us", "short_gaps_us"]].sum().reset_index()
    sums["share"] = sums["idle_us"] / sums["idle_us"].sum()
    return sums[sums["idle_us"] > 0].sort_values("idle_us", ascending=False, ignore_index=True)


def gpu_idle(steps: pd.DataFrame, idle: pd.DataFrame, ops: pd.DataFrame) -> Iterator[Finding]:
    """`steps` must be without the empty step at the end of a loop."""
    mean = {name: time_us or 0.0 for name, time_us in means(steps).items()}
    if mean["idle_us"] <= _MOSTLY_IDLE * mean["window_us"]:
        return
    has_steps = bool(steps["step"].notna().any())
    unit = "a step" if has_steps else "the trace"
    places = by_place(idle, steps)
    if not (causes := records(by_cause(places))):
        return
    message = (
        f"The GPU is idle for {mean['idle_us'] / mean['window_us']:.0%} of the time "
        f"({units.duration(mean['idle_us'])} in {unit}). {_shares(causes)}"
    )
    largest, rows = causes[0], records(places)
    place = next(row for row in rows if row["cause"] == largest["cause"])
    if place["idle_us"] < largest["idle_us"] / 3:  # No one place stands for the cause.
        place = dict.fromkeys(place)
    uses_graphs = bool(matching(ops["name"].dropna(), _GRAPH_LAUNCH).any())
    fix = _cure(largest, place, uses_graphs=uses_graphs, has_lines=any(row["file"] for row in rows))
    if largest["cause"] == "queued":  # The line that launched the next kernel isn't at fault.
        place = dict.fromkeys(place)
    wait = max(rows, key=lambda row: row["wait_us"])
    if wait["wait_us"] > _LONG_WAIT * mean["duration_us"]:
        message += f" The host waits for {units.duration(wait['wait_us'])} of {unit} in {_call(wait)}."
        if largest["cause"] in ("queued", "launch", "python"):
            fix += f" The host's wait also keeps it from launching work ahead of time. {_cure_of_wait(wait)}"
            place = wait if wait["file"] else place
    cost_us = mean["idle_us"] if has_steps else None
    yield Finding("gpu-idle", "warning", message, fix, place["file"], place["line"], cost_us=cost_us)


def _shares(causes: list[Row]) -> str:
    named = {row["cause"]: f"{row['share']:.0%}" for row in causes if row["share"] >= _WORTH_NAMING}
    sentences = []
    if share := named.pop("queued", None):
        sentences.append(
            f"In {share} of the idle time the next kernel had been launched already, which isn't the host's "
            "fault."
        )
    if named:
        parts = [f"{share} of the idle time {DESCRIPTIONS[cause]}" for cause, share in named.items()]
        parts[1:] = [part.replace(" of the idle time", "") for part in parts[1:]]
        sentences.append(f"The host spends {units.joined(parts)}.")
    return " ".join(sentences if causes[0]["cause"] == "queued" else reversed(sentences))


def _call(place: Row) -> str:
    """Names from the trace stand between backticks, by which a report without source finds and hides them."""
    parts = zip(
        ("", "called by ", "inside "), (place[key] for key in ("name", "op", "annotation")), strict=True
    )
    return ", ".join(f"{lead}{_quoted(name)}" for lead, name in parts if name)


def _quoted(name: str) -> str:
    text = units.shortened(name, 80).replace("`", "'")
    return text if re.fullmatch(r"(?:cuda|cu|hip)[A-Z]\w*|aten::\w+", text) else f"`{text}`"


def _cure(cause: Row, place: Row, *, uses_graphs: bool, has_lines: bool) -> str:
    fewer_launches = (
        "The job replays CUDA graphs already, so bring more of the step into them: remove graph breaks, and "
        "compile the optimizer too."
        if uses_graphs
        else 'Compile the model with mode="reduce-overhead", which fuses kernels and replays them as CUDA '
        "graphs, or use a larger batch."
    )
    inside = f" The largest part is inside {_quoted(name)}." if (name := place["annotation"]) else ""
    match cause["cause"]:
        case "queued" if cause["short_gaps_us"] > cause["idle_us"] / 2:
            return (
                "Run fewer and larger kernels, by fusing them with torch.compile or with a larger batch. The "
                f"host isn't the cause: most gaps are pauses of under {SHORT_GAP_US} µs between kernels."
            )
        case "queued":
            in_graphs = _GRAPH_LAUNCH.match(place["name"] or "")
            return (
                "Check whether another process shares the GPU or the profiler missed kernels"
                f"{' in the replayed graphs' if in_graphs else ''}, because the trace doesn't tell why the "
                "GPU waits with work in its queue. A faster host wouldn't close those gaps."
            )
        case "compile":
            return (
                "Record later steps if these are the first ones. Otherwise the job recompiles: run it with "
                "TORCH_TRACE set, and import that log to see why."
            )
        case "data":
            return (
                "Raise the DataLoader's num_workers and set pin_memory=True. If the CPUs are busy already, "
                "make each sample cheaper to load."
            )
        case "sync":
            return _cure_of_wait(place) + (
                f" The largest part is in {_call(place)}." if place["name"] else ""
            )
        case "cpu-ops":
            such_as = f", such as {_quoted(place['op'])}," if place["op"] else ""
            return f"Move the operators that run on the CPU{such_as} to the GPU or to a DataLoader's workers."
        case "launch":
            return f"{fewer_launches} The profiler slows each launch, so the real share is smaller."
        case "python":
            if not has_lines:
                return (
                    "Record the job with with_stack=True, because this trace doesn't tell what Python does "
                    f"between the operators.{inside}"
                )
            return (
                "Move the Python code between operators out of the step, or into a region that torch.compile "
                f"compiles.{inside} Recording stacks slows Python, so the real share is smaller."
            )
    return (
        "The trace doesn't tell why the GPU is idle, because it lacks the host's operators or launches. "
        "Record it with ProfilerActivity.CPU as well, or under torch.autograd.profiler.emit_nvtx() for "
        f"Nsight Systems.{inside}"
    )


def _cure_of_wait(place: Row) -> str:
    name = place["name"] or ""
    if re.search("Malloc|Alloc|Free", name):
        return (
            "Stop allocating from the driver in each step: remove calls of empty_cache(), keep shapes fixed, "
            "or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    if "Memcpy" in name and place["op"] not in ("aten::item", "aten::is_nonzero", "aten::nonzero"):
        return (
            "Make the copy asynchronous with pinned memory and non_blocking=True, and read a copy to the "
            "host as late as possible."
        )
    return (
        "Remove the wait, or do it less often: keep values on the GPU instead of calling .item(), .cpu() or "
        "synchronize() in each step."
    )
