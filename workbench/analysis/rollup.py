"""Adds up the costs of nodes by module or subgraph, and compares the rates with the machine's limits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from workbench.analysis.missing_flops import OUTSIDE_GRAPHS, missing_from
from workbench.errors import unknown_name

_KEYS = {"node": ["subgraph", "node"], "subgraph": ["subgraph"], "module": ["module"]}
_BY_CALL = ("flops", "us", "moved_bytes", "masked_flops")
_FLOPS = ["fwd_flops", "bwd_flops"]
_HELD = ["fwd_in_bytes", "fwd_tmp_bytes", "fwd_out_bytes", "bwd_out_bytes"]


def rollup(
    nodes: pd.DataFrame, subgraphs: pd.DataFrame, meta: Mapping[str, Any], by: str, *, has_breaks: bool
) -> pd.DataFrame:
    limits = meta.get("limits", {})
    if by not in _KEYS:
        raise unknown_name("grouping", by, _KEYS)
    nodes, counts = nodes.copy(), subgraphs.set_index("subgraph")
    for phase, column in (("fwd", "calls"), ("bwd", "backward_calls")):
        for name in _BY_CALL:
            nodes[f"{phase}_{name}"] *= nodes["subgraph"].map(counts[column]).astype("float64")
    if by == "module":
        nodes = _in_enclosing_modules(nodes)
    groups = nodes.groupby(_KEYS[by], sort=False)
    summed = [f"{phase}_{name}" for phase in ("fwd", "bwd") for name in _BY_CALL] + _HELD
    table = groups[summed].sum(min_count=1)
    table["bwd_tmp_bytes"] = groups["bwd_tmp_bytes"].max()
    # `only` and `budget_s` can leave nodes unmeasured. A sum without them would be mistaken for the total.
    times = ["fwd_us", "bwd_us"]
    table.loc[groups["fwd_us"].count() < groups.size(), times] = float("nan")
    table.loc[groups["fwd_out_bytes"].count() < groups.size(), table.columns.drop(times)] = float("nan")
    table["nodes"], table["uncounted_nodes"] = groups.size(), groups["uncounted"].count()
    # Views count as 0 FLOPs. If all the other operators have no formula, the sum is unknown and not 0.
    table.loc[(table[_FLOPS].sum(axis=1) == 0) & (table["uncounted_nodes"] > 0), _FLOPS] = float("nan")
    _mark_missing(table, groups["uncounted"])
    time_s = table[times].sum(axis=1, min_count=1).where(lambda time_us: time_us > 0) / 1e6
    done = {
        "flops": table[_FLOPS].sum(axis=1, min_count=1)
        - table[["fwd_masked_flops", "bwd_masked_flops"]].sum(axis=1),
        "bytes": table[["fwd_moved_bytes", "bwd_moved_bytes"]].sum(axis=1, min_count=1),
    }
    for name, amount in done.items():
        table[f"{name}_per_s"] = amount / time_s
        table[f"{name}_share"] = table[f"{name}_per_s"] / limits.get(f"{name}_per_s", float("nan"))
    if by == "module" and "eager_flops" in meta:
        table = _with_code_outside_graphs(table, meta["eager_flops"])
    elif by == "module" and has_breaks and "" in table.index:
        named = table["missing_flops"].loc[[""]].dropna()
        table.loc["", "missing_flops"] = ", ".join([*named, OUTSIDE_GRAPHS])
    return table.reset_index()


def _mark_missing(table: pd.DataFrame, uncounted: Any) -> None:
    """A sum that lacks a product would be mistaken for the total, so it moves to `counted_flops`."""
    table["counted_flops"] = table[_FLOPS].sum(axis=1, min_count=1)
    table["missing_flops"] = pd.Series([missing_from(texts) for _, texts in uncounted], table.index, "string")
    table.loc[table["missing_flops"].notna(), _FLOPS] = float("nan")


def _with_code_outside_graphs(table: pd.DataFrame, rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Takes a module's FLOPs from the eager step, if its nodes lack some of them. Its rates stay."""
    if not rows:
        return table
    groups = _in_enclosing_modules(pd.DataFrame(rows)).groupby("module", sort=False)
    whole = groups[_FLOPS].sum().astype("float64")
    if not whole["bwd_flops"].any():
        whole["bwd_flops"] = table["bwd_flops"].min() * 0  # It is missing if there is no backward pass.
    _mark_missing(whole, groups["uncounted"])
    if not table.index[table["counted_flops"] > 0].isin(whole.index).all():
        whole = whole.loc[[""]]  # After a break, Dynamo may know a module by another name.
    known = table.reindex(whole.index)
    lacking = whole[whole["missing_flops"].notna() | ~(known["fwd_flops"] >= whole["fwd_flops"])]
    added = lacking.index.difference(table.index, sort=False)
    table = table.reindex(table.index.append(added)).rename_axis("module")
    table.loc[lacking.index, lacking.columns] = lacking
    counts = ["nodes", "uncounted_nodes"]
    table[counts] = table[counts].fillna(0).astype("int64")
    return table


def _in_enclosing_modules(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(module=rows["module"].fillna("").map(_enclosing)).explode("module")


def _enclosing(module: str) -> list[str]:
    """Returns the paths of the module and all its ancestors. The whole model has the empty path."""
    parts = module.split(".") if module else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def with_places(by_node: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """Adds each node's module and source line to a roll-up by node, and drops the node count."""
    places = nodes[[*_KEYS["node"], "target", "module", "file", "line"]].drop_duplicates(_KEYS["node"])
    return by_node.drop(columns="nodes").merge(places, on=_KEYS["node"])
