"""The tables of measured times: `timings`, `totals` and `contrasts`. Rows still to come are `skipped`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from workbench.analysis.totals import add_up
from workbench.measure.outcome import Measurement, Outcome, Outcomes
from workbench.record.schema import make_table
from workbench.record.statistics import ratio_columns, spread
from workbench.session.results import NOT_REACHED, Contrast, Results
from workbench.session.tables.graphs import subgraph_row
from workbench.split.subgraphs import Subgraph

Row = dict[str, Any]


def timings_table(results: Results) -> pd.DataFrame:
    return make_table("timings", timing_rows(results, results.partition.subgraphs))


def timing_rows(results: Results, subgraphs: Iterable[Subgraph], *, are_unsplit: bool = False) -> list[Row]:
    rows = []
    for subgraph in subgraphs:
        phases = ("forward", "backward") if subgraph.gradient_outputs else ("forward",)
        if are_unsplit or subgraph in results.partition.selected:
            outcomes, reason = results.by_fingerprint.get(subgraph.fingerprint), results.pending_reason
        else:
            outcomes, reason = None, f"its label doesn't match only={results.options.only!r}"
        for backend in results.backends:
            outcome = outcomes[backend] if outcomes else Outcome.unmeasured(phases, "skipped", reason)
            own = results.checked.get(subgraph, {}).get(backend)
            for phase, measurement in outcome.phases.items():
                if outcomes and own is not outcome:
                    measurement = _with_own_check(measurement, own.phases[phase] if own else None)
                keys = {"graph": subgraph.graph, "subgraph": subgraph.id, "backend": backend, "phase": phase}
                spread_us = spread(outcome.rounds_us.get(phase, ()))
                rows.append({**keys, **_columns(results, backend, measurement), "spread_us": spread_us})
    return rows


def _with_own_check(shared: Measurement, own: Measurement | None) -> Measurement:
    """Equal subgraphs share their times, but each has the status and the errors of its own check."""
    if shared.check in (None, "reference"):
        return shared
    if own is None or own.status == "skipped":
        return dataclasses.replace(shared, check="unchecked", max_error=None, relative_error=None)
    checked = {name: getattr(own, name) for name in ("status", "error", "max_error", "relative_error")}
    ratio = shared.ratio if own.status == "ok" else None
    return dataclasses.replace(shared, **checked, check=own.check or "unchecked", ratio=ratio)


def _columns(results: Results, backend: str, measurement: Measurement) -> Row:
    is_baseline = backend == results.backends[0] and measurement.ratio is not None
    return {**vars(measurement), "ratio": None, **ratio_columns(measurement.ratio, is_baseline=is_baseline)}


def totals_table(results: Results, timings: pd.DataFrame, subgraphs: pd.DataFrame) -> pd.DataFrame:
    parts, wholes = add_up(timings, subgraphs, results.backends), _wholes(results)
    # All rows need one basis, or their ratios wouldn't compare. If the whole was skipped, the parts serve.
    if wholes is None or (_count_skipped(wholes) > _count_skipped(parts)):
        wholes = {backend: {**part, "basis": "parts", "sum_us": None} for backend, part in parts.items()}
    rows, items_per_step = [], results.options.items_per_step
    for backend, whole in wholes.items():
        step_us = whole.pop("sum_us", None)
        row = {"backend": backend, **whole, "step_us": step_us, "parts_us": parts[backend].get("sum_us")}
        time_us = row["parts_us"] if row["basis"] == "parts" else step_us
        if items_per_step is not None and time_us is not None and row["status"] == "ok":
            row["items_per_s"] = items_per_step / time_us * 1e6
        if (
            backend == results.backends[0]
            and results.rough_step_us
            and results.step is None
            and results.pending_reason == NOT_REACHED
        ):
            row["step_us"] = results.rough_step_us
        # This table isn't stored after every comparison, so the subgraph that it names may have been reached.
        if (row.get("error") or "").endswith(NOT_REACHED):
            row["error"] = NOT_REACHED
        rows.append(row)
    return make_table("totals", rows)


def outcome_rows(results: Results, outcomes: Outcomes) -> list[Row]:
    """The columns of `timings` for one comparison."""
    return [
        {"backend": backend, "phase": phase, **_columns(results, backend, measurement)}
        for backend, outcome in outcomes.items()
        for phase, measurement in outcome.phases.items()
    ]


def _wholes(results: Results) -> dict[str, Row] | None:
    if not results.options.end_to_end:
        return None
    if results.replays_graphs:
        return _unsplit_graphs(results)
    wholes = {}
    reason = results.pending_reason if results.partition.subgraphs else "no graph was captured"
    for backend in results.backends:
        outcome = (results.step or {}).get(backend) or Outcome.unmeasured(("step",), "skipped", reason)
        columns = _columns(results, backend, outcome.phases["step"])
        columns.update(basis="step", sum_us=columns.pop("median_us"), peak_bytes=outcome.total_peak_bytes)
        wholes[backend] = {**columns, "precision": outcome.precision}
    return wholes


def _unsplit_graphs(results: Results) -> dict[str, Row]:
    graphs = [replay.subgraph for replay in results.partition.unsplit]
    firsts = {graph.fingerprint: graph for graph in reversed(graphs)}
    described = make_table("subgraphs", (subgraph_row(graph, firsts[graph.fingerprint]) for graph in graphs))
    timings = make_table("timings", timing_rows(results, graphs, are_unsplit=True))
    alone = (
        results.by_fingerprint.get(graphs[0].fingerprint) if graphs and not results.why_no_peak() else None
    )
    return {
        backend: {**whole, "basis": "graphs", "peak_bytes": alone and alone[backend].total_peak_bytes}
        for backend, whole in add_up(timings, described, results.backends).items()
    }


def _count_skipped(rows: Mapping[str, Row]) -> int:
    return sum(row["status"] == "skipped" for row in rows.values())


def contrast_row(contrast: Contrast) -> Row:
    subject, other = contrast.subject, contrast.other
    status, error = subject.status, subject.error
    if status == "ok" and other.status != "ok":
        status, error = other.status, f"{contrast.against}: {other.error}"
    return {
        **{name: getattr(contrast, name) for name in ("kind", "graph", "backend", "against", "phase")},
        **ratio_columns(subject.ratio),
        "status": status,
        "error": error,
        "median_us": subject.median_us,
        "against_us": other.median_us,
        "peak_bytes": subject.peak_bytes,
        "against_peak_bytes": other.peak_bytes,
    }
