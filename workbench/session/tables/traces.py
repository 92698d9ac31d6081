"""Stores a profiled run's trace for each backend, and the tables that are read from it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
import pandas as pd

from workbench.analysis.operators import summarize
from workbench.analysis.steps import step_table
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.parser import parse_trace
from workbench.measure.trace_excerpts import joined
from workbench.record import schema
from workbench.record.writer import RunWriter
from workbench.session.results import Results

Trace = dict[str, Any]


def _traces(results: Results | None, real: Trace | None) -> Iterator[tuple[str, Trace]]:
    for backend in results.backends if results else ():
        assert results is not None
        outcomes = (outcomes[backend] for outcomes in results.by_fingerprint.values())
        if excerpts := {key: excerpt for outcome in outcomes for key, excerpt in outcome.excerpts.items()}:
            yield backend, joined(backend, results.partition.subgraphs, excerpts)
    if real is not None:
        yield schema.OBSERVED, real


def store_traces(results: Results | None, real: Trace | None, writer: RunWriter) -> dict[str, pd.DataFrame]:
    """Gives each backend's events. `real` is the trace of a watched job's own steps."""
    events: dict[str, pd.DataFrame] = {}
    for backend, trace in _traces(results, real):
        text = msgspec.json.encode(trace)
        with writer.new_trace() as file:
            file.write(text)
        writer.list_trace(file, backend)
        events[backend] = parse_trace(iter([text]), Damage()).events.assign(backend=backend, rank_id=0)
    if events:
        with writer.table_in_parts("events") as add:
            for rows in events.values():
                add(rows)
        for name, derive in (("ops", summarize), ("steps", step_table)):
            parts = [derive(rows).assign(backend=backend, rank_id=0) for backend, rows in events.items()]
            writer.write_table(name, schema.conform(name, pd.concat(parts, ignore_index=True)))
    return events
