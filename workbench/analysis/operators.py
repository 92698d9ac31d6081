"""Builds the `ops` table, which adds up events by kind and name."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.analysis import nesting

STEP_MARKER = "ProfilerStep#"
COLLECTIVE = "c10d::"
COMMUNICATION_RECORD = "record_param_comms"
"""Inside a collective, torch records its arguments under this name. It isn't an operator of its own."""
_DISPATCH_TO_PYTHON = re.compile(r"^Python(?:DispatchMode|Subclass)$|: __torch_dispatch__$")


def parent_positions(events: pd.DataFrame) -> nesting.Indices:
    """Returns the row of each event's parent among the events of one trace, or -1 if it isn't there."""
    parents = events["parent"].to_numpy(np.int32, na_value=-1)
    numbers = events["event"].to_numpy(np.int32)
    if not len(numbers) or numbers[-1] == len(numbers) - 1:
        return parents
    return pd.Index(numbers).get_indexer(pd.Index(parents)).astype(np.int32)


def on_gpu(events: pd.DataFrame) -> pd.Series:
    return events["device"] != "cpu"


def summarize(events: pd.DataFrame) -> pd.DataFrame:
    """Adds up the events of one trace by kind and name, the largest self time first."""
    parent, calls = parent_positions(events), events["calls"].to_numpy(np.int64)
    (name, names), kind = pd.factorize(events["name"]), pd.factorize(events["kind"])[0]
    is_gpu, is_op = on_gpu(events).to_numpy(), (events["kind"] == "op").to_numpy()
    self_us = events["self_us"].to_numpy() * calls

    # As in torch's own table, an operator that only calls another of the same name counts as one call.
    is_nested = (parent >= 0) & ~is_gpu
    children = np.bincount(parent[is_nested], minlength=len(parent))
    repeats = is_nested & is_op & (name[parent] == name) & (kind[parent] == kind) & (children[parent] == 1)
    texts = [str(text) for text in names.tolist()]
    is_dispatch = np.array([*(bool(_DISPATCH_TO_PYTHON.search(text)) for text in texts), False])[name]
    if is_dispatch.any():
        repeats |= _redispatched(parent, name, is_op, is_dispatch)
    counted = np.where(repeats, 0, calls)

    is_record = np.array([*(text == COMMUNICATION_RECORD for text in texts), False])[name]
    launcher = nesting.nearest(parent, is_op & ~is_record)
    launched = is_gpu & (launcher >= 0)
    device_us = np.bincount(launcher[launched], self_us[launched], len(parent))

    group, _ = pd.factorize(name * (kind.max(initial=0) + 1) + kind)
    first = np.full(group.max(initial=-1) + 1, len(group))
    np.minimum.at(first, group, np.arange(len(group)))
    table = pd.DataFrame(
        {
            "kind": events["kind"].iloc[first].tolist(),
            "name": events["name"].iloc[first].tolist(),
            "calls": np.bincount(group, counted).astype(np.int64),
            "total_us": np.bincount(group, events["duration_us"].to_numpy() * counted).round(3),
            "self_us": np.bincount(group, self_us).round(3),
            "device_us": np.where(
                is_op[first] & is_gpu.any(), np.bincount(group, device_us).round(3), np.nan
            ),
        }
    )
    if "size_bytes" in events:
        # The sum is missing unless every call has a size.
        table["size_bytes"] = np.bincount(group, events["size_bytes"].to_numpy(np.float64) * counted)
    return table.sort_values(["self_us", "name"], ascending=[False, True], ignore_index=True)


def _redispatched(
    parent: nesting.Indices, name: NDArray[np.intp], is_op: NDArray[np.bool_], is_dispatch: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Marks the operators that a dispatch mode or a tensor subclass calls again, after intercepting them."""
    inner = nesting.pick(nesting.nearest(parent, is_op | is_dispatch), parent)
    outer = nesting.pick(nesting.nearest(parent, is_op & ~is_dispatch), parent)
    return np.asarray(is_op & ~is_dispatch & (outer >= 0) & is_dispatch[inner] & (name[outer] == name))


def costliest(ops: pd.DataFrame, most: int, backend: str | None = None) -> pd.DataFrame:
    """Returns a backend's operators and kernels with the largest self time, summed over all ranks.

    The default is the first backend.
    """
    backend = backend or next(iter(ops["backend"]), None)
    work = ops[(ops["backend"] == backend) & ~ops["kind"].isin(["annotation", "python"])]
    groups = work.groupby(["backend", "kind", "name"], sort=False)
    sums = groups[["calls", "total_us", "self_us", "device_us"]].sum(min_count=1).reset_index()
    return sums.nlargest(most, "self_us")
