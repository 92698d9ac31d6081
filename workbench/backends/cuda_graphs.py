"""Replays any backend's compiled code as a CUDA graph, which saves the cost of launching kernels."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.backends.backend import Backend
from workbench.backends.cuda_recording import Recording, Role
from workbench.compat.dynamo.tracing import as_traced
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import compilers
from workbench.compat.runtime.cuda_capture import Capturer
from workbench.errors import UnavailableError
from workbench.split import fingerprint

SUFFIX = "+cudagraph"


def graphed(backend: Backend) -> Backend:
    owner = _Owner()

    def start(device: torch.device) -> None:
        compilers.require_cuda(device)
        if backend.cuda_graphs:
            raise UnavailableError(
                "This backend already uses CUDA graphs, and one can't be recorded inside another."
            )
        if backend.start is not None:
            backend.start(device)

    def compile(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        inputs = module.graph.find_nodes(op="placeholder")
        roles = [Role(graph_meta.is_weight(node), graph_meta.is_written(node)) for node in inputs]
        return _Graphed((backend.compile or as_traced)(module, example_inputs), roles, owner)

    name = backend.name and backend.name + SUFFIX
    script = backend.script and dataclasses.replace(backend.script, as_cuda_graph=True)
    own = {"name": name, "script": script, "release": owner.release, "settings": backend.settings}
    return Backend(compile, start, cuda_graphs=True, **own)  # type: ignore[arg-type]


class _Owner:
    """Holds one backend's CUDA graphs, so that they end at `release` and not when garbage is collected."""

    def __init__(self) -> None:
        self.users: weakref.WeakSet[_Graphed] = weakref.WeakSet()
        self._capturers: dict[torch.device, Capturer] = {}

    def capturer(self, device: torch.device) -> Capturer:
        if device not in self._capturers:
            self._capturers[device] = Capturer(device)
        return self._capturers[device]

    def release(self) -> None:
        for user in self.users:
            user.forget()
        while self._capturers:
            self._capturers.popitem()[1].close()


class _Graphed:
    """Records a CUDA graph at the first call with each set of sizes and weights.

    A CUDA graph reads weights from their own memory, so different weights need their own graph.
    """

    def __init__(self, compiled: Callable[..., Any], roles: Sequence[Role], owner: _Owner) -> None:
        self._compiled, self._roles, self._owner = compiled, roles, owner
        self._weights = [position for position, role in enumerate(roles) if role.is_weight]
        self._others = [position for position, role in enumerate(roles) if not role.is_weight]
        self._recordings: dict[object, Recording] = {}
        owner.users.add(self)

    def __call__(self, *inputs: Any) -> Any:
        addresses = tuple(inputs[position].data_ptr() for position in self._weights)
        key = addresses, tuple(fingerprint.sizes_of([inputs[position] for position in self._others]))
        if key not in self._recordings:
            capturer = self._owner.capturer(_device_of(inputs))
            self._recordings[key] = Recording(self._compiled, inputs, self._roles, capturer)
        return self._recordings[key](inputs)

    def forget(self) -> None:
        while self._recordings:
            self._recordings.popitem()[1].close()


def _device_of(inputs: Sequence[Any]) -> torch.device:
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if not all(tensor.is_cuda for tensor in tensors):
        raise UnavailableError("An input is on the CPU, where a CUDA graph would not see it change.")
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise UnavailableError("The inputs are on several GPUs, and a CUDA graph records the work of one.")
    return devices.pop() if devices else torch.device("cuda", torch.cuda.current_device())
