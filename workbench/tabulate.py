"""From what the stages produce to the rows of a run's tables."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from workbench.analysis import findings
from workbench.analysis.history import History
from workbench.analysis.statistics import ratio_columns
from workbench.analysis.totals import add_up
from workbench.compat import graph_meta
from workbench.dynamo.captured import Capture
from workbench.measure.comparison import OUT_OF_BUDGET, Measurement, Outcome
from workbench.options import Options
from workbench.record.schema import Finding, conform, make_table, records
from workbench.split.partition import Partition
from workbench.split.pieces import operations
from workbench.split.strategies import target_name
from workbench.split.subgraphs import Subgraph

Outcomes = dict[str, Outcome]
"""By backend."""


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
        "breaks": make_table("breaks", map(dataclasses.asdict, capture.breaks)),
        "recompiles": make_table("recompiles", map(dataclasses.asdict, capture.recompiles)),
        "compiles": make_table("compiles", compiles),
    }


def split_tables(partition: Partition) -> dict[str, pd.DataFrame]:
    rows = (_subgraph_row(subgraph, partition.stand_in(subgraph)) for subgraph in partition.subgraphs)
    nodes = (row for subgraph in partition.subgraphs for row in _node_rows(subgraph))
    return {"subgraphs": make_table("subgraphs", rows), "nodes": make_table("nodes", nodes)}


def _subgraph_row(subgraph: Subgraph, stand_in: Subgraph) -> dict[str, Any]:
    piece = subgraph.piece
    return {
        "graph": subgraph.graph,
        "subgraph": subgraph.id,
        "label": piece.label,
        "reason": piece.reason,
        "shapes": subgraph.shapes,
        "calls": subgraph.calls,
        "backward_calls": subgraph.backward_calls,
        "nodes": len(piece.nodes),
        "fingerprint": subgraph.fingerprint,
        "measured_as": stand_in.id,
        "ambient": str(subgraph.ambient),
        **next(filter(None, map(_source, piece.nodes)), {}),
    }


def _node_rows(subgraph: Subgraph) -> Iterable[dict[str, Any]]:
    for node in subgraph.piece.nodes:
        yield {
            "graph": subgraph.graph,
            "subgraph": subgraph.id,
            "node": node.name,
            "target": target_name(node),
            "module": graph_meta.module_path(node),
            **_source(node),
        }


def _source(node: Any) -> dict[str, Any]:
    stack = graph_meta.source_stack(node)
    return {"file": stack[-1].file, "line": stack[-1].line} if stack else {}


@dataclass(frozen=True)
class Contrast:
    """One way to run something, beside the way that it is compared `against`."""

    kind: str
    graph: str | None
    backend: str
    against: str | None
    phase: str
    subject: Measurement
    other: Measurement

    def row(self) -> dict[str, Any]:
        subject, other = self.subject, self.other
        status, error = subject.status, subject.error
        if status == "ok" and other.status != "ok":
            status, error = other.status, f"{self.against}: {other.error}"
        return {
            **{name: getattr(self, name) for name in ("kind", "graph", "backend", "against", "phase")},
            **ratio_columns(subject.ratio),
            "status": status,
            "error": error,
            "median_us": subject.median_us,
            "against_us": other.median_us,
            "peak_bytes": subject.peak_bytes,
            "against_peak_bytes": other.peak_bytes,
        }


@dataclass
class Ledger:
    """The measurements so far. Its tables always have every row; those still to come are `skipped`."""

    partition: Partition
    backends: Sequence[str]
    options: Options
    replays_graphs: bool
    """Whether the whole is the unsplit graphs, as under `capture`, and not the user's function."""
    by_fingerprint: dict[str, Outcomes] = field(default_factory=dict)
    step: Outcomes | None = None
    contrasts: list[Contrast] = field(default_factory=list)
    pending_reason: str = "the run ended before it was measured"

    def tables(
        self, earlier: Mapping[str, pd.DataFrame], noted: Sequence[Finding]
    ) -> dict[str, pd.DataFrame]:
        timings = self._timings(self.partition.subgraphs, only=self.partition.selected)
        tables = {
            "timings": timings,
            "totals": self._totals(add_up(timings, earlier["subgraphs"], self.backends)),
        }
        tables["contrasts"] = make_table("contrasts", (contrast.row() for contrast in self.contrasts))
        found = findings.derive({**earlier, **tables}, [*noted, *self._notes(tables)])
        captured = (row for row in records(earlier["compiles"]) if row["scope"] == "capture")
        compiles = make_table("compiles", [*captured, *self._compiles()])
        return {**tables, "compiles": compiles, "findings": findings_table(found)}

    def has_worked(self, graph: str, backend: str) -> bool:
        """Whether the backend was right on the whole step, or on any piece of the graph."""
        pieces = (subgraph for subgraph in self.partition.subgraphs if subgraph.graph == graph)
        measured = [self.step, *(self.by_fingerprint.get(piece.fingerprint) for piece in pieces)]
        outcomes = (outcomes[backend] for outcomes in measured if outcomes and backend in outcomes)
        return any(all(m.status == "ok" for m in outcome.phases.values()) for outcome in outcomes)

    def _compiles(self) -> Iterable[dict[str, Any]]:
        """Each compile that was measured, once: equal subgraphs share theirs."""
        yield from _compile_rows(self.step or {}, scope="step")
        replays = [("graph", replay) for replay in self.partition.unsplit if self.replays_graphs]
        replays += [("subgraph", replay) for replay in self.partition.replays.values()]
        left = dict(self.by_fingerprint)
        for scope, replay in replays:
            subgraph = replay.subgraph
            keys = {"graph": subgraph.graph, "subgraph": subgraph.id if scope == "subgraph" else None}
            yield from _compile_rows(left.pop(subgraph.fingerprint, {}), scope=scope, **keys)

    def _timings(self, subgraphs: Sequence[Subgraph], only: set[Subgraph] | None = None) -> pd.DataFrame:
        rows = []
        for subgraph in subgraphs:
            phases = ("forward", "backward") if subgraph.gradient_outputs else ("forward",)
            selected = only is None or subgraph in only
            outcomes = self.by_fingerprint.get(subgraph.fingerprint) if selected else None
            reason = (
                self.pending_reason if selected else f"its label doesn't match only={self.options.only!r}"
            )
            for backend in self.backends:
                outcome = outcomes[backend] if outcomes else Outcome.unmeasured(phases, "skipped", reason)
                for phase, measurement in outcome.phases.items():
                    keys = {
                        "graph": subgraph.graph,
                        "subgraph": subgraph.id,
                        "backend": backend,
                        "phase": phase,
                    }
                    rows.append({**keys, **self._columns(backend, measurement)})
        return make_table("timings", rows)

    def _columns(self, backend: str, measurement: Measurement) -> dict[str, Any]:
        is_baseline = backend == self.backends[0] and measurement.ratio is not None
        return {
            **vars(measurement),
            "ratio": None,
            **ratio_columns(measurement.ratio, is_baseline=is_baseline),
        }

    def _totals(self, parts: Mapping[str, dict[str, Any]]) -> pd.DataFrame:
        wholes = self._wholes()
        # One basis for all rows, or their ratios wouldn't compare. A skipped whole gives way to the parts.
        if wholes is None or (_count_skipped(wholes) > _count_skipped(parts)):
            wholes = {backend: {**part, "basis": "parts", "sum_us": None} for backend, part in parts.items()}
        rows = []
        for backend, whole in wholes.items():
            step_us = whole.pop("sum_us", None)
            row = {"backend": backend, **whole, "step_us": step_us, "parts_us": parts[backend].get("sum_us")}
            time_us = row["parts_us"] if row["basis"] == "parts" else step_us
            if self.options.items_per_step is not None and time_us is not None and row["status"] == "ok":
                row["items_per_s"] = self.options.items_per_step / time_us * 1e6
            rows.append(row)
        return make_table("totals", rows)

    def _wholes(self) -> dict[str, dict[str, Any]] | None:
        if not self.options.end_to_end:
            return None
        if self.replays_graphs:
            return self._unsplit_graphs()
        wholes = {}
        for backend in self.backends:
            outcome = (self.step or {}).get(backend)
            reason = self.pending_reason if self.partition.subgraphs else "no graph was captured"
            outcome = outcome or Outcome.unmeasured(("step",), "skipped", reason)
            columns = self._columns(backend, outcome.phases["step"])
            columns.update(basis="step", sum_us=columns.pop("median_us"), peak_bytes=outcome.total_peak_bytes)
            wholes[backend] = columns
        return wholes

    def _unsplit_graphs(self) -> dict[str, dict[str, Any]]:
        graphs = [replay.subgraph for replay in self.partition.unsplit]
        firsts = {graph.fingerprint: graph for graph in reversed(graphs)}
        described = make_table(
            "subgraphs", (_subgraph_row(graph, firsts[graph.fingerprint]) for graph in graphs)
        )
        wholes = add_up(self._timings(graphs), described, self.backends)
        alone = self.by_fingerprint.get(graphs[0].fingerprint) if graphs and not self._why_no_peak() else None
        return {
            backend: {**whole, "basis": "graphs", "peak_bytes": alone and alone[backend].total_peak_bytes}
            for backend, whole in wholes.items()
        }

    def _why_no_peak(self) -> str | None:
        graphs = [replay.subgraph for replay in self.partition.unsplit]
        if len(graphs) > 1:
            return f"There are {len(graphs)} graphs, and each is replayed alone"
        if any(graph.calls_overlap for graph in graphs):
            return "The graph runs several times before its backward pass, and is replayed once"
        return None

    def _notes(self, tables: Mapping[str, pd.DataFrame]) -> Iterable[Finding]:
        if self.replays_graphs and self.backends and self.options.memory and (why := self._why_no_peak()):
            message = f"{why}. What the calls hold together, and so the step's peak, is unknown."
            yield Finding("memory-by-graph", "info", message, "wb.profile measures the whole step.")
        if any(table["error"].fillna("").str.endswith(OUT_OF_BUDGET).any() for table in tables.values()):
            message = f"The budget of {self.options.budget_s:g} s was spent, and what remained was skipped."
            yield Finding("budget-spent", "warning", message, "Raise budget_s, or pick subgraphs with only=.")
        for outcomes in (*self.by_fingerprint.values(), self.step or {}):
            for backend, outcome in outcomes.items():
                if outcome.without_cuda_graphs:
                    message = f"{backend} ran at least one graph without CUDA graphs."
                    fix = "They need a GPU, and no inputs changed in place."
                    yield Finding("no-cuda-graphs", "warning", message, fix)
                if outcome.trace_error is not None:
                    message = (
                        f"{backend} failed in the traced pass, so it lacks ranges: {outcome.trace_error}"
                    )
                    yield Finding("trace-failed", "warning", message, "Its measurements are unaffected.")


def _compile_rows(outcomes: Outcomes, **keys: str | None) -> Iterable[dict[str, Any]]:
    for backend, outcome in outcomes.items():
        phases_s = dict(outcome.compile_phases)
        rest_s = sum(m.compile_s or 0 for m in outcome.phases.values()) - sum(phases_s.values())
        if rest_s > 0:
            phases_s["other"] = rest_s
        for phase, time_s in phases_s.items():
            yield {**keys, "backend": backend, "phase": phase, "compile_s": time_s}


def memory_table(histories: Mapping[tuple[str, str], History], device: object) -> pd.DataFrame:
    """`histories` is by backend and source."""
    parts = [h.rows().assign(backend=backend, source=source) for (backend, source), h in histories.items()]
    rows = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return conform("memory", rows.assign(device=str(device), rank_id=0))


def findings_table(found: Iterable[Finding]) -> pd.DataFrame:
    return make_table("findings", map(dataclasses.asdict, found))


def _count_skipped(rows: Mapping[str, Mapping[str, Any]]) -> int:
    return sum(row["status"] == "skipped" for row in rows.values())
