"""Diffs that go by what the user wrote: FX nodes and modules. A compiler's renaming doesn't disturb them.

Their time is that of the GPU's work if both sides have any, and else the self time of operators and kernels.
Every such event is in exactly one row, so the rows add up to the whole difference.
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


def _work_of(side: Side, other: Side) -> pd.DataFrame:
    """The events that count, each with its `time_us` and the name of the outermost operator or kernel that
    it is `within`. `call` counts those outermost ones.
    """
    events = side.events.assign(time_us=side.events["self_us"] * side.events["calls"])
    if side.has_gpu and other.has_gpu:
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
class _Share:
    """The work of one side, for one set of nodes, within the operators or kernels of one name."""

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


def nodes(a: Side, b: Side) -> pd.DataFrame:
    rows = []
    if all(side.has_trace and not side.is_imported for side in (a, b)):
        shares = [*_shares("a", a, b), *_shares("b", b, a)]
        _set_apart_common_calls(shares)
        rows = [_row(group) for group in _connected(shares)]
    types = {"line": "Int64", **dict.fromkeys(_TIMES, "float64")}
    table = pd.DataFrame(rows, columns=_NODE_COLUMNS).astype(types)
    # A profiled run's trace is one step, with nothing outside it.
    return with_changes(table, table, a, b, "time_us").reset_index(drop=True)


def _shares(letter: str, side: Side, other: Side) -> Iterable[_Share]:
    # An edit renumbers the nodes after it, and a break the graphs. A node's place within its module holds.
    known = side.run.nodes.drop_duplicates(["graph", "node"])
    place = ["module", "target"]
    known = known.assign(position=range(len(known)), nth=known.groupby(place, dropna=False).cumcount())
    by_name = {(n["graph"], n["node"]): {**n, "key": (*map(n.get, place), n["nth"])} for n in records(known)}
    graph_of = dict(zip(side.run.subgraphs["subgraph"], side.run.subgraphs["graph"], strict=True))
    groups = _work_of(side, other).groupby(["subgraph", "phase", "nodes", "within"], dropna=False, sort=False)
    for row in records(groups[["time_us", "call"]].sum().reset_index()):
        subgraph, names = row["subgraph"], row["nodes"].split(",") if row["nodes"] else []
        members = [by_name[graph_of[subgraph], name] for name in names]
        yield _Share(letter, subgraph, row["phase"], members, row["within"], row["time_us"], row["call"])


def _set_apart_common_calls(shares: list[_Share]) -> None:
    """A linear layer's backward keeps its matrix products, while its sum is fused with the neighbours' work.
    Such calls, which both sides make for one node alone, get a row of their own.
    """
    fused = {key for share in shares if len(share.nodes) > 1 for key in share.keys()}  # noqa: SIM118
    alone = [share for share in shares if len(share.nodes) == 1 and share.name and share.keys()[0] in fused]
    made = {(share.side, share.keys()[0], share.name) for share in alone}
    for share in alone:
        share.stands_alone = all((side, share.keys()[0], share.name) in made for side in "ab")


def _connected(shares: list[_Share]) -> Iterable[list[_Share]]:
    """The shares, in groups that have no node in common."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = key = leaders[above]
        return key

    for first, *others in map(_Share.keys, shares):
        for key in others:
            leaders[leader(key)] = leader(first)
    groups = defaultdict(list)
    for share in shares:
        groups[leader(share.keys()[0])].append(share)
    return groups.values()


def _row(group: list[_Share]) -> dict[str, Any]:
    """Names and lines are side b's where it has them."""
    members = {node["key"]: node for share in group for node in share.nodes}
    ordered = sorted(members.values(), key=lambda node: node["position"])
    paths = [(node["module"] or "").split(".") for node in ordered]
    # Of several lines, the one whose own work was costliest.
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
        calls = sum((Counter({s.name: s.calls}) for s in own if s.name), Counter[str]())
        row[f"ops_{side}"] = ", ".join(n + f" ×{count}" * (count > 1) for n, count in calls.items()) or None
        row[f"calls_{side}"] = calls.total()
        row[f"time_us_{side}"] = round(sum(share.time_us for share in own), 3)
    return row


def modules(a: Side, b: Side, by_node: pd.DataFrame) -> pd.DataFrame:
    """A kernel that spans modules counts, with what it replaced, for the module that holds them all."""
    if a.is_imported and b.is_imported and all(side.events["module"].notna().any() for side in (a, b)):
        rows = pd.concat([_module_work("a", a, b), _module_work("b", b, a)])
    else:
        rows = by_node.assign(is_in_step=True)
    whole, in_steps = (
        chosen.groupby("module", dropna=False)[_TIMES].sum().round(3)
        for chosen in (rows, rows[rows["is_in_step"]])
    )
    return with_changes(whole, in_steps.reindex(whole.index, fill_value=0.0), a, b, "time_us").reset_index()


def _module_work(letter: str, side: Side, other: Side) -> pd.DataFrame:
    work = _work_of(side, other)
    measures = work[["call", "time_us"]].set_axis([f"calls_{letter}", f"time_us_{letter}"], axis=1)
    return measures.astype(np.float64).assign(module=work["module"], is_in_step=side.is_in_step[work.index])
