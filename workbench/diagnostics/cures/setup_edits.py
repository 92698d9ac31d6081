"""Writes the edit that stops a recompile, at the line that sets up the value which keeps changing."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import TYPE_CHECKING

from workbench.diagnostics import source_lines
from workbench.diagnostics.cures.statements import Edit, Statement, name_called_by, statements_in

if TYPE_CHECKING:
    from workbench.diagnostics.recompiles import Change


def edit_for(change: Change) -> Edit | None:
    if (writer := change.writer) is None:
        return None
    if scheduler := writer.scheduler:
        if (change.subject or "").endswith("['lr']"):
            return _rate_as_tensor(change)
        return _with_keyword(change, lambda call: name_called_by(call) == scheduler, "cycle_momentum=False")
    if change.is_growing_kv_cache:
        keyword = 'cache_implementation="static"'
        return _with_keyword(change, lambda call: name_called_by(call) == "generate", keyword)
    return _counter_as_tensor(change)


def _only_call(change: Change, is_wanted: Callable[[ast.Call], bool]) -> tuple[Statement, ast.Call] | None:
    """Searches the user's files that lead to the compiled code."""
    files = {frame.file for frame in change.trace.callers}
    own = (file for file in files if not (source_lines.is_machinery(file) or source_lines.library_of(file)))
    found = [
        (statement, call)
        for file in own
        for statement in statements_in(file, lambda node: isinstance(node, ast.Call) and is_wanted(node))
        for call in statement.calls()
        if is_wanted(call)
    ]
    return found[0] if len(found) == 1 else None


def _with_keyword(change: Change, is_wanted: Callable[[ast.Call], bool], keyword: str) -> Edit | None:
    if (found := _only_call(change, is_wanted)) is None:
        return None
    statement, call = found
    if any(each.arg == keyword.partition("=")[0] for each in call.keywords):
        return None
    values = [*call.args, *(each.value for each in call.keywords)]
    last = max(values, key=lambda value: (value.lineno, value.col_offset), default=None)
    return statement.with_expressions({last: f"{statement.source_of(last)}, {keyword}"}) if last else None


def _rate_as_tensor(change: Change) -> Edit | None:
    if (found := _only_call(change, lambda call: any(each.arg == "lr" for each in call.keywords))) is None:
        return None
    statement, call = found
    rate = next(each.value for each in call.keywords if each.arg == "lr")
    text = statement.source_of(rate)
    return None if "tensor(" in text else statement.with_expressions({rate: f"torch.tensor({text})"})


def _counter_as_tensor(change: Change) -> Edit | None:
    """For ``self.step += 1``, which changes a tensor in place."""
    name, source = change.row.argument or "", change.writer and change.writer.source
    if not (source and change.is_only_computed_with and name.startswith("self.")):
        return None
    is_increment = source_lines.text_at(source.file, source.line).startswith((f"{name} +=", f"{name} -="))
    starts = statements_in(
        source.file, lambda node: isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name
    )
    match (
        [start.node for start in starts] if is_increment and not source_lines.library_of(source.file) else []
    ):
        case [ast.Assign(value=ast.Constant(value=int() | float()) as number)]:
            return starts[0].with_expressions({number: f"torch.tensor({number.value!r})"})
    return None
