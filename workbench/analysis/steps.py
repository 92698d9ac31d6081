"""Builds the `steps` table: how long each step took, and what each GPU did during it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.analysis.operators import STEP_MARKER, on_gpu
from workbench.units import duration

Times = NDArray[np.float64]
COMMUNICATION = re.compile(r"^(?:void )?(?:nccl|rccl|msccl)|deep_ep::|nvshmem", re.IGNORECASE)
DATA_LOADING = re.compile(r"^enumerate\((?:DataLoader|DataPipe)\)#")
_CLEARLY_LONGER = 1.05


def matching(names: pd.Series, pattern: re.Pattern[str]) -> NDArray[np.bool_]:
    codes, distinct = pd.factorize(names)
    return np.array([bool(pattern.search(name)) for name in distinct], bool)[codes]


class _Busy:
    """The union of some events' time spans. `within` measures how much of an interval they cover."""

    def __init__(self, start_us: Times, end_us: Times) -> None:
        reach = np.maximum.accumulate(end_us)
        begins = np.maximum(start_us, np.concatenate([[-np.inf], reach[:-1]]))
        self._times = np.column_stack([begins, reach]).ravel()
        sums = np.cumsum(reach - begins)
        self._sums = np.column_stack([sums - (reach - begins), sums]).ravel()

    def within(self, start_us: Times, end_us: Times) -> Times:
        if not len(self._times):
            return np.zeros(len(start_us))
        return np.asarray(
            np.interp(end_us, self._times, self._sums) - np.interp(start_us, self._times, self._sums)
        )


def step_table(events: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each step and GPU of one trace. A trace without step markers counts as one step."""
    spans = events[["kind", "name", "device", "step", "start_us", "duration_us"]].assign(
        end_us=events["start_us"] + events["duration_us"]
    )
    is_marker = matching(spans["name"], re.compile(f"^{STEP_MARKER}")) & (spans["kind"] == "annotation")
    markers = spans[is_marker & spans["step"].notna()]
    if markers.empty:
        whole = {"start_us": spans["start_us"].min(), "end_us": spans["end_us"].max()}
        steps = pd.DataFrame({"step": pd.array([None], "Int64"), **whole})
    else:
        bounds = markers.groupby("step", sort=False).agg({"start_us": "min", "end_us": "max"})
        steps = bounds.reset_index()
    steps["is_remnant"] = _remnant(events, steps["step"])
    start_us, end_us = steps["start_us"].to_numpy(), steps["end_us"].to_numpy()
    steps["duration_us"] = end_us - start_us
    if len(loading := spans[matching(spans["name"], DATA_LOADING)]):
        steps["data_loading_us"] = _busy(loading).within(start_us, end_us)
    rows = [steps.assign(**columns) for columns in _gpu_columns(spans[on_gpu(spans)], steps)]
    return pd.concat(rows or [steps.assign(device="cpu")], ignore_index=True).drop(columns="end_us").round(3)


def _remnant(events: pd.DataFrame, numbers: pd.Series) -> NDArray[np.bool_]:
    """Marks the empty step that a loop's last ``profiler.step()`` opens."""
    is_work = (events["kind"] == "op") | (on_gpu(events) & events["parent"].notna())
    has_work = numbers.isin(events["step"][is_work].dropna().unique()).to_numpy(bool)
    return np.asarray((np.arange(len(numbers)) == len(numbers) - 1) & ~has_work & has_work.any())


def _busy(spans: pd.DataFrame) -> _Busy:
    return _Busy(spans["start_us"].to_numpy(), spans["end_us"].to_numpy())


def windows(work: pd.DataFrame, steps: pd.DataFrame) -> tuple[Times, Times]:
    """Returns when each step begins and ends for the GPU that did `work`."""
    end_us = work["start_us"] + work["duration_us"]
    start_us = steps["start_us"].to_numpy(np.float64)
    # A GPU lags behind the host, so a step's window lasts until the work that it launched is done.
    done_us = end_us.groupby(work["step"]).max().reindex(steps["step"]).to_numpy(np.float64)
    closes = np.maximum.accumulate(np.fmax(start_us + steps["duration_us"].to_numpy(np.float64), done_us))
    is_backlog = work["step"].isna() & bool(steps["step"].notna().any()) & (end_us < closes[0])
    ready_us = np.max(end_us[is_backlog].to_numpy(), initial=-np.inf)
    return np.maximum(start_us, np.concatenate([[ready_us], closes[:-1]])), closes


def _gpu_columns(work: pd.DataFrame, steps: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for device, spans in work.groupby("device", observed=True):
        opens, closes = windows(spans, steps)
        is_kernel = spans["kind"].isin(["kernel", "cuda_graph"]).to_numpy()
        communicates = is_kernel & matching(spans["name"], COMMUNICATION)
        chosen = (is_kernel & ~communicates, communicates, ~is_kernel, is_kernel, np.ones(len(spans), bool))
        compute, communication, copy, kernels, anything = (
            _busy(spans[c]).within(opens, closes) for c in chosen
        )
        yield {
            "device": device,
            "window_us": closes - opens,
            "compute_us": compute,
            "communication_us": communication,
            "copy_us": copy,
            "overlap_us": np.maximum(compute + communication + copy - anything, 0),
            "exposed_communication_us": np.maximum(kernels - compute, 0),
            "idle_us": np.maximum(closes - opens - anything, 0),
        }


def whole_steps(steps: pd.DataFrame) -> pd.DataFrame:
    """Drops the empty step at the end of a loop. The functions below expect it to be gone."""
    return steps[~steps["is_remnant"].fillna(False)]


def count_steps(steps: pd.DataFrame) -> int:
    """Counts the steps that have a marker, over all ranks."""
    return len(steps.dropna(subset="step").drop_duplicates(["rank_id", "step"]))


def length_in_words(mean: Mapping[str, float | None]) -> str:
    """Takes the result of `means`. If the host runs ahead of the GPU, the GPU's longer time sets the pace."""
    window_us, host_us = mean["window_us"] or 0, mean["duration_us"] or 0
    if window_us > _CLEARLY_LONGER * host_us:
        return f"{duration(window_us)} on the GPU and {duration(host_us)} on the host"
    return duration(host_us)


def means(steps: pd.DataFrame) -> dict[str, float | None]:
    """Returns the mean of each time column, over steps, GPUs and ranks."""
    columns = [name for name in steps if str(name).endswith("_us") and name != "start_us"]
    return {str(name): None if np.isnan(mean := steps[name].mean()) else float(mean) for name in columns}
