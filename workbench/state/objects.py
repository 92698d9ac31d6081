"""Finds the tensors and numbers in the user's containers and objects."""

from __future__ import annotations

import dataclasses
import logging
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

_DEEPEST = 8
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, Tensor)


def _attributes(value: object) -> dict[str, Any] | None:
    found = None if isinstance(value, _NOT_DATA) else getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else None


def leaves(
    value: Any, path: str, *, into_objects: bool, also: tuple[type, ...] = (), _depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in nested containers and dataclasses, each with a path such as ``out[0].x``."""
    if isinstance(value, (Tensor, int, float, complex, *also)):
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
            yield from leaves(child, child_path, into_objects=into_objects, also=also, _depth=_depth + 1)
