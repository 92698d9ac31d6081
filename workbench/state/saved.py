"""Saves one Python value's own state, without that of the values it holds, so that it can be put back."""

from __future__ import annotations

import array
import collections
import functools
import operator
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.compat.runtime import autograd
from workbench.state.layout import place_of

ABSENT = object()
CONTAINERS = (dict, list, set, collections.deque)
LARGEST_ARRAY_BYTES = 16 * 2**20
_LONGEST_COPIED = 2_000_000


class Saved(NamedTuple):
    has_changed: Callable[[], object]
    put_back: Callable[[], object]


def variable(read: Callable[[], Any], write: Callable[[Any], object], same: Any = operator.is_) -> Saved:
    value = read()
    return Saved(lambda: not same(read(), value), lambda: write(value))


def attribute(owner: Any, name: str) -> Saved:
    """The attribute must be a slot or the like, whose reading runs none of the user's code."""

    def write(value: Any) -> None:
        if value is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)

    def read() -> Any:
        try:
            return getattr(owner, name)
        except (AttributeError, ValueError):  # An empty cell raises ValueError.
            return ABSENT

    return variable(read, write)


def entry(namespace: dict[str, Any], name: str) -> Saved:
    def write(value: Any) -> None:
        if value is ABSENT:
            del namespace[name]
        else:
            namespace[name] = value

    return variable(lambda: namespace.get(name, ABSENT), write)


def class_attributes(kind: type) -> Saved:
    def read() -> dict[str, Any]:
        return {name: value for name, value in vars(kind).items() if not name.startswith("__")}

    def write(earlier: dict[str, Any]) -> None:
        now = read()
        for name in now.keys() - earlier.keys():
            delattr(kind, name)
        for name, value in earlier.items():
            if now.get(name, ABSENT) is not value:
                setattr(kind, name, value)

    return variable(read, write, lambda a, b: _same_objects(_contents(a), _contents(b)))


def container(value: Any) -> Saved | None:
    if len(value) > _LONGEST_COPIED:
        return None
    return variable(functools.partial(_contents, value), functools.partial(_refill, value), _same_objects)


def buffer_or_generator(value: Any) -> Saved | None:
    """Handles the values whose state is in no attribute: random generators and arrays."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return variable(value.getstate, value.setstate, operator.eq)
    if issubclass(kind, torch.Generator):
        return variable(value.get_state, value.set_state, torch.equal)
    if issubclass(kind, np.random.RandomState):
        return Saved(lambda: True, functools.partial(value.set_state, value.get_state(legacy=False)))
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        return Saved(lambda: True, functools.partial(setattr, bits, "state", bits.state))
    if issubclass(kind, np.ndarray) and value.flags.writeable and value.nbytes <= LARGEST_ARRAY_BYTES:
        copy = np.array(value)
        return Saved(lambda: value.tobytes() != copy.tobytes(), lambda: np.copyto(value, copy))
    if issubclass(kind, bytearray | array.array) and len(value) <= LARGEST_ARRAY_BYTES:
        return variable(lambda: value[:], functools.partial(value.__setitem__, slice(None)), operator.eq)
    return None


def tensor_settings(tensor: Tensor, *, is_managed: bool) -> list[Saved]:
    """All but a leaf's values. FSDP and DDP move the data of the tensors that they manage, and add hooks."""
    found = [attribute(tensor, "requires_grad"), attribute(tensor, "grad")]
    if is_managed or place_of(tensor) is None:
        return found

    def move_back(place: Any) -> None:
        tensor.data = place[1].over(place[0])

    def refill_hooks(earlier: list[list[Any]]) -> None:
        for hooks, contents in zip(autograd.hooks_of(tensor), earlier, strict=True):
            _refill(hooks, contents)

    hooks = variable(lambda: list(map(_contents, autograd.hooks_of(tensor))), refill_hooks, operator.eq)
    return [variable(lambda: place_of(tensor), move_back, operator.eq), *found, hooks]


def _contents(value: Any) -> list[Any]:
    return [*value, *value.values()] if isinstance(value, dict) else list(value)


def _same_objects(now: list[Any], earlier: list[Any]) -> bool:
    return len(now) == len(earlier) and all(map(operator.is_, now, earlier))


def _refill(value: Any, contents: list[Any]) -> None:
    if isinstance(value, dict):
        count = len(contents) // 2
        # Keys that are in place stay there, since another thread may be reading an object's attributes.
        if not _same_objects(list(value)[:count], contents[:count]):
            value.clear()
        for key in list(value)[count:]:
            del value[key]
        for key, item in zip(contents[:count], contents[count:], strict=True):
            value[key] = item
        return
    value.clear()
    (value.update if isinstance(value, set) else value.extend)(contents)
