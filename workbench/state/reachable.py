"""Records all the Python state that calling something can reach, and puts it back.

It follows containers and attributes, and also code: what a function encloses, its defaults and the globals
that it names, and the methods and attributes of the user's classes. The values in tensors are not its job:
`mutations.MutationTracker` saves those as they are written to.
"""

from __future__ import annotations

import collections
import dis
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from workbench.compat.distributed import parallel
from workbench.diagnostics.source_lines import is_machinery, library_of
from workbench.state import saved, unrestorable
from workbench.state.saved import ABSENT, CONTAINERS, Saved

_DEEPEST = 12
"""How many objects deep the record goes, counted from the nearest value that `_belongs_to_the_job`."""
_LONGEST_FOLLOWED = 10_000
_MOST_VALUES = 500_000
_HEAP_TYPE = 1 << 9
_NOT_THE_USERS = frozenset((*sys.stdlib_module_names, "torch", "numpy"))
_ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size))
_NOT_FOLLOWED = tuple(
    f"{package}."
    for package in (
        *("workbench", "logging", "threading", "multiprocessing", "concurrent", "asyncio", "typing"),
        *("_pytest", "IPython", "ipykernel", "ipywidgets", "torch._dynamo", "torch._ops", "torch._library"),
    )
)
_COUNTING_BACKENDS = "torch._dynamo.testing"
Held = Iterator[tuple[str | None, Any]]
"""Values, each with the name of its variable or its ``.attribute``. An item of a container has none."""


def named_values(function: types.FunctionType) -> list[Any]:
    """The values that a function encloses, and the globals that it names."""
    enclosed = [_content(cell) for cell in function.__closure__ or ()]
    named = [function.__globals__.get(name, ABSENT) for name in _names(function.__code__)[0]]
    return [value for value in (*enclosed, *named) if value is not ABSENT]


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
        return ABSENT


@functools.cache
def _is_users_file(file: str | None) -> bool:
    return file is not None and library_of(file) is None and not is_machinery(file)


def _is_users_class(kind: type) -> bool:
    """A class without a file is the user's if it was written in Python, as in a notebook."""
    module = str(kind.__module__)
    file = getattr(sys.modules.get(module), "__file__", None)
    is_known = module.partition(".")[0] in _NOT_THE_USERS
    return _is_users_file(file) or (file is None and not is_known and bool(kind.__flags__ & _HEAP_TYPE))


