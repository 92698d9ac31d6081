"""Finds the id of the compile that made a graph."""

from __future__ import annotations

from torch.fx import GraphModule


def compile_id_of(graph: GraphModule) -> str:
    return str(graph.meta.get("dynamo_compile_id"))
