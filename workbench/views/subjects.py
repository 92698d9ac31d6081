"""A `Subject` is anything that the views can show: a run, a diff or a comparison of runs."""

from __future__ import annotations

import dataclasses

from workbench.analysis.comparison import ComparisonTable
from workbench.analysis.diff import DiffTables, sides
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import reopened

Subject = AnalyzedRun | DiffTables | ComparisonTable


def with_runs_reopened(subject: Subject, kind: type[AnalyzedRun] = AnalyzedRun) -> Subject:
    if isinstance(subject, DiffTables):
        return DiffTables(
            *(dataclasses.replace(side, run=reopened(side.run, kind)) for side in sides(subject))
        )
    if isinstance(subject, ComparisonTable):
        return ComparisonTable([reopened(run, kind) for run in subject.runs])
    return reopened(subject, kind)


def without_live_state(subject: Subject) -> Subject:
    """The same subject, without references to live objects such as the user's inputs.

    Only profiled runs hold such objects. A diff of imported traces is therefore returned as it is, and keeps
    the tables that it has already computed.
    """
    if isinstance(subject, DiffTables) and all(side.is_imported for side in sides(subject)):
        return subject
    return with_runs_reopened(subject)
