"""Turns traced frames into the breaks, recompiles, compile times and findings of a capture.

After a job, there are two sources. The job's own compiles say what happened. The replays of its samples count
and time the breaks, and show what would happen to the modules that the job doesn't compile.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from workbench.compat.dynamo import tracing
from workbench.diagnostics import compile_errors, graph_breaks, recompile_findings, recompiles, source_lines
from workbench.diagnostics.break_causes import CAUSES, OTHER
from workbench.diagnostics.cures.diagnosis import Diagnosis
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.graph_breaks import BreakTimes, GraphBreak
from workbench.diagnostics.recompiles import Change
from workbench.dynamo.captured import Capture, CapturedGraph, Compiles, FrameCompile
from workbench.record.schema import Finding


@dataclass(frozen=True)
class Traced:
    """What the workbench's own calls under Dynamo have shown."""

    compiles: Compiles = dataclasses.field(default_factory=Compiles)
    runs: Mapping[FrameTrace, int] = dataclasses.field(default_factory=dict)
    graph_ids: Mapping[FrameTrace, str] = dataclasses.field(default_factory=dict)
    break_times: Sequence[BreakTimes] = ()
    period: str = ""
    """What each of `break_times` covers, as in "per step"."""


def report(graphs: list[CapturedGraph], traced: Traced, job: Compiles | None = None) -> Capture:
    own = traced.compiles
    breaks = graph_breaks.rows(own.traces, traced.runs, traced.break_times)
    changes = list(recompiles.changes(own.traces, traced.runs, own.phases_s))
    failed, frames = own.traces, _frame_compiles(own, traced.graph_ids, with_backends=False)
    earlier = {trace: trace.earlier_compiles for trace in own.traces}
    hypothetical: list[GraphBreak] = []
    if job is not None:
        real = {_place(row): row for row in _breaks_of(job)}
        compiled = graph_breaks.rows([trace for trace in own.traces if trace.is_users], traced.runs, ())
        hypothetical = [row for row in breaks if _place(row) not in {*real, *map(_place, compiled)}]
        breaks += [row for place, row in real.items() if place not in set(map(_place, breaks))]
        changes = [*_real_changes(job, traced), *(change for change in changes if not change.trace.is_users)]
        codes = {id(trace.code) for trace in job.calls}
        only_replayed = [trace for trace in own.traces if not (trace.is_users and id(trace.code) in codes)]
        failed = [*job.calls, *only_replayed]
        frames = _frame_compiles(job, _graph_ids(job, traced), with_backends=True) | {
            trace: frames[trace] for trace in only_replayed if trace in frames
        }
        earlier = _before_the_window(job, earlier)
    calls = own.calls | (job.calls if job else {})
    if all(CAUSES.get(row.cause, OTHER).is_expected for row in breaks):
        calls = {trace: dataclasses.replace(call, follows_break=False) for trace, call in calls.items()}
    findings = [
        *(compile_errors.finding_of(trace) for trace in failed if trace.failure and not trace.limit_hit),
        *recompile_findings.findings(changes, calls),
        *recompile_findings.earlier(earlier, tracing.recompile_limit()),
        *graph_breaks.findings(breaks, traced.period, hypothetical),
    ]
    configs = [trace.config for trace in (*own.traces, *(job.calls if job else ()))]
    findings = [
        each.without_settings_in(configs) if isinstance(each, Diagnosis) else each for each in findings
    ]
    rows, replayed = [change.row for change in changes], report(graphs, traced) if job else None
    return Capture(graphs, breaks, rows, findings, list(frames.values()), replayed)


def explain(error: BaseException, traced: Traced, job: Compiles | None = None) -> None:
    """If `error` came from Dynamo's work on the last frame, adds the user's line and the fix to it."""
    for trace in (job or traced.compiles).traces[-1:]:
        if trace.failure is not None and trace.raised and trace.failure.exception_id == id(error):
            found: list[Finding] = [compile_errors.finding_of(trace)]
            if trace.limit_hit:
                found = [each for each in report([], traced, job).findings if each.code == "recompile-limit"]
            if found:
                compile_errors.annotate(error, found[-1])


def _place(row: GraphBreak) -> tuple[object, ...]:
    return row.file, row.line, row.cause


def _breaks_of(job: Compiles) -> list[GraphBreak]:
    rows = graph_breaks.rows(list(job.calls), dict.fromkeys(job.calls, 1), ())
    return [dataclasses.replace(row, hits=None) for row in rows]


def _real_changes(job: Compiles, traced: Traced) -> Iterator[Change]:
    """Dynamo doesn't report the calls that run eagerly after the limit, so a replay must count them."""
    limits = {id(t.code): t for t in traced.compiles.traces if t.is_users and t.limit_hit}
    runs = {}
    for trace in job.calls:
        if trace.limit_hit and (replayed := limits.get(id(trace.code))) is not None:
            runs[trace], trace.eager_variants = traced.runs[replayed], replayed.eager_variants
    return (
        change for change in recompiles.changes(job.traces, runs, job.phases_s) if change.trace in job.calls
    )


def _by_function(traces: Sequence[FrameTrace]) -> dict[int, list[FrameTrace]]:
    groups = defaultdict(list)
    for trace in traces:
        if trace.is_users and trace.compiled_code is not None:
            groups[id(trace.code)].append(trace)
    return groups


def _graph_ids(job: Compiles, traced: Traced) -> dict[FrameTrace, str]:
    """A real compile gets the id of a replay's graph, if the replays compiled its function just as often."""
    replayed = _by_function(traced.compiles.traces)
    return {
        real: traced.graph_ids[again]
        for code, reals in _by_function(list(job.calls)).items()
        if len(reals) == len(replayed.get(code, ()))
        for real, again in zip(reals, replayed[code], strict=True)
        if again in traced.graph_ids
    }


def _before_the_window(job: Compiles, cached: Mapping[FrameTrace, int]) -> dict[FrameTrace, int]:
    """`cached` counts the entries in the user's cache after the job, so it includes the later compiles."""
    groups = _by_function([trace for trace in job.traces if trace.wrapped_id is None])
    since = Counter(code for code, group in groups.items() for t in group if t in job.calls or t in job.later)
    counts = {group[-1]: len(group) - since[code] for code, group in groups.items()}
    return counts | {trace: count - since[id(trace.code)] for trace, count in cached.items()}


def _frame_compiles(
    compiles: Compiles, graph_ids: Mapping[FrameTrace, str], *, with_backends: bool
) -> dict[FrameTrace, FrameCompile]:
    found = {}
    for trace in (trace for trace in compiles.traces if trace in compiles.calls and not trace.limit_hit):
        # For one of torch's own frames, the line that called it is more useful.
        where = source_lines.innermost([*trace.callers, trace.source]) or trace.source
        source, backend = dataclasses.replace(where, function=trace.naming.function), trace.backend
        phases_s = compiles.phases_s[trace]
        found[trace] = FrameCompile(
            source, graph_ids.get(trace), backend if with_backends else None, phases_s
        )
    return found
