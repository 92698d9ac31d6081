"""What can be shown: a run, a diff or a comparison."""

from __future__ import annotations

import dataclasses

from workbench.analysis.comparison import Comparison
from workbench.analysis.diff import Diff, sides
from workbench.record.run import Run, reopened

Subject = Run | Diff | Comparison


def with_runs_reopened(subject: Subject, kind: type[Run] = Run) -> Subject:
    if isinstance(subject, Diff):
        return Diff(*(dataclasses.replace(side, run=reopened(side.run, kind)) for side in sides(subject)))
    if isinstance(subject, Comparison):
        return Comparison([reopened(run, kind) for run in subject.runs])
    return reopened(subject, kind)


def without_keepsakes(subject: Subject) -> Subject:
    """Only a profiled run has any, so a diff of imported traces keeps the tables that it has computed."""
    if isinstance(subject, Diff) and all(side.is_imported for side in sides(subject)):
        return subject
    return with_runs_reopened(subject)
