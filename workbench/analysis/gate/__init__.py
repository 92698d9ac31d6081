"""Checks whether a run is worse than an earlier one, for ``workbench check``."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from workbench import units
from workbench.analysis.gate import compile_logs, costs, new_problems, real_steps, variants
from workbench.analysis.gate.check import BAD_STATUSES, REQUIRABLE, Check, Limits
from workbench.analysis.run import AnalyzedRun
from workbench.errors import OptionError
from workbench.record.run import has_variants, is_compile_log, is_distributed, is_profiled, stored_ranks
from workbench.record.schema import OBSERVED, records


def checks(baseline: AnalyzedRun | None, run: AnalyzedRun, limits: Limits) -> list[Check]:
    """Checks `run` against `baseline` and the absolute limits. The failures come first."""
    if baseline is not None and baseline.meta["status"] != "complete":
        raise OptionError(f"The baseline {baseline.id} is incomplete, so nothing can be checked against it.")
    if baseline is not None and _kind(baseline) != _kind(run):
        raise OptionError(f"The baseline is {_kind(baseline)}, and the run is {_kind(run)}.")
    if run.meta["status"] != "complete":
        return [Check("incomplete", "failed", f"The run {run.id} is incomplete.")]
    found = [
        dataclasses.replace(check, rank_id=check.rank_id if rank_id is None else rank_id)
        for rank_id in stored_ranks(run) or [None]
        for check in _within_limits(baseline and baseline.rank(rank_id), run.rank(rank_id), limits)
    ]
    if baseline is not None and is_compile_log(run) and is_distributed(run):
        found += compile_logs.ranks_that_now_differ(baseline, run)
    if all(check.outcome == "unchecked" for check in found):
        why = " ".join(check.message for check in found)
        raise OptionError(f"Nothing in these two runs can be checked. {why}".strip())
    return sorted(found, key=lambda check: ("failed", "unchecked", "passed").index(check.outcome))


def _kind(run: AnalyzedRun) -> str:
    if has_variants(run):
        return "a tuned run" if "tune" in run.meta else "a benchmark"
    kind = (
        "a profile"
        if is_profiled(run)
        else f"a {run.meta['imported']}"
        if "imported" in run.meta
        else "an estimate"
    )
    ranks = run.meta.get("ranks", [])
    return f"{kind} of {units.ranks_named(ranks)}" if len(ranks) > 1 or is_distributed(run) else kind


def _within_limits(baseline: AnalyzedRun | None, run: AnalyzedRun, limits: Limits) -> Iterator[Check]:
    found = list(_of_one_process(baseline, run, limits)) if baseline is not None else []
    # Once the real steps have been compared, it doesn't matter that the replays have no such figure.
    compared = {check.code for check in found if check.backend == OBSERVED and check.after is not None}
    found = [c for c in found if not (c.code in compared and c.outcome == "unchecked" and c.after is None)]
    for check in found:
        if check.outcome == "unchecked" and check.code in limits.required:
            check = dataclasses.replace(
                check, outcome="failed", message=f"{check.message} This check is required."
            )
        yield check
    if limits.most_peak_bytes is not None:
        yield real_steps.within_peak(run, limits.most_peak_bytes)
    for code in (code for code in REQUIRABLE if all(check.code != code for check in found)):
        if code in limits.required and not (code == "memory" and baseline is None):
            yield Check(code, "failed", f"The runs have no {code} to compare, and this check is required.")
        elif baseline is not None and is_profiled(run) and all(check.outcome != "failed" for check in found):
            yield Check(code, "unchecked", f"The runs have no {code} to compare.")


def _of_one_process(baseline: AnalyzedRun, run: AnalyzedRun, limits: Limits) -> Iterator[Check]:
    if has_variants(run):
        yield from variants.against_baseline(baseline, run, limits)
        return
    if is_profiled(run) or is_compile_log(run):
        if run.graphs.empty and not baseline.graphs.empty:
            yield Check("graphs", "failed", "No graph is captured any more.", None, len(baseline.graphs), 0)
        yield from new_problems.new_breaks(baseline, run)
        yield from new_problems.new_recompiles(baseline, run)
    if is_compile_log(run):
        yield from compile_logs.new_failures(baseline, run)
    if is_profiled(run):
        yield from new_problems.new_statuses(baseline, run)
        yield from real_steps.against_baseline(baseline, run, limits)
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
