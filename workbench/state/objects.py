"""Walks the user's Python objects, and undoes the changes that a step makes to them.

A step changes more than tensors. It may rebind buffers, grow a key-value cache or fill an optimizer's state.
"""

from __future__ import annotations

import dataclasses
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from workbench.compat.distributed import parallel

_DEEPEST = 8
_LONGEST = 10_000
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, Tensor)


def _attributes(value: object) -> dict[str, Any] | None:
    found = None if isinstance(value, _NOT_DATA) else getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else None


def leaves(value: Any, path: str, *, into_objects: bool, _depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in nested containers and dataclasses, each with a path such as ``out[0].x``."""
    if isinstance(value, Tensor | int | float | complex):
        yield path, value
        return
    children: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        children = [(f"{path}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        children = [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(f"{path}.{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    elif into_objects and not callable(value):
        children = [(f"{path}.{name}", item) for name, item in (_attributes(value) or {}).items()]
    if _depth < _DEEPEST:
        for child_path, child in children:
            yield from leaves(child, child_path, into_objects=into_objects, _depth=_depth + 1)


class ObjectState:
    """Shallow copies of the lists, dicts and attributes that can be reached from some roots.

    `on_module` is called with each module before anything in it is copied.
    """

    def __init__(self, on_module: Callable[[nn.Module], None] = lambda module: None) -> None:
        self._on_module = on_module
        self._visited: dict[int, object] = {}
        self._copies: list[tuple[Any, list[Any]]] = []
        self._changing: list[tuple[Any, list[Any]]] = []

    def include(self, root: object) -> None:
        pending: deque[tuple[Any, int]] = deque([(root, 0)])
        while pending:
            value, depth = pending.popleft()
            depth = 0 if issubclass(type(value), nn.Module) else depth
            if depth <= _DEEPEST:
                pending.extend((child, depth + 1) for child in self.include_one(value))

    def include_one(self, value: Any) -> list[Any]:
        """Copies one container, or the attributes of one object. Gives the values that it holds."""
        if id(value) in self._visited:
            return []
        if is_module := issubclass(type(value), nn.Module):
            self._on_module(value)
        if parallel.is_machinery(value):
            self._visited[id(value)] = value
            return list(value.children()) if is_module else []
        children: list[Any] = []
        attributes = _attributes(value)
        if isinstance(value, dict | list | set | tuple | deque) and len(value) <= _LONGEST:
            children += value.values() if isinstance(value, dict) else value
            if not isinstance(value, tuple):
                self._copies.append((value, _contents(value)))
        elif attributes is None:
            return []
        self._visited[id(value)] = value
        return children if attributes is None else children + self.include_one(attributes)

    def note_changes(self) -> None:
        """Finds the containers that a step changes, so that `restore` can be quick."""
        self._changing = [(live, saved) for live, saved in self._copies if _differs(live, saved)]

    def restore(self) -> None:
        for live, saved in self._changing:
            _refill(live, saved)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _differs(container: Any, saved: list[Any]) -> bool:
    now = _contents(container)
    return len(now) != len(saved) or any(a is not b for a, b in zip(now, saved, strict=True))


def _refill(container: Any, saved: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(saved) // 2
        for key, value in zip(saved[:count], saved[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)
