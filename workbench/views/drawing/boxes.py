"""Turns the tables `nodes` and `edges` into the boxes and edges of each graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from workbench import units
from workbench.record.run import StoredRun
from workbench.record.schema import records

Row = dict[str, Any]
FEW_INPUTS = 6
"""Up to this many inputs, or outputs, are drawn outside all groups."""


@dataclass(frozen=True)
class Value:
    shape: str | None
    dtype: str | None
    size_bytes: float | None


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    """`source` and `target` are positions among the graph's boxes."""
    value: Value


@dataclass
class Box:
    kind: Literal["node", "input", "output"]
    name: str
    target: str | None = None
    subgraph: str | None = None
    module: str | None = None
    weights: list[Value] = field(default_factory=list)
    """Weights have no boxes, because they would outnumber the nodes. The node that reads them lists them."""


@dataclass(frozen=True)
class Graph:
    """One graph at one set of shapes."""

    subgraphs: list[Row]
    nodes: list[Row]
    boxes: list[Box]
    """A box for each of `nodes`, in the order in which they run, and then the inputs and the outputs."""
    edges: list[Edge]


def graphs_of(run: StoredRun) -> list[Graph]:
    nodes: dict[str, list[Row]] = defaultdict(list)
    edges: dict[str, list[Row]] = defaultdict(list)
    for by_subgraph, table in ((nodes, run.nodes), (edges, run.edges)):
        for row in records(table):
            by_subgraph[row["subgraph"]].append(row)
    return [
        _graph(
            subgraphs, *([row for s in subgraphs for row in rows[s["subgraph"]]] for rows in (nodes, edges))
        )
        for subgraphs in _by_shapes(records(run.subgraphs), nodes)
    ]


def _by_shapes(subgraphs: Sequence[Row], nodes: dict[str, list[Row]]) -> Iterator[list[Row]]:
    """A graph's subgraphs are listed once for each set of shapes, so a set starts where a node repeats."""
    found: list[Row] = []
    seen: set[str] = set()
    for row in subgraphs:
        if not (names := {node["node"] for node in nodes[row["subgraph"]]}):
            continue
        if found and (row["graph"] != found[0]["graph"] or names & seen):
            yield found
            found, seen = [], set()
        found.append(row)
        seen |= names
    if found:
        yield found


def _graph(subgraphs: list[Row], nodes: list[Row], rows: list[Row]) -> Graph:
    boxes = [Box("node", n["node"], n["target"], n["subgraph"], n["module"]) for n in nodes]
    position = {box.name: n for n, box in enumerate(boxes)}
    edges: list[Edge] = []
    uses_of_inputs: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row["kind"] == "node":
            edges.append(Edge(position[row["source"]], position[row["target"]], _value(row)))
        elif row["kind"] == "weight":
            boxes[position[row["target"]]].weights.append(_value(row))
        elif row["kind"] == "input":
            uses_of_inputs[row["source"]].append(row)

    # Inputs with the same users share a box. For example, one foreach operator takes every gradient.
    by_users = defaultdict(list)
    for uses in uses_of_inputs.values():
        by_users[tuple(row["target"] for row in uses)].append(uses)
    for inputs in by_users.values():
        names = [uses[0]["argument"] or uses[0]["source"] for uses in inputs]
        edges += [Edge(len(boxes), position[row["target"]], _value(row)) for uses in inputs for row in uses]
        boxes.append(Box("input", ", ".join(names) if len(names) < 3 else units.counted(len(names), "input")))
    outputs = [row for row in rows if row["kind"] == "output"]
    for together in [outputs] if 0 < len(outputs) <= FEW_INPUTS else [[row] for row in outputs]:
        edges += [Edge(position[row["source"]], len(boxes), _value(row)) for row in together]
        boxes.append(Box("output", "output"))
    return Graph(subgraphs, nodes, boxes, edges)


def _value(row: Row) -> Value:
    return Value(row["shape"], row["dtype"], row["size_bytes"])
