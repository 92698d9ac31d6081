"""Builds the table `cures`, which has a row for each setting that was considered for a finding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd

from workbench.diagnostics.cures.diagnosis import Diagnosis
from workbench.diagnostics.cures.trial import Trial
from workbench.record.schema import Finding, make_table
from workbench.record.statistics import ratio_columns


def cures_table(findings: Iterable[Finding]) -> pd.DataFrame:
    diagnoses = (finding for finding in findings if isinstance(finding, Diagnosis))
    return make_table("cures", [_row(each, trial) for each in diagnoses for trial in each.trials])


def _row(diagnosis: Diagnosis, trial: Trial) -> dict[str, Any]:
    row = {name: getattr(diagnosis, name) for name in ("code", "cause", "file", "line")}
    row.update(
        setting="; ".join(each.code for each in trial.settings), outcome=trial.outcome, error=trial.error
    )
    for when, counts in (("before", trial.before), ("after", trial.after)):
        row.update({f"{name}_{when}": count for name, count in vars(counts).items()} if counts else {})
    if trial.timing is not None:
        row.update(backend=trial.timing.backend, **ratio_columns(trial.timing.ratio))
    return row
