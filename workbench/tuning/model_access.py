"""Finds the model behind the user's function, and its repeated blocks, in a way that a recipe can repeat."""

from __future__ import annotations

import inspect
import types
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from workbench.compat.dynamo import tracing
from workbench.state.module_copies import faithful_copy

_TRAINING_STATE = (Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_LEAST_SHARE = 0.25


@dataclass(frozen=True)
class Blocks:
    containers: tuple[str, ...]
    """The paths of the modules whose children they are."""
    class_name: str | None
    """Is set if a container has other children too."""
    are_torchs: bool
    are_equal: bool
    """Whether all have parameters of the same shapes, so that they probably share their compiled code."""


def unwrapped(fn: Any) -> tuple[str | None, Any]:
    """Gives the callable inside a compiled one, and an expression that gets it from ``fn``."""
    if tracing.uncompiled(fn) is not fn:
        return "fn._orig_mod", tracing.uncompiled(fn)
    if tracing.is_compiled(fn) and not isinstance(fn, Module):
        return "fn.__wrapped__", fn.__wrapped__
    return None, fn


def find_model(fn: Any) -> tuple[str, Module] | None:
    """Gives the largest module that `fn` is or refers to, and an expression that gets it from ``fn``."""
    found = ((text, value) for text, value in _references(fn) if isinstance(value, Module))
    return max(found, key=lambda pair: _size(pair[1]), default=None)


def _references(fn: Any) -> Iterator[tuple[str, object]]:
    yield "fn", fn
    if isinstance(fn, types.MethodType):
        yield "fn.__self__", fn.__self__
    elif isinstance(fn, types.FunctionType):
        variables = inspect.getclosurevars(fn)
        yield from ((f"fn.__globals__[{name!r}]", value) for name, value in variables.globals.items())
        for name, value in variables.nonlocals.items():
            yield f"inspect.getclosurevars(fn).nonlocals[{name!r}]", value


def with_copied_models(fn: Any) -> Any:
    """Copies a callable, with the modules and optimizers that it and the helpers in its own file refer to."""
    memo: dict[int, Any] = {}
    file_globals = getattr(unwrapped(fn)[1], "__globals__", {})
    # Dynamo would look a name up in the module that `__name__` names, where it finds the original.
    scope = {name: value for name, value in file_globals.items() if name != "__name__"}

    def copied(value: Any) -> Any:
        if isinstance(value, _TRAINING_STATE):
            return faithful_copy(value, memo)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, Module):
            return types.MethodType(value.__func__, copied(value.__self__))
        if parts := tracing.parts_of_compiled(value):
            return parts[0](copied(parts[1]))
        if isinstance(value, types.FunctionType) and value.__globals__ is file_globals:
            return memo[id(value)] if id(value) in memo else copied_function(value)
        return value

    def copied_function(old: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType() for _ in old.__closure__ or ())
        new = memo[id(old)] = types.FunctionType(old.__code__.replace(), scope, None, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        for cell, old_cell in zip(cells, old.__closure__ or (), strict=True):
            cell.cell_contents = copied(old_cell.cell_contents)
        scope.update({name: copied(value) for name, value in inspect.getclosurevars(old).globals.items()})
        return new

    return copied(fn)


def find_blocks(model: Module) -> Blocks | None:
    """Takes the class of the outermost repeated children that holds the most parameters."""
    by_class: dict[type, dict[str, list[Module]]] = {}
    for path, kind, children in _repeated(model, ""):
        by_class.setdefault(kind, {})[path] = children
    sizes = {kind: sum(_size(b) for each in found.values() for b in each) for kind, found in by_class.items()}
    if not sizes or sizes[kind := max(sizes, key=sizes.__getitem__)] < _LEAST_SHARE * _size(model):
        return None
    found = by_class[kind]
    is_mixed = any(len(each) < len([*model.get_submodule(path).children()]) for path, each in found.items())
    shapes = {tuple(p.shape for p in block.parameters()) for each in found.values() for block in each}
    are_torchs = kind.forward.__module__.startswith("torch.nn.")  # type: ignore[attr-defined]
    return Blocks(tuple(found), kind.__name__ if is_mixed else None, are_torchs, len(shapes) == 1)


def _repeated(module: Module, path: str) -> Iterator[tuple[str, type, list[Module]]]:
    children = dict(module.named_children())
    counts = Counter(type(child) for child in children.values() if _is_block(child))
    repeated = [kind for kind, count in counts.items() if count > 1]
    for kind in repeated:
        yield path, kind, [child for child in children.values() if type(child) is kind]
    for name, child in children.items():
        if type(child) not in repeated:
            yield from _repeated(child, f"{path}.{name}".lstrip("."))


def _is_block(module: Module) -> bool:
    """A stage, whose children are themselves repeated blocks, isn't one."""
    inner = Counter(type(child) for child in module.children() if any(child.children()))
    lists = (
        child for child in module.children() if isinstance(child, torch.nn.ModuleList | torch.nn.Sequential)
    )
    is_stage = isinstance(module, torch.nn.Sequential) and max(inner.values(), default=0) > 1
    is_stage |= len([*module.children()]) == 1 and any(lists)
    return any(module.children()) and not is_stage and type(module).forward is not Module.forward


def _size(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
