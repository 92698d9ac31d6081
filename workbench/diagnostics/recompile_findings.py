"""Makes one finding for each function and cause of recompiles, with the fix for that cause."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from workbench import units
from workbench.diagnostics.cures import call_edits, settings
from workbench.diagnostics.cures.diagnosis import Diagnosis
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.recompiles import SIZE_CAUSES, Change, summary
from workbench.record.schema import Finding, Severity

_MOST_SHOWN = 4
_ONE_PER_MODE = "One compile for each mode is normal, such as one for training and one for evaluation."
_CURES = {
    "size-one": (
        "Sizes 0 and 1 always get their own graph, which is fine for a decoding step. "
        "If the last batch has size 1, pad it or use drop_last=True."
    ),
    "size-condition": (
        "The size is already dynamic, but the code or a kernel branches on it. Remove the condition, or pad "
        "the input so that every size takes the same branch."
    ),
    "view": "Dynamo also guards a view's base tensor. Call detach() on {}, or clone() to keep gradients.",
    "placement": "Redistribute {} to one placement before the call, or pass its to_local().",
    "dtype": "Cast {} to one dtype before the call.",
    "device": "Move {} to one device before the call.",
    "strides": "Call contiguous() on {} before the call.",
    "requires-grad": "Give {} the same requires_grad in every call, with detach() or requires_grad_().",
    "training-mode": _ONE_PER_MODE,
    "grad-mode": f"{_ONE_PER_MODE} Otherwise make every call in the same grad mode, including the warm-up.",
    "autocast": "Make every call under the same autocast, including the warm-up.",
    "global-state": "Change the setting before the first call.",
    "length": "Keep the length of {} fixed, or stack its items into one tensor.",
    "type": "Pass {} as the same type in every call.",
    "identity": "Create {} once and reuse it, because each new function or object gets its own graph.",
    "shared-wrapper": (
        "Dynamo treats all the functions that share a wrapper as one function. Compile a function or module "
        "of your own that calls them."
    ),
    "aliasing": "Pass separate tensors in every call, using clone() if necessary.",
    "backend": "Call torch.compile once, and reuse the result.",
    "other": "Keep the guarded value the same in every call. The guard's text is in run.recompiles.",
}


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
    if not more and (call.library or row.cause == "training-mode"):  # There is nothing to edit or to set.
        return finding
    found, edit = [*settings.for_recompiles(changes), *more], call_edits.edit_for(changes)
    return Diagnosis.of(finding, row.cause, more if call.library else found, edit, row.function)


def _function(change: Change) -> str:
    name = change.trace.naming.function
    name = f"{name} (in {change.row.library})" if change.row.library else name
    return f"The part of {name} after a graph break" if change.trace.is_resumed else name


def _what_changed(changes: Sequence[Change]) -> str:
    row = changes[0].row
    rows = [change.row for change in changes if change.row.argument == row.argument]
    values = list(dict.fromkeys(value for each in rows for value in (each.old, each.new) if value))
    if len(values) > _MOST_SHOWN:
        values[_MOST_SHOWN - 1 : -1] = ["…"]
    shown = (" → " if len(values) == 2 else " | ").join(values).replace("`", "'")
    cause = row.cause if all(each.cause == row.cause for each in rows) else "shape"
    return summary(cause, row.argument) + (f" (`{shown}`)" if len(values) > 1 else "")


def _cure(changes: Sequence[Change], call: CompiledCall) -> str:
    if call.library:
        return (
            f"{call.library} calls torch.compile itself, so you can't change its settings. It compiles once "
            "for each kind of input, and later calls reuse the result. To avoid compiling, make the call "
            'under torch.compiler.set_stance("force_eager"), which runs it without fusion. To make later '
            "processes start faster, keep TORCHINDUCTOR_CACHE_DIR between runs."
        )
    first = changes[0]
    cause, name = first.row.cause, f"`{first.row.argument}`" if first.row.argument else "the input"
    if cause in ("shape", "equal-sizes"):
        cure = _for_shapes(changes, name)
    elif cause == "dimensions":
        cure = _for_dimensions(changes, name)
    elif cause == "python-value":
        cure = _for_value(first, name)
    else:
        cure = _CURES[cause].format(name)
    if call.follows_break:
        return f"Fix the graph breaks first: they make Dynamo compile this separately from its caller. {cure}"
    return cure


def _for_shapes(changes: Sequence[Change], name: str) -> str:
    varying: dict[str, set[int]] = defaultdict(set)
    kinds, is_sharded, only_ones = set(), False, True
    for change in changes:
        for tensor, old, new in change.tensors():
            pairs = list(zip(old.shape, new.shape, strict=True)) if len(old.shape) == len(new.shape) else []
            if dimensions := {dimension for dimension, (was, now) in enumerate(pairs) if was != now}:
                varying[tensor.replace("`", "'")] |= dimensions
                kinds.add(new.kind)
                is_sharded |= new.placements is not None
                only_ones &= all(min(pairs[dimension]) < 2 for dimension in dimensions)
    if varying and only_ones:
        return _CURES["size-one"]
    if changes[0].trace.is_dynamic and "Parameter" not in kinds and changes[0].row.cause == "shape":
        unwrap = ", or unwrap the DTensors with to_local()" if is_sharded else ""
        return (
            "dynamic=True is set, but the code, mark_static or an uneven shard makes that size static. "
            f"Pad {name} to one shape{unwrap}."
        )
    if is_sharded:
        return (
            "If each shard can be processed on its own, unwrap the DTensors with to_local() before the call."
        )
    if "Parameter" in kinds:
        return "Dynamo keeps the sizes of parameters static, so give the function parameters of one shape."
    marks = [
        f"`torch._dynamo.mark_dynamic({tensor}, {min(found) if len(found) == 1 else sorted(found)})`"
        for tensor, found in varying.items()
        if not tensor.startswith("___stack")
    ]
    if changes[0].row.cause == "equal-sizes":
        return (
            f"Call torch._dynamo.mark_dynamic on each dimension of {name} that varies, before the first call."
        )
    if not marks or len(marks) > _MOST_SHOWN:
        return "Pad the inputs to one shape."
    return f"Call {' and '.join(marks)} before the first call."


def _for_dimensions(changes: Sequence[Change], name: str) -> str:
    if any(new.placements for change in changes for _, _, new in change.tensors()):
        return (
            f"No setting makes the number of dimensions dynamic. Flatten {name} before the call, and compile "
            "with dynamic=True. Use to_local().view(-1).detach() to get a plain tensor, or "
            "view(-1).detach() to keep the DTensor."
        )
    return (
        f"No setting makes the number of dimensions dynamic. Flatten {name} before the call, and compile "
        "with dynamic=True. Use reshape(-1).detach(), or flatten(0, -2).clone() to keep the last dimension "
        "and gradients. A plain view isn't enough, because Dynamo also guards its base tensor."
    )


def _for_value(change: Change, name: str) -> str:
    if change.row.old in ("None", "False") and "." in (change.row.argument or ""):
        return f"If the first call sets {name}, set it beforehand, or make one call before you compile."
    if change.kind() not in ("int", "float"):
        return f"Each value of {name} gets its own graph. If there are many, branch on it before the call."
    if change.row.argument is None:
        return "The number comes from a graph break, such as a call of item(). Keep it as a tensor."
    if "param_groups" in change.row.argument:
        return (
            f"Give the optimizer {name} as a tensor, as in lr=torch.tensor(0.01). "
            "Schedulers then update it in place."
        )
    if re.search(r"(idx|index)$", change.row.argument):
        return (
            f"If {name} picks a layer's entry from a list, pass the entry itself. "
            "Otherwise hold it in a tensor."
        )
    if re.search(r"(^|[._])(p|dropout|pdrop|dim|axis)$", change.row.argument):
        return f"An operator needs {name} as a constant, so it can't be a tensor. Use only a few values."
    if "." in change.row.argument:
        return f"Hold {name} in a tensor, such as a buffer, and change it in place."
    return f"Pass {name} as a tensor, with torch.tensor(...), and don't branch on it."
