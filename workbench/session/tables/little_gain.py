"""Adds to a finished run what explains a small gain from compiling, or its cost in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from workbench.analysis.compiled_peak import compiled_peak_findings
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.speedup.explanation import explain
from workbench.analysis.speedup.slow_kernels import slow_kernel_findings
from workbench.errors import describe
from workbench.record import schema
from workbench.record.writer import RunWriter
from workbench.session.results import Results
from workbench.session.tables.breakdown import breakdown_table
from workbench.watch.step_breakdown import real_step_times
from workbench.watch.step_profiler import ProfiledSteps

_READ = ("totals", "breaks", "recompiles", "observed", "memory", "nodes")


def gain_tables(
    results: Results,
    read: Callable[[str], pd.DataFrame],
    events: Mapping[str, pd.DataFrame],
    steps: ProfiledSteps | None,
    real_trace: Mapping[str, Any] | None,
    writer: RunWriter,
) -> dict[str, pd.DataFrame]:
    """Gives `breakdown`, and `findings` with the new ones. The writer must have stored all other tables."""
    if len(results.backends) < 2:
        return {}
    tables, real = {name: read(name) for name in _READ}, None
    if steps is not None and real_trace is not None:
        real = real_step_times(steps, real_trace, schema.records(tables["observed"]))
    tables["breakdown"] = breakdown_table(results, tables, writer.meta, real)
    found = [schema.Finding(**row) for row in schema.records(read("findings").drop(columns="rank_id"))]
    found += compiled_peak_findings(tables, writer.meta)
    if "rank_id" not in writer.meta:  # One rank's times don't explain a step in which ranks wait for others.
        if explanation := explain(tables, writer.meta):
            found.append(explanation.finding())
        if any((rows["kind"] == "kernel").any() for rows in events.values()):
            found += _slow_kernels(writer)
    return {"breakdown": tables["breakdown"], "findings": schema.findings_table(schema.by_severity(found))}


def _slow_kernels(writer: RunWriter) -> list[schema.Finding]:
    """A failure here must not cost the user the run."""
    try:
        return list(slow_kernel_findings(AnalyzedRun(writer.folder)))
    except Exception as error:
        message = f"The kernels couldn't be compared with eager's operators: {describe(error)}"
        return [schema.Finding("costs-failed", "warning", message, "The measurements are unaffected.")]