def _belongs_to_the_job(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return _is_users_file(value.__code__.co_filename)
    return issubclass(type(value), nn.Module | torch.optim.Optimizer) or _is_users_class(type(value))


class ReachableState:
    """`on_module` is called with each module before anything in it is saved.

    >>> state.include(step)
    >>> step()
    >>> state.note_changes()
    >>> state.restore()  # This is quick, and can be repeated after each further call.
    """

    def __init__(self, on_module: Callable[[nn.Module], None] = lambda module: None) -> None:
        self.tensors: list[Tensor] = []
        """The leaves that it has reached."""
        self._on_module = on_module
        self._seen: dict[int, object] = {}
        self._saved: list[tuple[str, Saved]] = []
        self._changing: list[tuple[str, Saved]] = []
        self._watched: list[tuple[str, unrestorable.Watched]] = []
        self._refused: dict[str, None] = {}
        self._has_wrappers = False

    def include(self, root: object, name: str = "an argument") -> None:
        pending, most = collections.deque([(root, name, 0)]), len(self._seen) + _MOST_VALUES
        while pending and len(self._seen) < most:
            value, name, depth = pending.popleft()
            if id(value) in self._seen or (depth := 0 if _belongs_to_the_job(value) else depth) > _DEEPEST:
                continue
            self._seen[id(value)] = value
            for label, child in self._record(value, name):
                if type(child) not in _ATOMS:
                    path = name if label is None else name + label if label.startswith(".") else label
                    pending.append((child, path, depth + 1))

    def note_changes(self) -> None:
        self._changing = [(name, each) for name, each in self._saved if each.has_changed()]

    def restore(self) -> None:
        """Puts back what `note_changes` has found to change."""
        for name, each in self._changing:
            try:
                if each.has_changed():
                    each.put_back()
            except Exception:  # For example, a mapping refuses to have its items deleted.
                self._refused[name] = None

    def lost_changes(self) -> list[str]:
        """Names the values that have changed, and can't be put back."""
        changed = (f"`{name}` ({each.kind})" for name, each in self._watched if each.has_changed())
        return list(dict.fromkeys([*changed, *(f"`{name}`" for name in self._refused)]))

    def _save(self, name: str, found: Iterable[Saved]) -> None:
        self._saved += [(name, each) for each in found]

    def _record(self, value: Any, name: str) -> Held:
        """Notes how to put the value back, and gives what it leads to."""
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._record_function(value)
        elif kind is types.MethodType:
            yield from ((None, value.__self__), (None, value.__func__))
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):  # such as the append of a list
            yield None, value.__self__
        elif kind in (staticmethod, classmethod):
            yield None, value.__func__
        elif kind is property:
            yield None, value.fget
        elif kind is functools.partial:
            yield from ((None, value.func), (None, value.args), (None, value.keywords))
        elif issubclass(kind, type):
            yield from self._record_class(value)
        elif issubclass(kind, nn.Module):
            self._on_module(value)
            self._has_wrappers |= parallel.is_wrapper(value)
            if parallel.is_machinery(value):
                yield from ((f".{label}", child) for label, child in value.named_children())
            else:
                yield from self._record_attributes(value, name)
        elif issubclass(kind, Tensor):
            yield from self._record_tensor(value, name)
        elif not (
            issubclass(kind, types.ModuleType)
            or (f"{kind.__module__}.".startswith(_NOT_FOLLOWED) and kind.__module__ != _COUNTING_BACKENDS)
            or parallel.is_machinery(value)
        ):
            yield from self._record_object(value, name)

    def _record_object(self, value: Any, name: str) -> Held:
        kind = type(value)
        if (own := saved.buffer_or_generator(value)) is not None:
            self._save(name, [own])
            return
        attributes = _attributes(value)
        is_users = _is_users_class(kind) or issubclass(kind, torch.optim.Optimizer)
        if (watched := unrestorable.watch(value, attributes or {}, is_users=is_users)) is not None:
            self._watched.append((name, watched))
            return
        if issubclass(kind, CONTAINERS):
            if (own := saved.container(value)) is not None:
                self._save(name, [own])
            else:
                self._watched.append((name, unrestorable.length_of(value)))
        if issubclass(kind, (*CONTAINERS, tuple, frozenset)) and len(value) <= _LONGEST_FOLLOWED:
            yield from ((None, item) for item in list(value.values() if issubclass(kind, dict) else value))
        yield from self._record_attributes(value, name)

    def _record_attributes(self, value: Any, name: str) -> Held:
        kind = type(value)
        if (attributes := _attributes(value)) is not None and (own := saved.container(attributes)):
            self._save(name, [own])
            yield from ((f".{label}", child) for label, child in list(attributes.items()))
        for base in filter(_is_users_class, kind.__mro__ if hasattr(kind, "__slots__") else ()):
            for label, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    self._save(name, [saved.attribute(value, label)])
                    yield f".{label}", getattr(value, label, None)
        yield None, kind

    def _record_tensor(self, tensor: Tensor, name: str) -> Held:
        if not takes_settings(tensor):
            return
        self.tensors.append(tensor)
        self._save(name, saved.tensor_settings(tensor, is_managed=self._has_wrappers))
        if not self._has_wrappers and type(tensor) in (Tensor, nn.Parameter):
            yield from self._record_attributes(tensor, name)

    def _record_function(self, function: types.FunctionType) -> Held:
        code = function.__code__
        is_users = _is_users_file(code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_users:
                self._save(name, [saved.attribute(cell, "cell_contents")])
                yield name, _content(cell)
            elif callable(content := _content(cell)):  # A library's decorator leads to the user's function.
                yield None, content
        if is_users:
            global_names, all_names = _names(code)
            yield from ((code.co_name, held) for held in (function.__defaults__, function.__kwdefaults__))
            yield from self._record_attributes(function, code.co_name)
            for label, value in self._record_names(function.__globals__, global_names):
                yield label, value
                if issubclass(type(value), types.ModuleType) and _is_users_file(vars(value).get("__file__")):
                    yield from self._record_names(value.__dict__, all_names & vars(value).keys())

    def _record_names(self, namespace: dict[str, Any], names: frozenset[str]) -> Held:
        for name in sorted(names):
            self._save(name, [saved.entry(namespace, name)])
            yield name, namespace.get(name)

    def _record_class(self, kind: type) -> Held:
        if _is_users_class(kind):
            self._save(kind.__name__, [saved.class_attributes(kind)])
            yield from ((None, base) for base in kind.__bases__)
            for name, value in list(vars(kind).items()):
                if not name.startswith("__") or callable(value):
                    yield f"{kind.__name__}.{name}", value


def takes_settings(tensor: Tensor) -> bool:
    """Whether the tensor is a leaf, whose `requires_grad` and `grad` may be set."""
    try:
        return not nn.parameter.is_lazy(tensor) and tensor.is_leaf
    except RuntimeError:  # Autograd raises on the stale views that FSDP leaves behind.
        return False


def _attributes(value: Any) -> dict[str, Any] | None:
    """Runs none of the code of a proxy or a lazy object."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if issubclass(type(found), dict) else None
