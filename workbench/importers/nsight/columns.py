"""Adds what only an export has to `events`: graph replays, and the NVTX ranges around each event."""

from __future__ import annotations

import re
from collections.abc import Set

import numpy as np
import pandas as pd

from workbench.analysis import nesting
from workbench.analysis.operators import STEP_MARKER, on_gpu, parent_positions
from workbench.analysis.steps import matching
from workbench.importers.nsight.conversion import REPLAY

_REPLAY = re.compile(f"^{REPLAY}")
_STEP_MARKER = re.compile(f"^{STEP_MARKER}")
_LONGEST_PATH = 1000


def with_nsight_columns(events: pd.DataFrame, step_names: Set[str]) -> pd.DataFrame:
    """`step_names` are the ranges that stand for steps, which the column `step` has already."""
    is_replay = matching(events["name"], _REPLAY) & on_gpu(events).to_numpy()
    kind = events["kind"].cat.add_categories("cuda_graph").mask(is_replay, "cuda_graph")
    is_step = events["name"].isin(step_names).to_numpy() | matching(events["name"], _STEP_MARKER)
    is_range = (events["kind"] == "annotation").to_numpy() & (events["duration_us"] > 0).to_numpy() & ~is_step
    parent = parent_positions(events)
    around = nesting.pick(nesting.nearest(parent, is_range), parent)

    paths: dict[str, int] = {}
    text_of, number = {-1: ""}, np.full(len(events), -1, np.int32)
    shared: dict[tuple[str, str], str] = {}
    ranges = np.flatnonzero(is_range)
    for span, outer, name in zip(
        ranges.tolist(), around[ranges].tolist(), events["name"].iloc[ranges], strict=True
    ):
        if (key := (text_of[outer], name)) not in shared:
            shared[key] = (f"{key[0]} > {name}" if outer >= 0 else name)[-_LONGEST_PATH:]
        text_of[span] = shared[key]
        number[span] = paths.setdefault(shared[key], len(paths))
    column = pd.Categorical.from_codes(nesting.pick(number, around), pd.Index(list(paths), dtype=object))
    return events.assign(kind=kind, ranges=column)
