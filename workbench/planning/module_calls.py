"""Runs a model's own Python code once, to see what a checkpoint around each submodule would have to handle.

The model's graph doesn't show this: what a submodule changes besides its result, how it gets its arguments,
and which tensors local variables keep after their last use.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils.checkpoint import checkpoint

from workbench.compat.dynamo import callbacks
from workbench.compat.runtime.dispatch import OperatorObserver, operator_name, storages_in, tensors_in
from workbench.planning.cuts import saving_nothing, submodule_names
from workbench.planning.model_chain import ModelCall
from workbench.planning.planned import sharing_copy
from workbench.state.objects import leaves
from workbench.state.tensor_store import TensorStore

_CHECKPOINTS_KEYWORDS = {*inspect.signature(checkpoint).parameters, "preserve_rng_state"} - {"args", "kwargs"}
_Contents = list[tuple[str, Any]]


@dataclass
class SubmoduleCall:
    """One call of a submodule. `start` and `end` count the operators that have run."""

    name: str
    start: int
    end: int = 0
    obstacle: str | None = None
    """Why the call can't run a second time, as in "changes its attribute 'count'"."""
    changed_buffers: set[str] = field(default_factory=set)
    """The last part of the name of each buffer that it changes in place."""
    fills_cache: bool = False
    """Whether it adds to a key-value cache of Hugging Face's."""
    has_odd_arguments: bool = False
    """Whether `checkpoint` can't take its arguments as they are."""
    may_be_nested: bool = True
    """An enclosing checkpoint frees only the activations that are positional arguments."""


@dataclass(frozen=True)
class ObservedForward:
    calls: list[SubmoduleCall]
    lingering_bytes: np.ndarray
    """At each operator, the size of the tensors that are past their last use but still referred to."""
    unsaved_lingering_bytes: np.ndarray
    """The part of that which autograd doesn't save anyway."""


@dataclass
class _Lifetime:
    size_bytes: int
    born: int
    last_read: int
    is_cast_weight: bool
    died: float = math.inf
    is_saved: bool = False


