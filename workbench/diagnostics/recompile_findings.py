"""One finding for each function and cause of recompiles, with the cure that fits the cause."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from workbench import units
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.recompiles import SIZE_CAUSES, Change, summary
from workbench.record.schema import Finding, Severity

_ACCUMULATED_LIMIT = 256
_MOST_SHOWN = 4
_ONE_EACH = "One compile for each is normal, as for training and evaluation."
_CURES = {
    "size-one": (
        "Sizes 0 and 1 always get a graph of their own, which suits a decoding step. "
        "Pad a last batch of one, or use drop_last=True."
    ),
    "size-condition": (
        "The size is dynamic already, but the code or a kernel depends on it. Remove the condition, or pad "
        "so that every size falls on one side of it."
    ),
    "view": "Dynamo also guards the tensor behind a view. Call detach() on {}, or clone() to keep gradients.",
    "placement": "Redistribute {} to one placement before the call, or pass its to_local().",
    "dtype": "Cast {} to one dtype before the call.",
    "device": "Move {} to one device before the call.",
    "strides": "Call contiguous() on {} before the call.",
    "requires-grad": "Give {} the same requires_grad in every call, with detach() or requires_grad_().",
    "training-mode": _ONE_EACH,
    "grad-mode": f"{_ONE_EACH} Otherwise make every call in the same grad mode, the warm-up too.",
    "autocast": "Make every call under the same autocast, the warm-up too.",
    "global-state": "Change the setting before the first call.",
    "length": "Keep the length of {} fixed, or stack its items into one tensor.",
    "type": "Pass {} as the same type in every call.",
    "identity": "Create {} once and reuse it: each function or object there gets its own graph.",
    "shared-wrapper": (
        "Dynamo counts all that one wrapper serves as one function. Compile a function or module of your own "
        "that calls them."
    ),
    "aliasing": "Pass separate tensors in every call, with clone() if need be.",
    "backend": "Call torch.compile once, and keep the result.",
    "other": "Keep what the guard names the same in every call. Its text is in run.recompiles.",
}


@dataclass(frozen=True)
class CompiledCall:
    """The outermost call of a compiled callable in which a frame was traced."""

    number: int
    follows_break: bool
    """Whether the frame is compiled by itself because of a break, and one that the user can mend."""
    is_compiled: bool
    """Whether the user's backend compiled it, and not Dynamo alone."""
    library: str | None
    """The library that called ``torch.compile``, if the user didn't."""


def findings(changes: Sequence[Change], calls: Mapping[FrameTrace, CompiledCall]) -> Iterator[Finding]:
    groups: dict[object, list[list[Change]]] = defaultdict(list)
    for chain in _chains(changes, calls):
        first = chain[0]
        if first.row.limit_hit:
            yield limit_finding(first, changes, calls)
        else:
            # All that a library's user can do is the same for any change of sizes.
            is_by_size = calls[first.trace].library and first.row.cause in SIZE_CAUSES
            groups[id(first.trace.code) if is_by_size else _topic(first)].append(chain)
    for chains in groups.values():
        yield _recompile_finding(chains, calls)


def earlier(traces: Sequence[FrameTrace], limit: int) -> Iterator[Finding]:
    """Capture compiles afresh, and so would hide what had become of warm code."""
    for trace in {id(trace.code): trace for trace in traces if trace.earlier_compiles > 1}.values():
        count, source = trace.earlier_compiles, trace.source
        message = (
            f"{trace.naming.function} had been compiled {count} times before this run, which starts afresh."
        )
        if count >= limit:
            message += f" At the limit of {limit}, new kinds of input run eagerly outside the workbench."
        fix = "To see why, capture the calls that led there, from the first."
        severity: Severity = "warning" if count >= limit else "info"
        yield Finding("recompiled-before", severity, message, fix, source.file, source.line)


def _topic(change: Change) -> object:
    row, trace = change.row, change.trace
    return (
        id(trace.code),
        trace.naming.function if row.cause != "shared-wrapper" else None,
        row.cause,
        None if row.cause in SIZE_CAUSES else row.argument,
    )


def _chains(changes: Sequence[Change], calls: Mapping[FrameTrace, CompiledCall]) -> list[list[Change]]:
    """A new input recompiles the frames after each break too. They go with the first, and share its cure."""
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
    message = f"{_function(first)} recompiled {times}, because {_what_changed(firsts)}."
    if followers := sum(len(chain) - 1 for chain in chains):
        message += f" That led to {units.counted(followers, 'more recompile')} past its graph breaks."
    lost = units.seconds(sum(change.row.compile_s or 0 for chain in chains for change in chain))
    message += f" Compile time lost: {lost}" + ("." if call.is_compiled else ", in Dynamo alone.")
    severity: Severity = "info" if len(firsts) == 1 else "warning"
    return Finding("recompile", severity, message, _cure(firsts, call), first.row.file, first.row.line)


