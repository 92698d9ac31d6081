"""The table `edges`: each use of one node's value by another, within a subgraph or across subgraphs."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from torch.fx import Node

from workbench.compat.fx import graph_meta, value_types
from workbench.record.schema import make_table
from workbench.repro.blueprint import InputRecipe
from workbench.split.partition import Partition
from workbench.split.subgraphs import Subgraph


def edges_table(partition: Partition) -> pd.DataFrame:
    return make_table("edges", (row for each in partition.subgraphs_of.values() for row in _rows(each)))


def _rows(subgraphs: Sequence[Subgraph]) -> Iterator[dict[str, Any]]:
    """`subgraphs` are those of one graph at one set of shapes."""
    owners = {node: subgraph for subgraph in subgraphs for node in subgraph.fx.nodes}
    symbols = value_types.bind_symbols(
        (graph_meta.example_value(node), recipe.layout.shape if isinstance(recipe, InputRecipe) else recipe)
        for subgraph in subgraphs
        for node, recipe in zip(subgraph.fx.inputs, subgraph.recipes, strict=False)
        if isinstance(recipe, InputRecipe | int)
    )

    def row(source: Node, target: Node, subgraph: Subgraph, kind: str) -> dict[str, Any]:
        value = graph_meta.example_value(source)
        if target.target is operator.getitem and isinstance(value, tuple | list):
            value = graph_meta.example_value(target)  # Only this part of the result is used.
        return {
            "graph": subgraph.graph,
            "subgraph": subgraph.id,
            "source": source.name,
            "target": target.name,
            **value_types.describe_value(value, symbols),
            "kind": kind,
            "source_subgraph": owners[source].id if source in owners else None,
            "argument": graph_meta.input_name(source) if source.op == "placeholder" else None,
        }

    for node, subgraph in owners.items():
        for source in node.all_input_nodes:
            if source in owners:
                yield row(source, node, subgraph, "node")
            elif source.op == "placeholder":
                yield row(source, node, subgraph, "weight" if graph_meta.is_weight(source) else "input")
        yield from (row(node, user, subgraph, "output") for user in node.users if user.op == "output")
