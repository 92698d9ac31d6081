"""Builds the table `callers`: the lines through which the step reached each node's own line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from workbench.compat.fx import graph_meta
from workbench.diagnostics.source_lines import is_machinery
from workbench.dynamo.captured import CapturedGraph
from workbench.record.schema import make_table
from workbench.split.fx_subgraph import operations


def callers_table(graphs: Iterable[CapturedGraph]) -> pd.DataFrame:
    return make_table("callers", (row for graph in graphs for row in _rows(graph)))


def _rows(graph: CapturedGraph) -> Iterator[dict[str, Any]]:
    for node in operations(graph.module):
        stack = [*graph.callers, *graph_meta.source_stack(node)[:-1]]
        for depth, frame in enumerate(frame for frame in stack if not is_machinery(frame.file)):
            yield {
                "graph": graph.id,
                "node": node.name,
                "depth": depth,
                "file": frame.file,
                "line": frame.line,
            }