def limit_finding(
    hit: Change, changes: Sequence[Change], calls: Mapping[FrameTrace, CompiledCall]
) -> Finding:
    trace, row = hit.trace, hit.row
    same = [change for change in changes if _topic(change) == _topic(hit)]
    message = (
        f"{_function(hit)} reached Dynamo's recompile limit after {units.counted(hit.compiles, 'compile')}"
    )
    message += f", because {_what_changed(same)}. "
    if trace.raised:
        message += "That is an error under fullgraph=True or fail_on_recompile_limit_hit."
        needed, enough = hit.compiles + 1, "or more: the calls after this one weren't seen"
    else:
        message += f"{row.eager_calls:,} of its calls ran eagerly and are in no graph."
        needed, enough = hit.compiles + len(trace.eager_variants), "for the calls seen here"
    settings = ["recompile_limit"] + ["accumulated_recompile_limit"] * (needed > _ACCUMULATED_LIMIT)
    higher = " and ".join(f"torch._dynamo.config.{setting} = {needed}" for setting in settings)
    fix = f"{_cure(same, calls[trace])} Or allow more compiles: {higher} {enough}."
    return Finding(
        "recompile-limit", "error" if trace.raised else "warning", message, fix, row.file, row.line
    )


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
            f"{call.library} calls torch.compile itself, so the settings aren't yours. Each variant is "
            "compiled once, and later calls reuse it. To compile nothing, make the call under "
            'torch.compiler.set_stance("force_eager"), which runs it unfused. To shorten later starts, keep '
            "TORCHINDUCTOR_CACHE_DIR between runs."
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
        return f"Mend the graph breaks first: they are why this is compiled apart from its caller. {cure}"
    return cure


def _for_shapes(changes: Sequence[Change], name: str) -> str:
    varying: dict[str, set[int]] = defaultdict(set)
    kinds, is_sharded, only_ones = set(), False, True
    for change in changes:
        for tensor, old, new in change.tensors():
            pairs = list(zip(old.shape, new.shape, strict=True)) if len(old.shape) == len(new.shape) else []
            if dimensions := {dimension for dimension, (was, now) in enumerate(pairs) if was != now}:
                varying[tensor] |= dimensions
                kinds.add(new.kind)
                is_sharded |= new.placements is not None
                only_ones &= all(min(pairs[dimension]) < 2 for dimension in dimensions)
    if varying and only_ones:
        return _CURES["size-one"]
    if changes[0].trace.is_dynamic and "Parameter" not in kinds and changes[0].row.cause == "shape":
        unwrap = ", or unwrap the DTensors with to_local()" * is_sharded
        return (
            "dynamic=True is set, but the code, mark_static or an uneven shard fixes that size. "
            f"Pad {name} to one shape{unwrap}."
        )
    if is_sharded:
        return (
            "Compile with dynamic=True. Where each shard can be worked on alone, you can also unwrap the "
            "DTensors with to_local() before the call."
        )
    if "Parameter" in kinds:
        return (
            "The sizes of parameters stay fixed even under dynamic=True. Compile with it, and also set "
            "torch._dynamo.config.force_parameter_static_shapes = False."
        )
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
        return "Compile with dynamic=True, or pad the inputs to one shape."
    return f"Compile with dynamic=True, or call {' and '.join(marks)} before the first call."


def _for_dimensions(changes: Sequence[Change], name: str) -> str:
    if any(new.placements for change in changes for _, _, new in change.tensors()):
        return (
            f"No setting makes that dynamic. Unwrap and flatten {name} before the call, with "
            "to_local().view(-1).detach(), or keep the DTensor with view(-1).detach(), "
            "and compile with dynamic=True."
        )
    return (
        f"No setting makes that dynamic. Flatten {name} before the call, and compile with dynamic=True. "
        "Use reshape(-1).detach(), or flatten(0, -2).clone() to keep the last dimension and gradients: "
        "Dynamo would still guard the tensor behind a bare view."
    )


def _for_value(change: Change, name: str) -> str:
    if change.row.old in ("None", "False") and "." in (change.row.argument or ""):
        return f"If the first call sets {name}, set it beforehand, or make one call before you compile."
    if change.kind() not in ("int", "float"):
        return f"Each value of {name} gets its own graph. If there are many, branch on it before the call."
    if change.row.argument is None:
        return "The number comes out of a graph break, as from item(). Keep it as a tensor."
    if "param_groups" in change.row.argument:
        return (
            f"Give the optimizer {name} as a tensor, as in lr=torch.tensor(0.01). Schedulers then fill it in."
        )
    if re.search(r"(idx|index)$", change.row.argument):
        return (
            f"If {name} picks a layer's entry from a list, pass the entry itself. Else hold it in a tensor."
        )
    if re.search(r"(^|[._])(p|dropout|pdrop|dim|axis)$", change.row.argument):
        return f"An operator needs {name} as a constant, and takes no tensor for it. Keep to a few values."
    if "." in change.row.argument:
        return f"Hold {name} in a tensor, such as a buffer, and change it in place."
    may_be_dynamic = change.kind() == "int" and not change.trace.is_dynamic
    as_size = " If it is a size or an index, compile with dynamic=True." * may_be_dynamic
    return f"Pass {name} as a tensor, with torch.tensor(...), and don't branch on it.{as_size}"
