"""Words the finding about the first NaN or infinity."""

from __future__ import annotations

import math
from collections.abc import Sequence

from workbench import units
from workbench.compat.runtime.frames import Place
from workbench.measure.non_finite.origins import Call, FirstNonFinite, Input, Origin
from workbench.record import places
from workbench.record.schema import Finding

_HIDDEN_FIX = (
    "Make the operator's input safe before it runs, as in torch.where(ok, x, 1). Selecting afterwards "
    "cleans only the forward pass."
)
_BACKWARD_FIX = (
    "Keep the forward operator's input away from the point where its derivative isn't finite, for example by "
    "adding an epsilon."
)
_ABSORBED = "The results are finite, but those that are computed from it may be wrong."
_GIVEN_FIX = "Check the data, the checkpoint or the earlier step that this tensor comes from."


def finding_of(first: FirstNonFinite, *, subject: str, node: str | None, remark: str = "") -> Finding:
    """`subject` names what was run. `node` says in words which node of which subgraph the origin is."""
    origin, call = first.origin, first.origin.call
    here = call.place
    inside = ", ".join(filter(None, [node, here.module and f"module `{here.module}`"]))
    operator = _operator(call) + (f" ({inside})" if inside else "")
    count = f"{origin.count:,} of {units.counted(math.prod(origin.shape), 'value')}"
    at = f", first at {list(origin.index)}" if origin.shape else ""
    if origin.given is not None:
        sentences = [
            f"The first {_kind(origin)} is in {origin.given} before {subject} computes with it.",
            f"That tensor, {origin.type}, has {_value(origin)} in {count}{at}.",
            f"The first operator to pass it on is {operator}.",
        ]
    else:
        cause = f": {origin.cause.words}" if origin.cause else ""
        sentences = [
            f"The first {_kind(origin)} of {subject} comes from {operator}{cause}.",
            f"Its result, {origin.type}, has {_value(origin)} in {count}{at}."
            if origin.shape
            else f"It gives {_value(origin)}.",
            *_inputs(first),
        ]
    if (mask := origin.mask) is not None:
        made = f"is in {mask.given}" if mask.given else f"comes from {_named(mask.call, here)}"
        sentences.append(f"The mask's {_value(mask)} {made}.")
    if (hidden := first.hidden) is not None and hidden.removed_by is not None:
        what = "it" if hidden is origin else f"the {_value(hidden)} that {hidden.call.operator} gives"
        sentences.append(
            f"The forward pass discards {what} with {_named(hidden.removed_by, here)}, but the backward pass "
            "still computes with those elements."
        )
    elif origin.turned_to_nan is not None:
        sentences.append(f"It becomes NaN in {_named(origin.turned_to_nan, here)}.")
    sentences += [f"It reaches {first.result}." if first.result else _ABSORBED, remark]
    message = " ".join(filter(None, sentences))
    if first.result is None:
        return Finding("overflow", "warning", message, _fix(first), here.file, here.line)
    return Finding("non-finite", "error", message, _fix(first), here.file, here.line)


def _inputs(first: FirstNonFinite) -> list[str]:
    origin, call = first.origin, first.origin.call
    if call.backward_of is None:
        verb = "input is" if len(origin.inputs) == 1 else "inputs are"
        return [f"Its {verb} {_listed(origin.inputs, call.place)}."] if origin.inputs else []
    if origin.arguments:
        computed = f"{call.operator}({', '.join(f'{value:.4g}' for value in origin.arguments)})"
        sentences = [f"There, the backward computes {computed}."]
    else:
        taken = "; ".join(f"{each.type}, {each.values}" for each in origin.inputs)
        sentences = [f"The backward calls {call.operator} on {taken}."] if taken else []
    if first.forward_inputs and call.forward is not None:
        taken = _listed(first.forward_inputs, call.place)
        sentences.append(f"In the forward pass, {call.forward.operator} took {taken}.")
    return sentences


def _fix(first: FirstNonFinite) -> str | None:
    origin, cause = first.origin, first.origin.cause
    if origin.given is not None:
        return _GIVEN_FIX
    if first.hidden is not None:
        return _HIDDEN_FIX
    if origin.call.backward_of is not None and cause and not cause.is_overflow and origin.mask is None:
        return _BACKWARD_FIX
    return cause.fix if cause else None


def _listed(inputs: Sequence[Input], here: Place) -> str:
    def name(source: str | Call | None) -> str:
        if isinstance(source, Call):
            return f"the result of {_named(source, here)}"
        return "a tensor" if source is None else f"`{source}`"

    return units.joined([f"{name(each.source)} ({each.type}, {each.values})" for each in inputs])


def _operator(call: Call) -> str:
    if call.backward_of is not None:
        return f"the backward of {call.backward_of}"
    return "a cast" if call.operator in ("to_copy", "to") else call.operator


def _named(call: Call, here: Place) -> str:
    place = call.place
    if place.file is None or (place.file, place.line) == (here.file, here.line):
        return _operator(call)
    return f"{_operator(call)} at {places.written(place.file, place.line)}"


def _kind(origin: Origin) -> str:
    return "NaN" if origin.value != origin.value else "infinity"


def _value(origin: Origin) -> str:
    return "NaN" if _kind(origin) == "NaN" else f"{origin.value:.4g}"
