"""Finds what sets a guarded value from outside the compiled code, while the frame that recompiles is alive.

An assignment in the source counts only if it is to the very object that holds the value.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from workbench.compat.dynamo.frame_values import object_at
from workbench.diagnostics import source_usage
from workbench.diagnostics.source_lines import SourceLine, is_machinery
from workbench.diagnostics.source_usage import Assignment, Key
from workbench.diagnostics.values import plain_name
from workbench.diagnostics.writers import Writer


def writer_of(subject: str, frame: Any) -> Writer | None:
    """`subject` is a guard's name for a value of `frame`."""
    with contextlib.suppress(Exception):  # A property can raise anything.
        return next(_writers(subject, frame), None)
    return None


def _writers(subject: str, frame: Any) -> Iterator[Writer]:
    holder, is_setting, setting = subject.partition(".param_groups[")
    if is_setting and isinstance(optimizer := object_at(holder, frame), torch.optim.Optimizer):
        yield from _schedulers(optimizer, key := setting.split("'")[1])
        yield from _in_callers(optimizer.param_groups, ("item", key))
        return
    node = ast.parse(plain_name(subject), mode="eval").body
    if not (isinstance(node, ast.Attribute | ast.Subscript) and (last := source_usage.key_of(node))):
        return
    if (path := ast.unparse(node.value)) == "G":
        yield from _of_global(frame.f_globals, str(last[1]))
        return
    owner = object_at(path, frame)
    yield from _in_callers([owner], last)
    if inspect.ismodule(owner):
        yield from _of_global(vars(owner), str(last[1]))
    elif last[0] == "attribute":
        yield from _in_methods(type(owner), last)


def _schedulers(optimizer: torch.optim.Optimizer, key: str) -> Iterator[Writer]:
    """An optimizer has no reference to its schedulers."""
    if key not in ("lr", "betas", "momentum"):
        return
    everything = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    names = {
        type(each).__name__
        for each in everything
        if vars(each).get("optimizer") is optimizer and (key == "lr" or vars(each).get("cycle_momentum"))
    }
    if names:
        yield Writer(scheduler=", ".join(sorted(names)))


def _of_global(namespace: dict[str, Any], name: str) -> Iterator[Writer]:
    files = {caller.f_code.co_filename for caller, _ in _callers() if caller.f_globals is namespace}
    for file in files or {namespace.get("__file__", "")}:
        found = source_usage.assignments(file, ("name", name))
        repeated = [each for each in found if each.is_in_loop or each.function != "<module>"]
        if len(repeated) == 1:
            yield _writer(file, repeated[0])


def _in_callers(owners: list[Any], key: Key) -> Iterator[Writer]:
    """Looks in the functions that are running, innermost first."""
    for caller, line in _callers():
        file = caller.f_code.co_filename
        if key[1] not in (caller.f_code.co_names if key[0] == "attribute" else caller.f_code.co_consts):
            continue
        found = [
            each
            for each in source_usage.assignments(file, key)
            if each.function == caller.f_code.co_name
            and line in each.function_lines
            and each.function != "__init__"
            and _is_to_one_of(owners, each, caller)
        ]
        # Outside a loop, the last assignment before the call is the one that counts.
        found = [each for each in found if each.is_in_loop] or [e for e in found if e.line <= line][-1:]
        if len(found) == 1:
            yield _writer(file, found[0])


def _is_to_one_of(owners: list[Any], assignment: Assignment, caller: FrameType) -> bool:
    try:
        target = object_at(assignment.owner or "", caller, with_globals=True)
    except Exception:
        return False
    finally:
        # Before Python 3.13, reading f_locals leaves a copy on the frame, which would keep tensors alive.
        if caller.f_code.co_flags & inspect.CO_OPTIMIZED and type(caller.f_locals) is dict:
            caller.f_locals.clear()
    target = target._orig_mod if isinstance(target, torch._dynamo.OptimizedModule) else target
    return any(target is owner for owner in owners)


def _in_methods(kind: type, key: Key) -> Iterator[Writer]:
    """Gives the one line, if there is just one, with which the class sets the attribute after __init__."""
    methods = {
        method.__code__
        for base in kind.__mro__
        for name, method in vars(base).items()
        if isinstance(method, FunctionType) and name != "__init__" and key[1] in method.__code__.co_names
    }
    found = [
        _writer(code.co_filename, each)
        for code in methods
        if code.co_argcount and not is_machinery(code.co_filename)
        for each in source_usage.assignments(code.co_filename, key)
        if each.owner == code.co_varnames[0]
        and each.function == code.co_name
        and max(line or 0 for _, _, line in code.co_lines()) in each.function_lines
    ]
    if len(found) == 1:
        yield found[0]


def _callers() -> list[tuple[FrameType, int]]:
    stack = traceback.walk_stack(sys._getframe(1))
    return [(frame, line) for frame, line in stack if not is_machinery(frame.f_code.co_filename)]


def _writer(file: str, assignment: Assignment) -> Writer:
    return Writer(SourceLine(file, assignment.line, assignment.function))
