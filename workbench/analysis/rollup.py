"""Adds up the costs of nodes by module or subgraph, and compares the rates with the machine's limits."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd

from workbench.errors import unknown_name

_KEYS = {"node": ["subgraph", "node"], "subgraph": ["subgraph"], "module": ["module"]}
_BY_CALL = ("flops", "us", "moved_bytes", "masked_flops")
_HELD = ["fwd_in_bytes", "fwd_tmp_bytes", "fwd_out_bytes", "bwd_out_bytes"]


def rollup(
    nodes: pd.DataFrame, subgraphs: pd.DataFrame, limits: Mapping[str, float], by: str
) -> pd.DataFrame:
    if by not in _KEYS:
        raise unknown_name("grouping", by, _KEYS)
    nodes, counts = nodes.copy(), subgraphs.set_index("subgraph")
    for phase, column in (("fwd", "calls"), ("bwd", "backward_calls")):
        for name in _BY_CALL:
            nodes[f"{phase}_{name}"] *= nodes["subgraph"].map(counts[column]).astype("float64")
    if by == "module":
        nodes = nodes.assign(module=nodes["module"].fillna("").map(_enclosing)).explode("module")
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
    flops = ["fwd_flops", "bwd_flops"]
    table.loc[(table[flops].sum(axis=1) == 0) & (table["uncounted_nodes"] > 0), flops] = float("nan")
    time_s = table[times].sum(axis=1, min_count=1).where(lambda time_us: time_us > 0) / 1e6
    done = {
        "flops": table[flops].sum(axis=1, min_count=1)
        - table[["fwd_masked_flops", "bwd_masked_flops"]].sum(axis=1),
        "bytes": table[["fwd_moved_bytes", "bwd_moved_bytes"]].sum(axis=1, min_count=1),
    }
    for name, amount in done.items():
        table[f"{name}_per_s"] = amount / time_s
        table[f"{name}_share"] = table[f"{name}_per_s"] / limits.get(f"{name}_per_s", float("nan"))
    return table.reset_index()


def _enclosing(module: str) -> list[str]:
    """Returns the paths of the module and all its ancestors. The whole model has the empty path."""
    parts = module.split(".") if module else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def with_places(by_node: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """Adds each node's module and source line to a roll-up by node, and drops the node count."""
    places = nodes[[*_KEYS["node"], "target", "module", "file", "line"]].drop_duplicates(_KEYS["node"])
    return by_node.drop(columns="nodes").merge(places, on=_KEYS["node"])
