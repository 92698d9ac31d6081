"""Records the Python state that calling something can reach, and puts it back.

`objects.ObjectState` follows attributes and containers. This also follows code: what a function encloses,
its defaults and the globals that it names, and the methods and attributes of the user's classes. That is
where a hook keeps its list, and a module its private random generator.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from workbench.diagnostics.source_lines import is_machinery, library_of
from workbench.state.objects import ObjectState

_ABSENT = object()
_DEEPEST = 12
_LARGEST_ARRAY_BYTES = 2**20
_LONGEST = 10_000
_NOT_FOLLOWED = ("workbench", "logging", "threading", "_pytest", "IPython", "ipykernel", "torch._dynamo")


def named_values(function: types.FunctionType) -> list[Any]:
    """The values that a function encloses, and the globals that it names."""
    enclosed = [_content(cell) for cell in function.__closure__ or ()]
    named = [function.__globals__.get(name, _ABSENT) for name in _names(function.__code__)[0]]
    return [value for value in (*enclosed, *named) if value is not _ABSENT]


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals, and all names including attributes, that the code or the functions inside it use."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return frozenset(own).union(*(n[0] for n in inner)), frozenset(code.co_names).union(
        *(n[1] for n in inner)
    )


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


@functools.cache
def _is_users_file(file: str | None) -> bool:
    return file is not None and library_of(file) is None and not is_machinery(file)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_users_file(file) or (file is None and kind.__module__ not in sys.builtin_module_names)


class ReachableState:
    def __init__(self, roots: object) -> None:
        self._undo: list[Callable[[], object]] = []
        self._objects = ObjectState()
        seen: dict[int, object] = {}
        pending = collections.deque([(roots, 0)])
        while pending:
            value, depth = pending.popleft()
            depth = 0 if issubclass(type(value), torch.nn.Module) else depth
            if id(value) not in seen and depth <= _DEEPEST and not isinstance(type(value), _TensorType):
                seen[id(value)] = value
                if not str(type(value).__module__).startswith(_NOT_FOLLOWED):
                    pending.extend((child, depth + 1) for child in self._record(value))

    def restore(self) -> None:
        self._objects.note_changes()
        self._objects.restore()
        for undo in self._undo:
            undo()

    def _record(self, value: Any) -> Iterator[Any]:
        """Notes how to put the value back, and gives what it leads to."""
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._record_function(value)
        elif kind is types.MethodType:
            yield from (value.__self__, value.__func__)
        elif kind is types.BuiltinMethodType:  # such as the append of a list
            yield value.__self__
        elif kind in (staticmethod, classmethod):
            yield value.__func__
        elif kind is property:
            yield value.fget
        elif kind is functools.partial:
            yield from (value.func, value.args, value.keywords)
        elif issubclass(kind, type):
            yield from self._record_class(value)
        elif not issubclass(kind, types.ModuleType) and not self._record_opaque(value):
            yield from self._objects.include_one(value)
            yield from self._record_slots(value)
            yield kind

    def _record_function(self, function: types.FunctionType) -> Iterator[Any]:
        is_users = _is_users_file(function.__code__.co_filename)
        for cell in function.__closure__ or ():
            if (content := _content(cell)) is not _ABSENT and (is_users or callable(content)):
                self._undo.append(functools.partial(setattr, cell, "cell_contents", content))
                yield content
        if is_users:
            global_names, all_names = _names(function.__code__)
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            for value in self._record_names(function.__globals__, global_names):
                yield value
                if isinstance(value, types.ModuleType) and _is_users_file(vars(value).get("__file__")):
                    yield from self._record_names(vars(value), all_names & vars(value).keys())

    def _record_names(self, namespace: dict[str, Any], names: frozenset[str]) -> Iterator[Any]:
        for name in names:
            if name in namespace:
                self._undo.append(functools.partial(namespace.__setitem__, name, namespace[name]))
                yield namespace[name]
            else:
                self._undo.append(functools.partial(namespace.pop, name, None))

    def _record_class(self, kind: type) -> Iterator[Any]:
        if not _is_users_class(kind):
            return
        yield from kind.__bases__
        for name, value in list(vars(kind).items()):
            if not name.startswith("__") or callable(value):
                self._undo.append(functools.partial(_put_back, kind, name, value))
                yield value

    def _record_slots(self, value: Any) -> Iterator[Any]:
        for kind in filter(_is_users_class, type(value).__mro__ if hasattr(type(value), "__slots__") else ()):
            for slot in vars(kind).values():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        content = slot.__get__(value)
                        self._undo.append(functools.partial(slot.__set__, value, content))
                        yield content

    def _record_opaque(self, value: Any) -> bool:
        """Handles the objects whose state isn't in attributes, and says whether this is one."""
        kind = type(value)
        if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif issubclass(kind, np.random.RandomState | torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif issubclass(kind, np.random.Generator):
            self._undo.append(
                functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
            )
        elif kind is np.ndarray:
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY_BYTES:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif issubclass(kind, list | collections.deque) and len(value) > _LONGEST:
            self._undo.append(functools.partial(_truncate, value, len(value)))
        else:
            return False
        return True


_TensorType = type(torch.Tensor)


def _put_back(kind: type, name: str, value: object) -> None:
    if vars(kind).get(name, _ABSENT) is not value:
        setattr(kind, name, value)


def _truncate(items: Any, length: int) -> None:
    """A list that is too long to copy is most likely one that is only ever appended to."""
    while len(items) > length:
        items.pop()
