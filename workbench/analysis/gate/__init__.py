"""Checks whether a run is worse than an earlier one, for ``workbench check``."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from workbench import units
from workbench.analysis.gate import costs, new_problems
from workbench.analysis.gate.check import BAD_STATUSES, Check, Limits
from workbench.analysis.run import AnalyzedRun
from workbench.errors import OptionError
from workbench.record.run import is_distributed, is_profiled, stored_ranks
from workbench.record.schema import records


def checks(baseline: AnalyzedRun, run: AnalyzedRun, limits: Limits) -> list[Check]:
    """Checks `run` against `baseline`, and returns the results with the failures first."""
    if baseline.meta["status"] != "complete":
        raise OptionError(f"The baseline {baseline.id} is incomplete, so nothing can be checked against it.")
    if _kind(baseline) != _kind(run):
        raise OptionError(f"The baseline is {_kind(baseline)}, and the run is {_kind(run)}.")
    if run.meta["status"] != "complete":
        return [Check("incomplete", "failed", f"The run {run.id} is incomplete.")]
    found = [
        dataclasses.replace(check, rank_id=check.rank_id if rank_id is None else rank_id)
        for rank_id in stored_ranks(run) or [None]
        for check in _of_one_process(baseline.rank(rank_id), run.rank(rank_id), limits)
    ]
    if all(check.outcome == "unchecked" for check in found):
        why = " ".join(check.message for check in found)
        raise OptionError(f"Nothing in these two runs can be checked. {why}".strip())
    return sorted(found, key=lambda check: ("failed", "unchecked", "passed").index(check.outcome))


def _kind(run: AnalyzedRun) -> str:
    kind = (
        "a profile"
        if is_profiled(run)
        else f"a {run.meta['imported']}"
        if "imported" in run.meta
        else "an estimate"
    )
    ranks = run.meta.get("ranks", [])
    return f"{kind} of {units.ranks_named(ranks)}" if len(ranks) > 1 or is_distributed(run) else kind


def _of_one_process(baseline: AnalyzedRun, run: AnalyzedRun, limits: Limits) -> Iterator[Check]:
    if is_profiled(run):
        if run.graphs.empty and not baseline.graphs.empty:
            yield Check("graphs", "failed", "No graph is captured any more.", None, len(baseline.graphs), 0)
        yield from new_problems.new_breaks(baseline, run)
        yield from new_problems.new_recompiles(baseline, run)
        yield from new_problems.new_statuses(baseline, run)
    totals = {(row["rank_id"], row["backend"]): row for row in records(run.totals)}
    for before in records(baseline.totals):
        after = totals.get((before["rank_id"], before["backend"]))
        if before["status"] != "ok" or (after and after["status"] in BAD_STATUSES):
            continue
        if after is None or after["status"] != "ok":
            found = [Check("missing", "failed", f"{before['backend']} isn't measured any more.")]
        elif after["basis"] != before["basis"]:
            why = (
                f"The baseline's time has the basis {before['basis']!r}, but this run's has "
                f"{after['basis']!r}."
            )
            found = [Check("missing", "failed", f"{why} Record both runs in the same way.")]
        else:
            found = [
                *costs.more_memory(baseline, run, before, after, limits),
                *costs.more_time(baseline, run, before, after, limits),
            ]
        rank_id = before["rank_id"] if len(run.meta.get("ranks", ())) > 1 else None
        yield from (dataclasses.replace(check, backend=before["backend"], rank_id=rank_id) for check in found)