class _Observer(OperatorObserver):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.calls: list[SubmoduleCall] = []
        self._tick = 0
        self._names = submodule_names(model)
        self._open: list[tuple[SubmoduleCall, dict[int, str], list[_Contents]]] = []
        self._alive: weakref.WeakKeyDictionary[UntypedStorage, _Lifetime] = weakref.WeakKeyDictionary()
        self._lifetimes: list[_Lifetime] = []

    def before(self, read: list[Tensor], written: list[Tensor], generator: torch.Generator | None) -> None:
        for lifetime in self._lifetimes_of(read):
            lifetime.last_read = self._tick
        for storage in storages_in(written):
            born = self._alive[storage].born if storage in self._alive else -1
            for call, buffers, _ in self._open:
                if id(storage) in buffers:
                    call.changed_buffers.add(buffers[id(storage)])
                elif born < call.start:
                    call.obstacle = "changes an input or a parameter in place"

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        known = set(map(id, storages_in(read)))
        # Autocast keeps its casts of weights until its region ends.
        is_cast = operator_name(func) == "_to_copy" and isinstance(args[0], torch.nn.Parameter)
        for storage in storages_in(results):
            if id(storage) not in known and storage not in self._alive:
                self._alive[storage] = lifetime = _Lifetime(storage.nbytes(), self._tick, self._tick, is_cast)
                self._lifetimes.append(lifetime)
                weakref.finalize(storage, self._note_freed, lifetime)
        self._tick += 1

    def _note_freed(self, lifetime: _Lifetime) -> None:
        lifetime.died = self._tick

    def note_saved(self, tensor: Tensor) -> None:
        for lifetime in self._lifetimes_of(tensor):
            lifetime.is_saved = True

    def _lifetimes_of(self, values: Any) -> list[_Lifetime]:
        return [self._alive[storage] for storage in storages_in(values) if storage in self._alive]

    @contextlib.contextmanager
    def hooked_into(self, model: torch.nn.Module) -> Iterator[None]:
        """The module's other hooks stay outside these, as they stay outside a checkpoint of `forward`."""
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                if id(module) in self._names and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    stack.enter_context(
                        module.register_forward_hook(self._leave, with_kwargs=True, prepend=True)
                    )
            yield

    def _enter(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.calls.append(call := SubmoduleCall(self._names[id(module)], self._tick))
        # `checkpoint` looks among the positional arguments for the devices whose random state it must keep.
        call.has_odd_arguments = not tensors_in(args) or not _CHECKPOINTS_KEYWORDS.isdisjoint(kwargs)
        others = [value for value in args if not isinstance(value, Tensor)]
        call.may_be_nested = not any(tensor.requires_grad for tensor in tensors_in([others, dict(kwargs)]))
        buffers = {
            id(storage): name.rpartition(".")[2]
            for name, buffer in module.named_buffers()
            for storage in storages_in(buffer)
        }
        self._open.append((call, buffers, list(map(_contents, (vars(module), *args, *kwargs.values())))))

    def _leave(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any
    ) -> None:
        call, _, (attributes, *before) = self._open[-1]
        call.end, arguments = self._tick, [*args, *kwargs.values()]
        if _differs(attributes, _contents(vars(module))):
            for enclosing, _, _ in self._open:
                enclosing.obstacle = f"changes an attribute of {call.name!r}"
        self._open.pop()
        changed = [v for v, old in zip(arguments, before, strict=True) if _differs(old, _contents(v))]
        caches = [value for value in arguments if _is_cache(value)]
        call.fills_cache = len(changed) == len(caches) == 1 and changed[0] is caches[0]
        if changed and not call.fills_cache:
            call.obstacle = f"changes an argument of the type {type(changed[0]).__name__!r}"
        returned = set(map(id, self._lifetimes_of(_values_in([output, arguments]))))
        for lifetime in list(self._alive.values()):
            if lifetime.born >= call.start and id(lifetime) not in returned and not lifetime.is_cast_weight:
                call.obstacle = call.obstacle or "keeps a tensor that it doesn't return"

    def result(self, output: Any) -> ObservedForward:
        returned = set(map(id, self._lifetimes_of(_values_in(output))))
        everything, unsaved = np.zeros((2, self._tick + 1), np.int64)
        for lifetime in self._lifetimes:
            if id(lifetime) not in returned:
                ticks = slice(lifetime.last_read + 1, int(min(lifetime.died, self._tick + 1)))
                everything[ticks] += lifetime.size_bytes
                if not lifetime.is_saved:
                    unsaved[ticks] += lifetime.size_bytes
        return ObservedForward(self.calls, everything, unsaved)


def _contents(value: Any) -> _Contents:
    return list(leaves(value, "", into_objects=True))


def _values_in(value: Any) -> list[Any]:
    return [leaf for _, leaf in _contents(value)]


def _differs(before: _Contents, after: _Contents) -> bool:
    def comparable(contents: _Contents) -> list[tuple[str, Any]]:
        return [(path, id(leaf) if isinstance(leaf, Tensor) else leaf) for path, leaf in contents]

    return comparable(before) != comparable(after)


def _is_cache(value: Any) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("transformers.cache_utils", "Cache")
        for kind in type(value).__mro__
    )


def observe_forward(call: ModelCall) -> ObservedForward:
    """Runs the forward pass with nothing saved for backward. The model is left unchanged."""
    model = sharing_copy(call.model)
    observer = _Observer(model)
    with (
        contextlib.closing(TensorStore()) as tensor_store,
        contextlib.closing(call.step(model, tensor_store)) as step,
        callbacks.all_eager(),
        step.state.dry_running(),
        observer.hooked_into(model),
        observer,
        saving_nothing(observer.note_saved),
    ):
        return observer.result(step.first_forward())
