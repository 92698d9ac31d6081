"""Chooses the advice for a group of recompiles, from what changed, who changed it and how it is used."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType

from workbench.diagnostics import source_usage
from workbench.diagnostics.recompiles import Change, has_size_gone_to_or_from_one
from workbench.diagnostics.values import TensorValue

_MOST_SHOWN = 4
_ONE_PER_MODE = "One compile for each mode is normal, such as one for training and one for evaluation."
_ONE_PER_PHASE = "In generation, one compile for the prompt and one for the tokens after it is normal."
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
    "grad-mode": f"{_ONE_PER_MODE} Otherwise make every call in the same grad mode, including the warm-up.",
    "autocast": "Make every call under the same autocast, including the warm-up.",
    "global-state": "Change the setting before the first call.",
    "length": "Keep the length of {} fixed, or stack its items into one tensor.",
    "attribute": "Set {} before the first call, as in __init__, to the kind of value that it keeps.",
    "hooks": "Register the hooks before the first call, and leave them in place.",
    "missing-gradient": (
        "Give every parameter a gradient in every step: start with zeros, and call "
        "zero_grad(set_to_none=False). Momentum and weight decay then also change unused parameters."
    ),
    "dynamic-marks": "Mark the tensor in the first call already.",
    "type": "Pass {} as the same type in every call.",
    "identity": "Create {} once and reuse it, because each new function or object gets its own graph.",
    "shared-wrapper": (
        "Dynamo treats all the functions that share a wrapper as one function. Compile a function or module "
        "of your own that calls them."
    ),
    "aliasing": "Pass separate tensors in every call, using clone() if necessary.",
    "backend": "Call torch.compile once, and reuse the result.",
    "other": "Keep what this guard reads the same in every call.",
}


def cure(changes: Sequence[Change]) -> str:
    first = changes[0]
    cause, name = first.row.cause, f"`{first.row.argument}`" if first.row.argument else "the input"
    if special := why_normal(changes) or _for_optimizers(first, name) or _for_own_state(first, name):
        return special
    if cause in ("shape", "equal-sizes"):
        return _for_shapes(changes, name)
    if cause == "dimensions":
        return _for_dimensions(changes, name)
    if cause == "python-value":
        return _for_value(next((each for each in changes if each.guard.is_symbolic), first), name)
    if cause == "length" and first.subject in _variadic_parameters(first.trace.code):
        return "Pass the same arguments in every call, each in the same way: by position or by keyword."
    return _CURES[cause].format(name)


def _variadic_parameters(code: CodeType) -> tuple[str, ...]:
    count = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[code.co_argcount + code.co_kwonlyargcount :][:count]


def why_normal(changes: Sequence[Change]) -> str | None:
    """Explains the recompiles that no change to the guarded value would remove."""
    first = changes[0]
    if first.row.cause == "training-mode":
        return _ONE_PER_MODE
    if first.row.cause == "length" and (first.subject or "").startswith("self.state[list(dict.keys("):
        return "An optimizer creates its state in its first step, so one recompile after that is normal."
    old, new = first.values()
    is_same_batch = (
        isinstance(old, TensorValue) and isinstance(new, TensorValue) and old.shape[:1] == new.shape[:1]
    )
    is_own_state = first.writer is not None and first.writer.is_traced
    if first.row.cause == "size-one" and is_same_batch and not is_own_state:
        return f"Sizes 0 and 1 always get their own graph. {_ONE_PER_PHASE}"
    if first.row.cause not in ("python-value", "type", "attribute", "length"):
        return None
    if all(any(has_size_gone_to_or_from_one(was, now) for _, was, now in c.tensors()) for c in changes):
        return f"A size also changed to or from 1, which always gets its own graph. {_ONE_PER_PHASE}"
    holder = re.split(r"[.\[]", first.row.argument or "self")[0]
    is_passed_in = holder not in ("self", first.row.argument) and not (first.subject or "").startswith("G[")
    if is_own_state and first.row.old in ("None", "False") and is_passed_in:
        return (
            f"One compile for the first call with a new `{holder}`, and one for the later calls, is normal."
        )
    return None


def _for_optimizers(change: Change, name: str) -> str | None:
    """The advice for a number in ``param_groups``."""
    old, _ = change.values()
    subject = change.subject or ""
    if ".param_groups[" not in subject or change.row.cause not in ("python-value", "type"):
        return None
    if change.writer and change.writer.scheduler:
        if subject.endswith("['lr']"):
            return "Give the optimizer lr=torch.tensor(...), which the scheduler then updates in place."
        return (
            "Give the scheduler cycle_momentum=False, which keeps the momentum constant. A tensor doesn't "
            "help, because the scheduler replaces it with a float."
        )
    if change.kind() not in ("int", "float"):
        return None
    if isinstance(old, TensorValue):
        return f"The assignment replaces the tensor with a number. Change {name} in place, with fill_(value)."
    return (
        f"Give the optimizer {name} as a tensor, as in lr=torch.tensor(0.01), and change it in place, with "
        "fill_(value)."
    )


def _for_own_state(change: Change, name: str) -> str | None:
    """The advice for a value that the compiled code changes itself."""
    writer = change.writer
    if writer is None or writer.source is None or not writer.is_traced:
        return None
    if change.is_growing_kv_cache:
        return (
            'The KV cache grows with each token. Call generate() with cache_implementation="static", which '
            "gives it its full length at the start."
        )
    if change.has_grown and writer.uses_old_value:
        return f"{name} grows with each call. Allocate it at its full size once, and write into it in place."
    if change.row.cause == "length":
        return f"Return the new item, and add it to {name} outside the compiled code."
    if change.row.cause != "attribute" and change.row.old in ("None", "False"):
        return f"The first call sets {name}. Set it beforehand, or make one call before you compile."
    return None


def _for_shapes(changes: Sequence[Change], name: str) -> str:
    varying: dict[str, set[int]] = defaultdict(set)
    kinds, is_sharded = set(), False
    for change in changes:
        for tensor, old, new in change.tensors():
            pairs = list(zip(old.shape, new.shape, strict=True)) if len(old.shape) == len(new.shape) else []
            if dimensions := {dimension for dimension, (was, now) in enumerate(pairs) if was != now}:
                varying[tensor.replace("`", "'")] |= dimensions
                kinds.add(new.kind)
                is_sharded |= new.placements is not None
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
    guard, argument = change.guard, change.row.argument
    if change.kind() not in ("int", "float"):
        return f"Each value of {name} gets its own graph. If there are many, branch on it before the call."
    if argument is None:
        return "The number comes from a graph break, such as a call of item(). Keep it as a tensor."
    use = source_usage.use_of(argument, guard.code or "")
    if use == "index":
        return f"{name} picks an entry. Pick it before the call, and pass the entry itself."
    if use == "condition":
        return (
            f"The code branches on {name}. Hold it in a tensor, compute both branches, and choose with "
            "torch.where."
        )
    if guard.is_symbolic and use != "arithmetic":
        return (
            f"Dynamo had made {name} dynamic, but an operator needs its exact value. Use only a few values."
        )
    is_held = "." in argument or (change.subject or "").startswith("G[")
    as_tensor = (
        f"hold {name} in a tensor, such as a buffer, and change it in place."
        if is_held
        else f"pass {name} as a tensor, with torch.tensor(...), and don't branch on it."
    )
    if use == "arithmetic":
        return as_tensor[0].upper() + as_tensor[1:]
    return f"If the code only computes with it, {as_tensor} Otherwise use only a few values."
