"""The time and the memory of each node of a drawn graph, and the kernels that fuse several nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.analysis.operators import on_gpu
from workbench.record.run import StoredRun
from workbench.record.schema import records
from workbench.views.drawing.boxes import Graph, Row

_MEMORY_COLUMNS = {"forward": ("fwd_out_bytes", "fwd_tmp_bytes"), "backward": ("bwd_out_bytes",)}


def traced_work(run: StoredRun) -> dict[tuple[str, str, str], list[Row]]:
    """By backend, phase and subgraph, the time of each operator and kernel that the trace ties to nodes.

    GPU time is used if there is any.
    """
    work = run.events[run.events["kind"].isin(["op", "kernel", "memcpy", "memset"])]
    work = work[on_gpu(work)] if on_gpu(work).any() else work
    keys = ["backend", "phase", "subgraph", "nodes", "name"]
    found = defaultdict(list)
    for row in records(work.groupby(keys, sort=False, observed=True)["self_us"].sum().reset_index()):
        found[row["backend"], row["phase"], row["subgraph"]].append(row)
    return dict(found)


def times(
    graph: Graph, work: Mapping[tuple[str, str, str], Sequence[Row]], backend: str, phase: str
) -> dict[str, Any]:
    """Each node's time in one call, and the fused kernels. A fused kernel's nodes share its time equally.

    A node of a subgraph that wasn't traced has no time, which is not the same as 0.
    """
    position = {node["node"]: n for n, node in enumerate(graph.nodes)}
    known = {
        row["subgraph"]
        for row in graph.subgraphs
        if (backend, phase, row["subgraph"]) in work or (phase == "backward" and not row["backward_calls"])
    }
    times_us = [0.0 for _ in graph.nodes]
    by_nodes: dict[tuple[int, ...], list[Row]] = defaultdict(list)
    for subgraph in graph.subgraphs:
        for row in work.get((backend, phase, subgraph["subgraph"]), ()):
            nodes = sorted(position[name] for name in row["nodes"].split(",") if name in position)
            by_nodes[tuple(nodes)].append(row)
            for n in nodes:
                times_us[n] += row["self_us"] / len(nodes)
    kernels = [
        {
            "name": max(rows, key=lambda row: row["self_us"])["name"],
            "nodes": members,
            "time_us": round(sum(row["self_us"] for row in rows), 3),
        }
        for members, rows in sorted(by_nodes.items())
        if len(members) > 1
    ]
    return {
        "times_us": [
            round(time_us, 3) if node["subgraph"] in known else None
            for node, time_us in zip(graph.nodes, times_us, strict=True)
        ],
        "kernels": kernels,
    }


def allocated_bytes(graph: Graph, phase: str) -> list[float | None]:
    """What each node allocates under eager: its results and saved tensors, or in backward its gradients."""
    without_backward = {row["subgraph"] for row in graph.subgraphs if not row["backward_calls"]}

    def allocated(node: Row) -> float | None:
        if phase == "backward" and node["subgraph"] in without_backward:
            return 0
        sizes = [node[column] for column in _MEMORY_COLUMNS[phase]]
        return None if None in sizes else sum(sizes)

    return list(map(allocated, graph.nodes))
