"""The table `faults`, and what a repro script needs of a fault's nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import pandas as pd
from torch.fx import Node

from workbench.bisection.excerpts import computing
from workbench.bisection.fault import Fault
from workbench.compat import compiler_config
from workbench.compat.fx import graph_meta
from workbench.diagnostics.source_lines import innermost_own
from workbench.record.schema import fault_key, make_table
from workbench.record.writer import RunWriter
from workbench.repro.blueprint import literal_settings
from workbench.session.tables.code import blueprint_of
from workbench.session.tables.graphs import node_row
from workbench.split.subgraphs import Replay

_SCRIPTS_MARGIN = 4
"""A script's inputs and gradients aren't the search's, so its error may be smaller."""


def faults_table(faults: Iterable[Fault]) -> pd.DataFrame:
    return make_table("faults", (row for fault in faults for row in fault_rows(fault)))


def fault_rows(fault: Fault) -> list[dict[str, Any]]:
    """One row for each node, or a row without a node if the search has narrowed nothing down."""
    subgraph, measurement = fault.subgraph, fault.problem.measurement
    shared = {
        **{name: getattr(measurement, name) for name in ("status", "error", "max_error", "relative_error")},
        **{
            name: getattr(fault, name) for name in ("result", "stage", "stage_detail", "compiles", "search_s")
        },
        "backend": fault.label,
        "phase": fault.problem.phase,
        "graph": subgraph and subgraph.graph,
        "subgraph": subgraph and subgraph.id,
    }
    nodes = computing(fault.excerpt.subgraph.fx.nodes) if fault.excerpt else []
    shared |= dict.fromkeys(("node", "file", "line", "caller_file", "caller_line"))
    return [shared | node_row(node) | _caller(node) for node in nodes] or [shared]


def _caller(node: Node) -> dict[str, Any]:
    """If the node's own line is a library's, the user's line that led to it."""
    stack = graph_meta.source_stack(node)
    own = innermost_own(stack)
    return {} if own is None or own == stack[-1] else {"caller_file": own.file, "caller_line": own.line}


def excerpts(faults: Iterable[Fault]) -> dict[str, Replay]:
    return {
        fault_key(fault.subgraph.id, fault.label, fault.problem.measurement.status): fault.excerpt
        for fault in faults
        if fault.subgraph is not None and fault.excerpt is not None
    }


def store_blueprint(fault: Fault, writer: RunWriter) -> None:
    for key, excerpt in excerpts([fault]).items():
        blueprint, script = blueprint_of(excerpt.subgraph), fault.backend.script
        if error := fault.problem.measurement.relative_error:
            blueprint["tolerance"] = min(blueprint["tolerance"], float(f"{error / _SCRIPTS_MARGIN:.1g}"))
        blueprint["script"] = script and dataclasses.asdict(script)
        blueprint["settings"] = literal_settings(compiler_config.set_by_the_user())
        writer.write_blueprint(key, blueprint)
