"""Diffs operators, kernels and the call tree, matching them by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.analysis import nesting
from workbench.analysis.diff.changes import with_changes
from workbench.analysis.diff.names import canonical
from workbench.analysis.diff.side import Side
from workbench.analysis.operators import STEP_MARKER, parent_positions
from workbench.analysis.steps import DATA_LOADING

_MEASURES = ("calls", "total_us", "self_us")
_COLUMNS = [f"{measure}_{side}" for measure in _MEASURES for side in "ab"]
_LONGEST_PATH = 32
_Places = dict[tuple[int, str, str], int]
"""Maps a caller's number and a callee's kind and name to the number of that place in the call tree."""


@dataclass(frozen=True)
class Operators:
    table: pd.DataFrame
    in_steps: pd.DataFrame
    """The calls and times of the same rows, without the work outside the steps."""
    keys: list[tuple[str, str]]
    """The kind and the canonical name of each row."""


def ops(a: Side, b: Side) -> Operators:
    most = None if a.has_trace and b.has_trace else 0
    whole = _by_canonical_name(a.ops[:most], b.ops[:most])
    in_steps = _by_canonical_name(a.step_ops[:most], b.step_ops[:most])[_COLUMNS]
    in_steps = in_steps.reindex(whole.index, fill_value=0.0)
    table = with_changes(whole, in_steps, a, b, "total_us")
    return Operators(
        table.reset_index("kind").reset_index(drop=True),
        in_steps.reindex(table.index).reset_index(drop=True),
        table.index.tolist(),
    )


def _by_canonical_name(ops_a: pd.DataFrame, ops_b: pd.DataFrame) -> pd.DataFrame:
    rows = pd.concat([_as_side(ops_a, "a"), _as_side(ops_b, "b")])
    rows = rows[~rows["name"].str.startswith(STEP_MARKER).astype(bool)]
    groups = rows.groupby(["kind", rows["name"].map(canonical).rename("key")])
    table, names = groups[_COLUMNS].sum(), groups["name"]
    # A row shows the canonical name only if it merges several different names.
    table.insert(0, "name", names.first().where(names.nunique() == 1, table.index.get_level_values("key")))
    return table


def _as_side(table: pd.DataFrame, side: str) -> pd.DataFrame:
    """Puts the table's measures in the columns of `side`, and zeros in those of the other side."""
    measures: dict[str, Any] = {f"{name}_{side}": table[name].to_numpy(np.float64) for name in _MEASURES}
    return table[["kind", "name"]].assign(**{**dict.fromkeys(_COLUMNS, 0.0), **measures})


def calls(a: Side, b: Side) -> pd.DataFrame:
    places: _Places = {}
    most = None if a.has_trace and b.has_trace else 0
    events_a, events_b = (_placed(side, side.events[:most], places) for side in (a, b))
    whole = _by_place(events_a, events_b, len(places))
    in_steps = _by_place(events_a[events_a["is_in_step"]], events_b[events_b["is_in_step"]], len(places))
    table = pd.DataFrame(list(places), columns=["caller", "kind", "name"]).join(whole)
    table = with_changes(table, in_steps, a, b, "total_us")
    walk = list(_depth_first(table))
    table = table.loc[[place for place, _, _ in walk]].drop(columns="caller").reset_index(drop=True)
    table.insert(0, "depth", [depth for _, depth, _ in walk])
    table.insert(0, "path", [" > ".join(path) for _, _, path in walk])
    return table


def _placed(side: Side, events: pd.DataFrame, places: _Places) -> pd.DataFrame:
    """Returns the measures and the `place` of each event in the tree. Adds new places to `places`."""
    place = np.full(len(events), -1)
    for rows in events.groupby("rank_id").indices.values():
        own = events.iloc[rows]
        # These ranges differ between any two backends, and would keep equal calls from being matched.
        is_skipped = side.is_own_range(own, ("backend ", "node ", "symbol ", "kernel "))
        is_kept = ~(is_skipped | own["name"].str.startswith(STEP_MARKER)).to_numpy(bool)
        parent = parent_positions(own)
        caller = nesting.pick(nesting.nearest(parent, is_kept), parent)
        place[rows] = _places_of(own, np.where(is_kept, caller, -1), is_kept, places)
    count = events["calls"].astype(np.float64)
    measures = {
        "calls": count,
        "total_us": count * events["duration_us"],
        "self_us": count * events["self_us"],
    }
    return pd.DataFrame(measures).assign(place=place, is_in_step=side.is_in_step[events.index])[place >= 0]


def _by_place(events_a: pd.DataFrame, events_b: pd.DataFrame, count: int) -> pd.DataFrame:
    sums = {
        f"{measure}_{side}": np.bincount(rows["place"], rows[measure], count)
        for measure in _MEASURES
        for side, rows in (("a", events_a), ("b", events_b))
    }
    return pd.DataFrame(sums, dtype=np.float64).round(3)


def _places_of(events: pd.DataFrame, caller: nesting.Indices, is_kept: Any, places: _Places) -> Any:
    """Returns the number of each event's place in the call tree, or -1 for an event that isn't kept."""
    (name, texts), (kind, kinds) = pd.factorize(events["name"]), pd.factorize(events["kind"])
    names = ["enumerate(DataLoader)" if DATA_LOADING.match(text) else canonical(text) for text in texts]
    depth, place = nesting.depths(caller), np.full(len(events), -1)
    order = np.flatnonzero(is_kept)[np.argsort(depth[is_kept], kind="stable")]
    for level in np.split(order, np.flatnonzero(np.diff(depth[order])) + 1):
        key = ((nesting.pick(place, caller[level]) + 1) * len(kinds) + kind[level]) * len(names) + name[level]
        which, distinct = pd.factorize(key)
        above, name_of = np.divmod(distinct, len(names))
        keys = zip(*(part.tolist() for part in (*np.divmod(above, len(kinds)), name_of)), strict=True)
        found = [places.setdefault((up - 1, kinds[k], names[n]), len(places)) for up, k, n in keys]
        place[level] = np.array(found, np.int64)[which]
    return place


def _depth_first(table: pd.DataFrame) -> Iterator[tuple[int, int, tuple[str, ...]]]:
    """Yields each place with its depth and its path of names. Siblings keep the table's order."""
    callees = defaultdict(list)
    for place, caller, name in zip(
        table.index[::-1], table["caller"][::-1], table["name"][::-1], strict=True
    ):
        callees[caller].append((place, name))
    pending: list[tuple[int, int, tuple[str, ...]]] = [(place, 0, (name,)) for place, name in callees[-1]]
    while pending:
        yield (entry := pending.pop())
        place, depth, path = entry
        pending += [
            (callee, depth + 1, (*path[1 - _LONGEST_PATH :], name)) for callee, name in callees[place]
        ]
