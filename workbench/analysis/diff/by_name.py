"""Diffs that go by name: of operators and kernels, and of the call tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from workbench.analysis import nesting
from workbench.analysis.diff.names import canonical
from workbench.analysis.diff.side import Side
from workbench.analysis.operators import STEP_MARKER, parent_positions
from workbench.analysis.steps import DATA_LOADING

IN_STEPS = "in_steps_"
"""Begins the name of a measure that leaves out the work outside the steps. No such column is public."""
_MEASURES = tuple(part + name for part in ("", IN_STEPS) for name in ("calls", "total_us", "self_us"))
_COLUMNS = [f"{measure}_{side}" for measure in _MEASURES for side in "ab"]
_SMALLEST_CHANGE = 0.02
_LONGEST_PATH = 32


def ops(a: Side, b: Side) -> pd.DataFrame:
    parts = (
        _spread(table, part, letter)
        for letter, side in (("a", a), ("b", b))
        for part, table in (("", side.ops), (IN_STEPS, side.step_ops))
    )
    rows = pd.concat(parts if a.has_trace and b.has_trace else [_spread(a.ops[:0], "", "a")])
    rows = rows[~rows["name"].str.startswith(STEP_MARKER).astype(bool)]
    groups = rows.groupby(["kind", rows["name"].map(canonical).rename("key")])
    table = groups[_COLUMNS].sum()
    # A name stays as it is unless it stands for several.
    table.insert(
        0,
        "name",
        groups["name"].first().where(groups["name"].nunique() == 1, table.index.get_level_values(1)),
    )
    table = with_changes(table.reset_index().drop(columns="key"), a, b, "total_us")
    return largest_first(table).reset_index(drop=True)


def public(table: pd.DataFrame) -> pd.DataFrame:
    return table[[name for name in table if not str(name).startswith(IN_STEPS)]]


def _spread(table: pd.DataFrame, part: str, side: str) -> pd.DataFrame:
    """With the measures as those of `side`, and zeros for the others."""
    measures: dict[str, Any] = {
        f"{part}{measure}_{side}": table[measure].to_numpy(np.float64) for measure in _MEASURES[:3]
    }
    return table[["kind", "name"]].assign(**{**dict.fromkeys(_COLUMNS, 0.0), **measures})


def with_changes(table: pd.DataFrame, a: Side, b: Side, time: str) -> pd.DataFrame:
    calls_a, calls_b = (table[f"calls_{side}"].astype(np.int64) for side in "ab")
    time_a, time_b = table[f"{time}_a"], table[f"{time}_b"]
    raw = [f"{measure}_{side}" for measure in ("calls", time) for side in "ab"]
    inside = [table.get(IN_STEPS + name, table[name]) for name in raw]
    is_same = _are_alike(calls_a, calls_b, time_a, time_b)
    if a.step_count and b.step_count:
        scaled = (values * other.step_count for values, other in zip(inside, (b, a, b, a), strict=True))
        is_same = is_same.where(inside[0] + inside[1] + inside[2] + inside[3] == 0, _are_alike(*scaled))
    lacks_a, lacks_b = (calls_a == 0) & (time_a == 0), (calls_b == 0) & (time_b == 0)
    return table.assign(
        calls_a=calls_a,
        calls_b=calls_b,
        delta_us=(time_b - time_a).round(3),
        delta_per_step_us=b.per_step(inside[3]) - a.per_step(inside[2]),
        change=np.select([is_same, lacks_a, lacks_b], ["same", "added", "removed"], "changed"),
    )


def _are_alike(calls_a: pd.Series, calls_b: pd.Series, time_a: pd.Series, time_b: pd.Series) -> pd.Series:
    return (calls_a == calls_b) & ((time_b - time_a).abs() <= _SMALLEST_CHANGE * time_a)


def largest_first(table: pd.DataFrame) -> pd.DataFrame:
    size = table["delta_per_step_us"].fillna(table["delta_us"]).abs()
    return table.iloc[np.argsort(-size.to_numpy(np.float64), kind="stable")]


def calls(a: Side, b: Side) -> pd.DataFrame:
    places: dict[tuple[int, str, str], int] = {}
    sums = [_add_up(side, places) for side in (a, b)] if a.has_trace and b.has_trace else [{}, {}]
    table = pd.DataFrame(list(places), columns=["caller", "kind", "name"])
    for measure in _MEASURES:
        for side, by_measure in zip("ab", sums, strict=True):
            values = by_measure.get(measure, np.zeros(0))
            table[f"{measure}_{side}"] = np.pad(values, (0, len(table) - len(values))).round(3)
    table = largest_first(with_changes(table, a, b, "total_us"))
    walk = list(_depth_first(table))
    table = table.loc[[place for place, _, _ in walk]].drop(columns="caller").reset_index(drop=True)
    table.insert(0, "depth", [depth for _, depth, _ in walk])
    table.insert(0, "path", [" > ".join(path) for _, _, path in walk])
    return public(table)


def _add_up(side: Side, places: dict[tuple[int, str, str], int]) -> dict[str, Any]:
    """Each measure by place in the tree. New places are added to `places`."""
    numbers, rows = [np.zeros(0, np.int64)], [side.events[:0]]
    for _, events in side.events.groupby("rank_id"):
        # These differ between any two backends, and would keep equal calls apart.
        is_skipped = side.is_own_range(events, ("backend ", "node ", "symbol ", "kernel "))
        is_kept = ~(is_skipped | events["name"].str.startswith(STEP_MARKER)).to_numpy(bool)
        parent = parent_positions(events)
        caller = nesting.pick(nesting.nearest(parent, is_kept), parent)
        numbers.append(_places_of(events, np.where(is_kept, caller, -1), is_kept, places)[is_kept])
        rows.append(events.loc[is_kept, ["calls", "duration_us", "self_us"]])
    place, kept = np.concatenate(numbers), pd.concat(rows)
    count = kept["calls"].to_numpy(np.float64)
    weights = count, count * kept["duration_us"].to_numpy(), count * kept["self_us"].to_numpy()
    is_in_step = side.is_in_step[kept.index].to_numpy()
    both = zip(_MEASURES, (*weights, *(weight * is_in_step for weight in weights)), strict=True)
    return {measure: np.bincount(place, weight) for measure, weight in both}


def _places_of(
    events: pd.DataFrame, caller: nesting.Indices, is_kept: Any, places: dict[tuple[int, str, str], int]
) -> Any:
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
    """Each place with its depth and the names that lead to it. Siblings keep the table's order."""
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
