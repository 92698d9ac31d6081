"""Writes the edit that stops a recompile, at the user's call of the compiled function."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import TYPE_CHECKING

from workbench.diagnostics import source_lines
from workbench.diagnostics.cures import setup_edits
from workbench.diagnostics.cures.statements import Edit, Statement
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.values import TensorValue

if TYPE_CHECKING:
    from workbench.diagnostics.recompiles import Change


def edit_for(changes: Sequence[Change]) -> Edit | None:
    """`changes` are of one function, and have one cause. The edit is at the call that recompiled first."""
    first = changes[0]
    if edit := setup_edits.edit_for(first):
        return edit
    if first.row.cause in ("shape", "equal-sizes"):
        return _marked_dynamic(changes)
    trace, form = _conversion(changes)
    if form is None or (found := _argument(trace, first.row.argument)) is None:
        return None
    statement, argument = found
    source = statement.as_operand(argument) if form.startswith("{}") else statement.source_of(argument)
    return statement.with_expressions({argument: form.format(source)})


def _conversion(changes: Sequence[Change]) -> tuple[FrameTrace, str | None]:
    """Gives the call whose argument can be converted without losing anything, and the form of that."""
    first = changes[0]
    match first.row.cause, *first.values():
        case "dtype", TensorValue() as old, TensorValue() as new if wider := _wider(old.dtype, new.dtype):
            return first.trace if old.dtype == wider else first.earlier, f"{{}}.to(torch.{wider})"
        case "device", TensorValue() as old, _:
            return first.trace, f"{{}}.to({old.device!r})"
        case "requires-grad", TensorValue() as old, _:
            return first.trace if old.requires_grad else first.earlier, "{}.requires_grad_()"
        case "strides", TensorValue() as old, _:
            return first.trace if _is_contiguous(old) else first.earlier, "{}.contiguous()"
        case "python-value", _, _ if first.is_only_computed_with and _has_one_call_site(changes):
            return first.trace, "torch.tensor({})"
        case "view", _, _ if _has_one_call_site(changes):
            return first.trace, "{}.clone()"
    return first.trace, None


def _wider(*dtypes: str) -> str | None:
    return next(
        (wide for wide in ("float64", "float32", "int64") if wide in dtypes and _fit(dtypes, wide)), None
    )


def _fit(dtypes: Sequence[str], wide: str) -> bool:
    return not any("complex" in each or ("float" in each and wide == "int64") for each in dtypes)


def _is_contiguous(tensor: TensorValue) -> bool:
    return list(tensor.strides or ()) == sorted(tensor.strides or (), reverse=True)


def _has_one_call_site(changes: Sequence[Change]) -> bool:
    """Whether one edit reaches every call."""
    traces = (trace for change in changes for trace in (change.earlier, change.trace))
    return len({source_lines.innermost(trace.callers) for trace in traces}) == 1


def _marked_dynamic(changes: Sequence[Change]) -> Edit | None:
    varying: dict[str, set[int]] = {}
    for change in changes:
        for name, old, new in change.tensors():
            if len(old.shape) != len(new.shape) or new.kind != "Tensor":
                return None
            for dimension, sizes in enumerate(zip(old.shape, new.shape, strict=True)):
                if min(sizes) < 2 and sizes[0] != sizes[1]:
                    return None  # Sizes 0 and 1 can't be dynamic.
                if sizes[0] != sizes[1]:
                    varying.setdefault(name, set()).add(dimension)
    # A mark that is missing at the first call comes too late.
    found = [_argument(changes[0].earlier, name) for name in varying]
    named = [each for each in found if each and isinstance(each[1], ast.Name | ast.Attribute | ast.Subscript)]
    is_forced_static = changes[0].trace.is_dynamic and changes[0].row.cause == "shape"
    if not named or len(named) < len(found) or is_forced_static or not _has_one_call_site(changes):
        return None
    statement = named[0][0]
    if any(isinstance(part, ast.comprehension | ast.Lambda) for part in statement.expressions()):
        return None
    marks = [
        f"torch._dynamo.mark_dynamic({statement.source_of(argument)}, {min(d) if len(d) == 1 else sorted(d)})"
        for (_, argument), d in zip(named, varying.values(), strict=True)
    ]
    return statement.replaced_by(*marks, *statement.own_lines())


def _argument(trace: FrameTrace, name: str | None) -> tuple[Statement, ast.expr] | None:
    """Finds the expression that the user's call passes for the parameter, if only one call can be meant."""
    caller, code = source_lines.innermost(trace.callers), trace.code
    parameters = [each for each in code.co_varnames[: code.co_argcount] if each != "self"]
    if caller is None or source_lines.library_of(caller.file) or trace.is_resumed or name not in parameters:
        return None
    if (statement := Statement.at(caller.file, caller.line)) is None:
        return None
    candidates = []
    for call in statement.calls():
        is_plain = not any(isinstance(each, ast.Starred) for each in call.args)
        passed = dict(zip(parameters, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
        fits = len(call.args) <= len(parameters) and not ast.unparse(call.func).startswith("torch.")
        if is_plain and fits and name in passed:
            candidates.append(passed[name])
    if len(candidates) > 1:
        candidates = [each for each in candidates if ast.unparse(each) == name]
    return (statement, candidates[0]) if len(candidates) == 1 else None
