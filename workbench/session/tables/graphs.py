"""The tables that describe what was captured: graphs, breaks, recompiles, subgraphs, nodes and edges."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import pandas as pd

from workbench.compat.fx import graph_meta
from workbench.dynamo.captured import Capture
from workbench.record.schema import make_table
from workbench.session.tables.callers import callers_table
from workbench.session.tables.edges import edges_table
from workbench.split.fx_subgraph import operations
from workbench.split.partition import Partition
from workbench.split.strategies import target_name
from workbench.split.subgraphs import Subgraph


def capture_tables(capture: Capture) -> dict[str, pd.DataFrame]:
    graphs = [
        {
            "graph": graph.id,
            **dataclasses.asdict(graph.source),
            "calls": sum(use.calls for use in graph.uses),
            "nodes": len(operations(graph.module)),
        }
        for graph in capture.graphs
    ]
    compiles = (
        {
            "scope": "capture",
            "backend": frame.backend,
            "graph": frame.graph,
            **dataclasses.asdict(frame.source),
            "phase": phase,
            "compile_s": time_s,
        }
        for frame in capture.compiles
        for phase, time_s in frame.phases_s.items()
    )
    return {
        "graphs": make_table("graphs", graphs),
        "callers": callers_table(capture.graphs),
        "breaks": make_table("breaks", map(dataclasses.asdict, capture.breaks)),
        "recompiles": make_table("recompiles", map(dataclasses.asdict, capture.recompiles)),
        "compiles": make_table("compiles", compiles),
    }


def split_tables(partition: Partition) -> dict[str, pd.DataFrame]:
    rows = (subgraph_row(subgraph, partition.measured_as(subgraph)) for subgraph in partition.subgraphs)
    nodes = (row for subgraph in partition.subgraphs for row in _node_rows(subgraph))
    return {
        "subgraphs": make_table("subgraphs", rows),
        "nodes": make_table("nodes", nodes),
        "edges": edges_table(partition),
    }


def subgraph_row(subgraph: Subgraph, measured_as: Subgraph) -> dict[str, Any]:
    fx = subgraph.fx
    return {
        "graph": subgraph.graph,
        "subgraph": subgraph.id,
        "label": fx.label,
        "reason": fx.reason,
        "shapes": subgraph.shapes,
        "calls": subgraph.calls,
        "backward_calls": subgraph.backward_calls,
        "nodes": len(fx.nodes),
        "fingerprint": subgraph.fingerprint,
        "measured_as": measured_as.id,
        "ambient": str(subgraph.ambient),
        **next(filter(None, map(_source, fx.nodes)), {}),
    }


def _node_rows(subgraph: Subgraph) -> Iterable[dict[str, Any]]:
    for node in subgraph.fx.nodes:
        yield {"graph": subgraph.graph, "subgraph": subgraph.id, **node_row(node)}


def node_row(node: Any) -> dict[str, Any]:
    module = graph_meta.module_path(node)
    return {"node": node.name, "target": target_name(node), "module": module, **_source(node)}


def _source(node: Any) -> dict[str, Any]:
    stack = graph_meta.source_stack(node)
    return {"file": stack[-1].file, "line": stack[-1].line} if stack else {}
