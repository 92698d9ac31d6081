"""Diffs FX nodes and modules. These come from the user's code, so a compiler's renaming doesn't matter.

The time is GPU time if both sides have GPU work, and otherwise the self time of operators and kernels. Each
such event is in exactly one row, so the rows add up to the whole difference.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.analysis import nesting
from workbench.analysis.diff.changes import with_changes
from workbench.analysis.diff.side import Side
from workbench.analysis.operators import on_gpu, parent_positions
from workbench.record.schema import records

_TIMES = ["calls_a", "calls_b", "time_us_a", "time_us_b"]
_NODE_COLUMNS = ["subgraph", "phase", "nodes", "module", "file", "line", "ops_a", "ops_b", *_TIMES]
_BOOKKEEPING = ("autograd::", "inductor::_reinterpret", "torch::autograd::")


def work_of(events: pd.DataFrame, *, of_gpu: bool) -> pd.DataFrame:
    """Returns the events whose time is compared, with three more columns.

    `time_us` is the event's self time over all its calls. `within` names the outermost operator or kernel
    that contains it. `call` is the number of calls, counted only for those outermost events.
    """
    events = events.assign(time_us=events["self_us"] * events["calls"])
    if of_gpu:
        return events.assign(call=events["calls"], within=events["name"])[on_gpu(events)]
    is_work, names = events["kind"].isin(["op", "kernel"]) & ~on_gpu(events), events["name"]
    is_operator = names.str.contains("::", regex=False) & ~names.str.startswith(_BOOKKEEPING)
    is_call = (is_work & (is_operator | (events["kind"] == "kernel"))).to_numpy(bool, copy=True)
    outermost = np.full(len(events), -1)
    for rows in events.groupby("rank_id").indices.values():
        parent = parent_positions(events.iloc[rows])
        is_call[rows] &= nesting.pick(nesting.nearest(parent, is_call[rows]), parent) < 0
        outermost[rows] = nesting.pick(np.asarray(rows), nesting.nearest(parent, is_call[rows]))
    within = names.array.take(outermost, allow_fill=True)
    return events.assign(call=events["calls"] * is_call, within=within)[is_work]


@dataclass
class Share:
    """The work that one side does for one set of nodes, within operators or kernels of one name."""

    side: str
    subgraph: str | None
    phase: str | None
    nodes: list[dict[str, Any]]
    name: str | None
    time_us: float
    calls: int
    stands_alone: bool = False

    def keys(self) -> list[Hashable]:
        part = self.name if self.stands_alone else None
        return [(self.phase, node["key"], part) for node in self.nodes] or [(self.phase, self.subgraph)]


def matched(a: Side, b: Side) -> list[list[Share]]:
    """Returns the work of both sides, in a group for each row of the `nodes` table."""
    if not all(side.has_trace and not side.lacks_graphs for side in (a, b)):
        return []
    shares = [*_shares("a", a, b), *_shares("b", b, a)]
    _set_apart_common_calls(shares)
    return list(_connected(shares))


def sides_without_nodes(groups: list[list[Share]]) -> list[str]:
    """Returns the letters of the sides that have work, none of which is attributed to a node."""
    working = [share for group in groups for share in group if share.time_us]
    return sorted({share.side for share in working} - {share.side for share in working if share.nodes})


def nodes(a: Side, b: Side, groups: list[list[Share]]) -> pd.DataFrame:
    rows = [row_of(group) for group in groups]
    types = {"line": "Int64", **dict.fromkeys(_TIMES, "float64")}
    table = pd.DataFrame(rows, columns=_NODE_COLUMNS).astype(types)
    # A profiled run's trace is one step, with nothing outside it.
    return with_changes(table, table, a, b, "time_us").reset_index(drop=True)


def _shares(letter: str, side: Side, other: Side) -> Iterable[Share]:
    # An edit renumbers the nodes after it, and a graph break renumbers the graphs. So nodes are matched by
    # their position within their module, which stays the same.
    known = side.run.nodes.drop_duplicates(["graph", "node"])
    place = ["module", "target"]
    known = known.assign(position=range(len(known)), nth=known.groupby(place, dropna=False).cumcount())
    by_name = {(n["graph"], n["node"]): {**n, "key": (*map(n.get, place), n["nth"])} for n in records(known)}
    graph_of = dict(zip(side.run.subgraphs["subgraph"], side.run.subgraphs["graph"], strict=True))
    work = work_of(side.events, of_gpu=side.has_gpu and other.has_gpu)
    groups = work.groupby(["subgraph", "phase", "nodes", "within"], dropna=False, sort=False)
    for row in records(groups[["time_us", "call"]].sum().reset_index()):
        subgraph, names = row["subgraph"], row["nodes"].split(",") if row["nodes"] else []
        members = [by_name[graph_of[subgraph], name] for name in names]
        yield Share(letter, subgraph, row["phase"], members, row["within"], row["time_us"], row["call"])


def _set_apart_common_calls(shares: list[Share]) -> None:
    """Gives a separate row to calls that both sides make for a single node which is otherwise fused.

    For example, a linear layer's backward keeps its matrix products, while its sum is fused with the work of
    neighbouring nodes.
    """
    fused = {key for share in shares if len(share.nodes) > 1 for key in share.keys()}  # noqa: SIM118
    alone = [share for share in shares if len(share.nodes) == 1 and share.name and share.keys()[0] in fused]
    made = {(share.side, share.keys()[0], share.name) for share in alone}
    for share in alone:
        share.stands_alone = all((side, share.keys()[0], share.name) in made for side in "ab")


def _connected(shares: list[Share]) -> Iterable[list[Share]]:
    """Groups the shares so that no two groups have a node in common."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (above := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[above]
        return key

    for first, *others in map(Share.keys, shares):
        for key in others:
            parents[root(key)] = root(first)
    groups = defaultdict(list)
    for share in shares:
        groups[root(share.keys()[0])].append(share)
    return groups.values()


