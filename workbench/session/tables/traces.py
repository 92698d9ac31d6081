"""Stores a profiled run's trace for each backend, and the tables that are read from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import pandas as pd

from workbench.analysis.idle import idle_table
from workbench.analysis.idle_finding import gpu_idle
from workbench.analysis.operators import on_gpu, summarize
from workbench.analysis.steps import step_table, whole_steps
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.parser import parse_trace
from workbench.measure.trace_excerpts import joined, joined_repeats
from workbench.record import schema
from workbench.record.writer import RunWriter
from workbench.session.results import Results

Trace = dict[str, Any]


def _traces(results: Results | None, real: Trace | None) -> Iterator[tuple[str, Trace, Trace | None]]:
    """Yields each backend with its trace, and with the trace of its repeats."""
    for backend in results.backends if results else ():
        assert results is not None
        outcomes = (outcomes[backend] for outcomes in results.by_fingerprint.values())
        if excerpts := {key: excerpt for outcome in outcomes for key, excerpt in outcome.excerpts.items()}:
            parts = backend, results.partition.subgraphs, excerpts
            yield backend, joined(*parts), joined_repeats(*parts)
    if real is not None:
        yield schema.OBSERVED, real, None


def _events(text: bytes, backend: str) -> pd.DataFrame:
    return parse_trace(iter([text]), Damage()).events.assign(backend=backend, rank_id=0)


def store_traces(results: Results | None, real: Trace | None, writer: RunWriter) -> dict[str, pd.DataFrame]:
    """Gives each backend's events. `real` is the trace of a watched job's own steps."""
    return write_traces(_traces(results, real), writer)


def write_traces(
    traces: Iterable[tuple[str, Trace, Trace | None]], writer: RunWriter
) -> dict[str, pd.DataFrame]:
    events: dict[str, pd.DataFrame] = {}
    repeats = []
    for backend, trace, repeated in traces:
        text = msgspec.json.encode(trace)
        with writer.new_trace() as file:
            file.write(text)
        writer.list_trace(file, backend)
        events[backend] = _events(text, backend)
        if repeated is not None:
            repeats.append(_events(msgspec.json.encode(repeated), backend))
    for name, parts in (("events", [*events.values()]), ("repeats", repeats)):
        if parts:
            with writer.table_in_parts(name) as add:
                for rows in parts:
                    add(rows)
    if events:
        for name, derive in (("ops", summarize), ("steps", step_table)):
            parts = [derive(rows).assign(backend=backend, rank_id=0) for backend, rows in events.items()]
            writer.write_table(name, schema.conform(name, pd.concat(parts, ignore_index=True)))
    return events


def store_idle(events: pd.DataFrame | None, writer: RunWriter) -> list[schema.Finding]:
    """Stores why the GPU idles in the real steps whose `events` these are, and returns the finding on it."""
    if events is None or not on_gpu(events).any():
        return []
    keys: dict[str, Any] = {"backend": schema.OBSERVED, "rank_id": 0}
    steps = schema.conform("steps", step_table(events).assign(**keys))
    idle = schema.conform("idle", idle_table(events, steps).assign(**keys))
    writer.write_table("idle", idle)
    caveat = " These steps ran under the profiler, which slows the host, so the other steps idle less."
    return [
        dataclasses.replace(finding, message=finding.message + caveat, cost_us=None)
        for finding in gpu_idle(whole_steps(steps), idle, summarize(events))
    ]
