"""The drawn graph on the Graphs tab. `app/drawing.js` lays it out and draws it."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import records
from workbench.views.drawing import costs, groups
from workbench.views.drawing.boxes import Graph, Value, graphs_of
from workbench.views.drawing.layout_library import dagre_script
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.pages.site import Site

_TITLE = "Nodes and edges"
_NO_EDGES = (
    "There is no drawing, because this run was stored before the workbench kept the table edges. "
    "Make the run again to get one."
)
_NO_LIBRARY = (
    "There is no drawing, because its layout comes from dagre.js in the package netron, which wasn't found. "
    "Install it with: pip install netron==9.3.8"
)


def drawing_view(site: Site, run: AnalyzedRun) -> View:
    if run.nodes.empty:
        return []
    if run.edges.empty or dagre_script() is None:
        return [blocks.heading(_TITLE), blocks.note(_NO_EDGES if run.edges.empty else _NO_LIBRARY)]
    graphs, work = graphs_of(run), costs.traced_work(run)
    backends = [name for name in run.meta["backends"] if any(key[0] == name for key in work)]
    fusing = [key[0] for key, rows in work.items() if any("," in row["nodes"] for row in rows)]

    def document(graph: Graph) -> dict[str, Any]:
        phases = ["forward"]
        if any(row["backward_calls"] for row in graph.subgraphs):
            phases.append("backward")
        return {
            **_structure(graph),
            "phases": phases,
            "allocated": {phase: costs.allocated_bytes(graph, phase) for phase in phases},
            "traced": [
                {phase: costs.times(graph, work, name, phase) for phase in phases} for name in backends
            ],
        }

    listed = [
        {
            "title": title,
            "subgraphs": [row["subgraph"] for row in graph.subgraphs],
            "address": site.link(lambda graph=graph: document(graph)),  # type: ignore[misc]
        }
        for graph, title in zip(graphs, _titles(run, graphs), strict=True)
    ]
    block = {
        "type": "drawing",
        "graphs": listed,
        "firstGraph": max(range(len(graphs)), key=lambda n: len(graphs[n].nodes)),
        "backends": backends,
        "firstBackend": backends.index(next((name for name in backends if name in fusing), backends[0]))
        if backends
        else 0,
        "library": site.link(dagre_script, "dagre"),
    }
    return [blocks.heading(_TITLE), block]


def _titles(run: AnalyzedRun, graphs: list[Graph]) -> list[str]:
    functions = {row["graph"]: row["function"] for row in records(run.graphs)}
    firsts = [graph.subgraphs[0] for graph in graphs]
    counts = collections.Counter(row["graph"] for row in firsts)
    return [
        f"{row['graph']} {functions.get(row['graph']) or row['label']}, "
        + units.counted(len(graph.nodes), "node")
        + (f", on {row['shapes']}" if counts[row["graph"]] > 1 else "")
        for row, graph in zip(firsts, graphs, strict=True)
    ]


def _structure(graph: Graph) -> dict[str, Any]:
    """Edges and weights refer to values by position, so that each distinct value is stored once."""
    values: dict[Value, int] = {}

    def number(value: Value) -> int:
        return values.setdefault(value, len(values))

    def plain(child: groups.Group | int) -> Any:
        if isinstance(child, int):
            return child
        own = {name: value for name, value in vars(child).items() if value and name != "nodes"}
        return {**own, "title": child.title, "children": list(map(plain, child.children))}

    return {
        "boxes": [{**vars(box), "weights": list(map(number, box.weights))} for box in graph.boxes],
        "edges": [[edge.source, edge.target, number(edge.value)] for edge in graph.edges],
        "values": list(map(dataclasses.asdict, values)),
        "root": plain(groups.nested(graph)),
    }