def row_of(group: list[Share]) -> dict[str, Any]:
    """Builds the row of one group. Names and source lines come from side b where it has them."""
    members = {node["key"]: node for share in group for node in share.nodes}
    ordered = sorted(members.values(), key=lambda node: node["position"])
    paths = [(node["module"] or "").split(".") for node in ordered]
    # If the nodes come from several lines, show the line whose own work took longest.
    costliest = max(group, key=lambda share: (len(share.nodes) == 1, share.time_us)).nodes[:1]
    source = next((members[node["key"]] for node in [*costliest, *ordered] if node["file"]), {})
    row = {
        "subgraph": group[-1].subgraph,
        "phase": group[-1].phase,
        "nodes": ",".join(node["node"] for node in ordered) or None,
        "module": ".".join(os.path.commonprefix(paths)) or None,  # noqa: RUF071
        "file": source.get("file"),
        "line": source.get("line"),
    }
    for side in "ab":
        own = [share for share in group if share.side == side]
        calls = calls_of(group, side)
        names = (f"{name} ×{count}" if count > 1 else name for name, count in calls.items())
        row[f"ops_{side}"] = ", ".join(names) or None
        row[f"calls_{side}"] = calls.total()
        row[f"time_us_{side}"] = round(sum(share.time_us for share in own), 3)
    return row


def calls_of(group: list[Share], side: str) -> Counter[str]:
    return sum((Counter({s.name: s.calls}) for s in group if s.side == side and s.name), Counter[str]())


def modules(a: Side, b: Side, by_node: pd.DataFrame) -> pd.DataFrame:
    """Diffs by module.

    A kernel that spans several modules, and the operators that it replaced, count toward the module that
    contains them all.
    """
    if a.lacks_graphs and b.lacks_graphs and all(side.events["module"].notna().any() for side in (a, b)):
        rows = pd.concat([_module_work("a", a, b), _module_work("b", b, a)])
    else:
        rows = by_node.assign(is_in_step=True)
    whole, in_steps = (
        chosen.groupby("module", dropna=False)[_TIMES].sum().round(3)
        for chosen in (rows, rows[rows["is_in_step"]])
    )
    return with_changes(whole, in_steps.reindex(whole.index, fill_value=0.0), a, b, "time_us").reset_index()


def _module_work(letter: str, side: Side, other: Side) -> pd.DataFrame:
    work = work_of(side.events, of_gpu=side.has_gpu and other.has_gpu)
    measures = work[["call", "time_us"]].set_axis([f"calls_{letter}", f"time_us_{letter}"], axis=1)
    return measures.astype(np.float64).assign(module=work["module"], is_in_step=side.is_in_step[work.index])
