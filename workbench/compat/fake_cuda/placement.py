"""Records which tensors would be on the GPU and which on the host, although torch has them all on the CPU."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from workbench.compat.fake_cuda.notices import Notice, Notify
from workbench.compat.runtime.dispatch import operator_name, plain_parts, tensors_in

HOST = torch.device("cpu")
_TAKE_HOST_TENSORS = frozenset(
    ("copy_", "_foreach_copy_", "index", "index_put", "index_put_", "_index_put_impl_")
)
"""The operators to which CUDA lets code pass tensors of both devices, other than scalars."""


class Placement:
    """A tensor is on `gpu`, unless the step asked for the host or computed it from host tensors alone."""

    def __init__(self, gpu: torch.device, notify: Notify) -> None:
        self.gpu, self._notify = gpu, notify
        self._devices: weakref.WeakKeyDictionary[UntypedStorage, torch.device] = weakref.WeakKeyDictionary()
        self._requested: torch.device | None = None

    def device_of(self, tensor: Tensor) -> torch.device:
        return next((self._devices.get(storage, self.gpu) for storage in _storages(tensor)), self.gpu)

    def predates_step(self, tensor: Tensor) -> bool:
        return not any(storage in self._devices for storage in _storages(tensor))

    def put(self, tensor: Tensor, device: torch.device) -> None:
        self._devices.update(dict.fromkeys(_storages(tensor), device))

    @contextlib.contextmanager
    def requesting(self, device: torch.device | None) -> Iterator[None]:
        """Places new tensors on `device`. With None, they go where their operator's inputs are."""
        outer, self._requested = self._requested, device
        try:
            yield
        finally:
            self._requested = outer

    def follow(self, func: Any, inputs: list[Tensor], result: Any) -> None:
        """Places the results of an operator that has just run."""
        on_host = [tensor for tensor in inputs if self.device_of(tensor) == HOST]
        if 0 < len(on_host) < len(inputs) and operator_name(func) not in _TAKE_HOST_TENSORS:
            # CUDA would raise, so this is code whose `device` variable is "cpu" for want of a GPU.
            for tensor in on_host:
                if tensor.dim() > 0 and tensor.numel() > 0:
                    self.put(tensor, self.gpu)
                    self._notify(Notice.MIXED_DEVICES)
        device = self._requested or (HOST if inputs and len(on_host) == len(inputs) else self.gpu)
        is_new_tensor = func is torch.ops.aten.lift_fresh.default
        old = set() if is_new_tensor else {storage for tensor in inputs for storage in _storages(tensor)}
        for tensor in tensors_in(result):
            self._devices.update({storage: device for storage in _storages(tensor) if storage not in old})


def _storages(tensor: Tensor) -> list[UntypedStorage]:
    with torch._C.DisableTorchFunction():
        return [part.untyped_storage() for part in plain_parts(tensor, fakes=True)]
