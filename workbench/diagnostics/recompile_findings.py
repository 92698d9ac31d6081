"""Makes one finding for each function and cause of recompiles, with the fix for that cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from workbench import units
from workbench.diagnostics import recompile_cures
from workbench.diagnostics.cures import call_edits, settings
from workbench.diagnostics.cures.diagnosis import Diagnosis
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.recompiles import SIZE_CAUSES, Change, summary
from workbench.record.schema import Finding, Severity

_ACCUMULATED_LIMIT = 256
_MOST_SHOWN, _MOST_ARGUMENTS = 4, 2


@dataclass(frozen=True)
class CompiledCall:
    """The outermost call of a compiled callable in which a frame was traced."""

    number: int
    follows_break: bool
    """Whether the frame is compiled separately because of a graph break that the user can fix."""
    is_compiled: bool
    """Whether the user's backend compiled it. Otherwise Dynamo only traced it."""
    library: str | None
    """The library that called ``torch.compile``, if the user didn't."""


def findings(changes: Sequence[Change], calls: Mapping[FrameTrace, CompiledCall]) -> Iterator[Finding]:
    groups: dict[object, list[list[Change]]] = defaultdict(list)
    for chain in _chains(changes, calls):
        first = chain[0]
        if first.row.limit_hit:
            yield limit_finding(first, changes, calls)
        else:
            # A library's user has the same remedy for every kind of size change, so those share a finding.
            is_by_size = calls[first.trace].library and first.row.cause in SIZE_CAUSES
            groups[id(first.trace.code) if is_by_size else _group_key(first)].append(chain)
    for chains in groups.values():
        yield _recompile_finding(chains, calls)


def earlier(counts: Mapping[FrameTrace, int], limit: int) -> Iterator[Finding]:
    """Reports the functions that had been compiled several times before anything was recorded."""
    for trace, count in {id(t.code): (t, count) for t, count in counts.items() if count > 1}.values():
        message = f"{trace.naming.function} was compiled {count} times before this run began to record."
        if count >= limit:
            message += (
                f" It has reached the recompile limit of {limit}, so outside the workbench's replays it runs "
                "eagerly for new kinds of input."
            )
        fix = "To see why it recompiled, capture its calls starting from the first one."
        severity: Severity = "warning" if count >= limit else "info"
        yield Finding("recompiled-before", severity, message, fix, trace.source.file, trace.source.line)


def _group_key(change: Change) -> object:
    row, trace = change.row, change.trace
    return (
        id(trace.code),
        trace.naming.function if row.cause != "shared-wrapper" else None,
        row.cause,
        None if row.cause in SIZE_CAUSES else row.argument,
        change.writer is not None and change.writer.is_traced and row.cause in SIZE_CAUSES,
    )


def _chains(changes: Sequence[Change], calls: Mapping[FrameTrace, CompiledCall]) -> list[list[Change]]:
    """Groups a recompile with those that it causes after the function's graph breaks. They share one fix."""
    chains: list[list[Change]] = []
    for change in changes:
        first = chains[-1][0] if chains else None
        if (
            first is not None
            and calls[first.trace].number == calls[change.trace].number
            and (first.row.cause, first.row.limit_hit) == (change.row.cause, change.row.limit_hit)
            and (change.row.cause != "python-value" or first.row.new == change.row.new)
            and all(earlier.trace.code is not change.trace.code for earlier in chains[-1])
        ):
            chains[-1].append(change)
        else:
            chains.append([change])
    return chains


def _recompile_finding(
    chains: Sequence[Sequence[Change]], calls: Mapping[FrameTrace, CompiledCall]
) -> Finding:
    firsts = [chain[0] for chain in chains]
    first, call = firsts[0], calls[firsts[0].trace]
    times = "once" if len(firsts) == 1 else f"{len(firsts):,} times"
    event = f"recompiled {times}" if first.row.observed else f"would recompile {times} if it were compiled"
    message = f"{_function(first)} {event}, because {_what_changed(firsts)}."
    if followers := sum(len(chain) - 1 for chain in chains):
        verb = "led" if first.row.observed else "would lead"
        message += f" That {verb} to {units.counted(followers, 'more recompile')} after its graph breaks."
    lost_s = sum(change.row.compile_s or 0 for chain in chains for change in chain)
    message += f" Compile time lost: {units.seconds(lost_s)}" + (
        "." if call.is_compiled else ", in Dynamo alone."
    )
    severity: Severity = "info" if len(firsts) == 1 else "warning"
    place, cost_s = (first.row.file, first.row.line), (lost_s or None) if first.row.observed else None
    finding = Finding("recompile", severity, message, _cure(firsts, call), *place, cost_once_s=cost_s)
    return _with_cures(finding, firsts, call)


