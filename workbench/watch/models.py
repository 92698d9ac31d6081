"""A model is a module or compiled callable that the job calls from outside any other."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import weakref
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from workbench.compat.distributed import parallel
from workbench.compat.dynamo import tracing
from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import has_strided_data
from workbench.state.reachable import named_values
from workbench.state.snapshot import Snapshot
from workbench.state.tensor_store import TensorStore
from workbench.watch.arguments import SCALARS

Settings = tuple[tuple[tuple[str, Any], ...], ...]
"""For each submodule and configuration, its attributes that are plain values, such as `training`."""


def modules_of(target: Any) -> list[nn.Module]:
    """The module itself, or those that a function is a method of, encloses or names as globals."""
    values = [target] if isinstance(target, nn.Module) else _reached_by(target)
    return [value for value in values if isinstance(value, nn.Module)]


def optimizer_stepped_by(target: Any, args: tuple[Any, ...]) -> torch.optim.Optimizer | None:
    """The optimizer that a compiled function appears to step. No hook may run inside compiled code."""
    code = getattr(inspect.unwrap(getattr(target, "__func__", target)), "__code__", None)
    if isinstance(target, nn.Module) or code is None or "step" not in (code.co_name, *code.co_names):
        return None
    return next((v for v in (*args, *_reached_by(target)) if isinstance(v, torch.optim.Optimizer)), None)


def _reached_by(function: Any) -> list[Any]:
    if inspect.ismethod(function):
        return [function.__self__, *getattr(function.__self__, "__dict__", {}).values()]
    return named_values(function) if inspect.isfunction(function) else []


def weights_of(modules: list[nn.Module]) -> list[Tensor]:
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return list({id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}.values())


def is_allocated_by_torch(tensor: Tensor) -> bool:
    """A tensor in shared memory, in a mapped file or in a NumPy array has a storage that can't be resized."""
    return has_strided_data(tensor) and tensor.untyped_storage().resizable()


def identity_of(target: Any) -> Hashable:
    """A layer without weights, such as a loss, is often made anew for each call, and so goes by its kind."""
    if inspect.ismethod(target):
        return id(target.__self__), id(target.__func__)
    if isinstance(target, nn.Module) and not _holds_anything(target):
        return id(type(target)), _plain_attributes(target)
    return id(target)


def _holds_anything(module: nn.Module) -> bool:
    return any(any(True for _ in held()) for held in (module.children, module.parameters, module.buffers))


def _configurations_of(modules: list[nn.Module]) -> list[object]:
    """A first call may fill in a model's configuration, as Hugging Face's do with `problem_type`."""
    found = {
        id(value): value
        for module in modules
        for name, value in vars(module).items()
        if name == "config"
        or dataclasses.is_dataclass(value)
        or isinstance(value, Namespace | SimpleNamespace)
    }
    return [value for value in found.values() if isinstance(getattr(value, "__dict__", None), dict)]


def _plain_attributes(module: object) -> tuple[tuple[str, Any], ...]:
    return tuple(item for item in vars(module).items() if type(item[1]) in SCALARS)


class Model:
    """What all the samples of one model share. `call` calls it, and `target` is what the user wrote."""

    def __init__(self, call: Callable[..., Any], target: Any, *, is_compiled: bool) -> None:
        self.call, self.target, self.is_compiled = call, target, is_compiled
        self.name: str = getattr(target, "__name__", type(target).__name__)
        self.key = f"{self.name}:{getattr(getattr(target, '__code__', None), 'co_firstlineno', 0)}"
        """Is the same for the same model on every rank."""
        self.modules = modules_of(target)
        inner = [module for outer in self.modules for module in outer.modules()]
        self._is_sharded = any(map(parallel.is_wrapper, inner)) and not all(
            map(_is_plain, weights_of(self.modules))
        )
        self.has_compiled_parts = any(map(tracing.is_compiled, inner))
        submodules = [module for module in inner if not parallel.is_machinery(module)]
        self._holders = [*submodules, *_configurations_of(submodules)]
        self._attributes = [vars(module).values() for module in self._holders]
        self._attribute_ids: list[int] = []
        self._settings: Settings = ()
        self._saved: list[weakref.ref[Tensor]] = []
        self._snapshot: Snapshot | None = None
        self._versions: list[tuple[weakref.ref[Tensor], int | None]] = []

    def settings(self) -> Settings:
        """Gives the same object for as long as no attribute is assigned."""
        ids = list(map(id, itertools.chain.from_iterable(self._attributes)))
        if ids != self._attribute_ids:
            self._attribute_ids, self._settings = ids, tuple(map(_plain_attributes, self._holders))
        return self._settings

    def save_weights(self, tensor_store: TensorStore, most_bytes: int) -> int:
        """Copies the weights that fit, before an optimizer changes them, and gives their size."""
        saved, size_bytes = [], 0
        for weight in weights_of(self.modules):
            if not self._is_sharded and _is_plain(weight) and size_bytes + weight.nbytes <= most_bytes:
                saved.append(weight)
                size_bytes += weight.nbytes
            else:
                self._versions.append((weakref.ref(weight), autograd.version_of(weight)))
        self._saved = list(map(weakref.ref, saved))
        self._snapshot = Snapshot([weight.detach() for weight in saved], tensor_store, lambda tensor: False)
        return size_bytes

    def has_unsaved_changes(self) -> bool:
        return bool(self.unsaved_changes())

    def unsaved_changes(self) -> list[Tensor]:
        alive = ((reference(), version) for reference, version in self._versions)
        return [w for w, version in alive if w is not None and autograd.version_of(w) != version]

    def load_weights(self) -> list[Tensor]:
        return self._snapshot.load().fresh(lambda storage: False) if self._snapshot else []

    @contextlib.contextmanager
    def as_it_was(self, settings: Settings, weights: list[Tensor]) -> Iterator[None]:
        """Gives the modules earlier settings and weights for a while, without writing to a tensor."""
        with contextlib.ExitStack() as undo:
            for module, attributes in zip(self._holders, settings, strict=True):
                held = vars(module)
                for name, value in attributes:
                    if name in held and held[name] is not value:
                        undo.callback(held.__setitem__, name, held[name])
                        held[name] = value
            for reference, earlier in zip(self._saved, weights, strict=True):
                if (weight := reference()) is not None and weight.is_leaf and weight.device == earlier.device:
                    undo.callback(setattr, weight, "data", weight.data)
                    weight.data = earlier
            yield


def _is_plain(weight: Tensor) -> bool:
    """Whether the weight is an ordinary tensor that fills its own storage, as FSDP's don't."""
    is_ordinary = (
        type(weight) in (Tensor, nn.Parameter) and has_strided_data(weight) and not weight.is_inference()
    )
    return is_ordinary and weight.nbytes == weight.untyped_storage().nbytes()