def limit_finding(
    hit: Change, changes: Sequence[Change], calls: Mapping[FrameTrace, CompiledCall]
) -> Finding:
    trace, row = hit.trace, hit.row
    same = [change for change in changes if _group_key(change) == _group_key(hit)]
    event = f"Dynamo's recompile limit after {units.counted(hit.compiles, 'compile')}"
    event = f"reached {event}" if row.observed else f"would reach {event} if it were compiled"
    message = f"{_function(hit)} {event}, because {_what_changed(same)}. "
    needed = hit.compiles + 1
    if trace.raised:
        message += "This raises an error under fullgraph=True or fail_on_recompile_limit_hit."
    elif row.eager_calls is None:
        message += "From then on, it ran eagerly for every new kind of input."
    else:
        verb = "ran" if row.observed else "would run"
        message += f"{row.eager_calls:,} of its calls {verb} eagerly and are in no graph."
        needed = hit.compiles + len(trace.eager_variants)
    severity: Severity = "error" if trace.raised else "warning"
    finding = Finding("recompile-limit", severity, message, _cure(same, calls[trace]), row.file, row.line)
    higher = settings.for_limit(needed, is_enough=not trace.raised and row.eager_calls is not None)
    return _with_cures(finding, same, calls[trace], higher)


def _with_cures(
    finding: Finding, changes: Sequence[Change], call: CompiledCall, *more: settings.Settings
) -> Finding:
    row = changes[0].row
    if not more and (call.library or recompile_cures.why_normal(changes)):  # There is nothing to edit or set.
        return finding
    found, edit = [*settings.for_recompiles(changes), *more], call_edits.edit_for(changes)
    return Diagnosis.of(finding, row.cause, more if call.library else found, edit, row.function)


def _function(change: Change) -> str:
    name = change.trace.naming.function
    name = f"{name} (in {change.row.library})" if change.row.library else name
    return f"The part of {name} after a graph break" if change.trace.is_resumed else name


def _what_changed(changes: Sequence[Change]) -> str:
    by_argument: dict[str | None, list[Change]] = defaultdict(list)
    for change in changes:
        by_argument[change.row.argument].append(change)
    clauses = [_how_it_changed(same) for same in by_argument.values()]
    text = ", and because ".join(clauses[:_MOST_ARGUMENTS])
    if clauses[_MOST_ARGUMENTS:]:
        text += f", and likewise for {len(clauses) - _MOST_ARGUMENTS} more"
    return text + _who_changed_it(changes[0])


def _how_it_changed(changes: Sequence[Change]) -> str:
    rows = [change.row for change in changes]
    values = list(dict.fromkeys(value for each in rows for value in (each.old, each.new) if value))
    if len(values) > _MOST_SHOWN:
        values[_MOST_SHOWN - 1 : -1] = ["…"]
    shown = (" → " if len(values) == 2 else " | ").join(values).replace("`", "'")
    cause = rows[0].cause if all(each.cause == rows[0].cause for each in rows) else "shape"
    return summary(cause, rows[0].argument, changes[0].subject) + (f" (`{shown}`)" if len(values) > 1 else "")


def _who_changed_it(change: Change) -> str:
    """Names and places go between backticks, by which a report without source finds them."""
    writer = change.writer
    if change.row.cause == "other" and change.row.guard:
        return f". Torch's own text is `{change.row.guard.replace('`', chr(39))}`"
    if change.is_of_another_object and change.row.cause in ("python-value", "shape", "length", "type"):
        return ". The calls were on different objects, which share the function's compiled code"
    if writer is None:
        return ""
    if writer.scheduler:
        return f". The scheduler `{writer}` sets it at each of its steps"
    if writer.is_traced:
        return f". The compiled code changes it itself, at `{writer}`"
    return f". It is {'a global, ' if (change.subject or '').startswith('G[') else ''}assigned at `{writer}`"


def _cure(changes: Sequence[Change], call: CompiledCall) -> str:
    if call.library:
        return (
            f"{call.library} calls torch.compile itself, so you can't change its settings. It compiles once "
            "for each kind of input, and later calls reuse the result. To avoid compiling, make the call "
            'under torch.compiler.set_stance("force_eager"), which runs it without fusion. To make later '
            "processes start faster, keep TORCHINDUCTOR_CACHE_DIR between runs."
        )
    cure = recompile_cures.cure(changes)
    if call.follows_break:
        return f"Fix the graph breaks first: they make Dynamo compile this separately from its caller. {cure}"
    return cure
