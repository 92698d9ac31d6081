"""Answers the Python calls that name a device or ask for one, so that torch's C++ never sees CUDA."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OperatorBase, OpOverloadPacket
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

from workbench.compat.fake_cuda.notices import Notice, Notify
from workbench.compat.fake_cuda.placement import HOST, Placement
from workbench.compat.runtime.dispatch import tensors_in

_QUERIES: dict[Any, Callable[[torch.device], Any]] = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cuda.__get__: lambda device: device != HOST,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda device: device == HOST,  # type: ignore[attr-defined]
    Tensor.is_meta.__get__: lambda _: False,  # type: ignore[attr-defined]
    Tensor.get_device: lambda device: -1 if device == HOST else device.index,
}
_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


class DeviceCalls(TorchFunctionMode):
    """In this mode ``x.device`` is the GPU, and ``x.cuda()`` or ``torch.ones(3, device="cuda")`` work."""

    def __init__(self, placement: Placement, notify: Notify) -> None:
        super().__init__()
        self._placement, self._notify = placement, notify

    def is_listening(self) -> bool:
        """Whether a call would reach this mode now. It wouldn't while torch runs an earlier call."""
        return torch._C._is_torch_function_mode_enabled() and self in _get_current_function_mode_stack()

    def listening_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function through which torch calls the user's code, such as a backward pass or a hook."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with torch._C._EnableTorchFunction(), self.listening():
                return function(*args, **kwargs)

        return run

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.nullcontext() if self in _get_current_function_mode_stack() else self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # torch.cond and the like trace their branches.
            return func(*args, **(kwargs or {}))
        if func in _QUERIES:
            return _QUERIES[func](self._placement.device_of(args[0]))
        call, device = self._on_the_cpu(func, args, dict(kwargs or {}))
        with self._placement.requesting(device), torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST):
            return call()

    def _on_the_cpu(
        self, func: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Callable[[], Any], torch.device | None]:
        """Returns the call to make instead, and the device on which its result counts as being."""
        if func is Tensor.pin_memory:
            return args[0].clone, HOST
        if func in (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as) and (
            device := self._destination(func, args, kwargs)
        ):
            return self._move(args, kwargs, device), device
        named = kwargs.get("device") if func is not torch._C._nn._parse_to else None
        if named is None and func in _device._device_constructors() and not tensors_in(args):
            named = _device.CURRENT_DEVICE or HOST
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if named is None:
            return functools.partial(func, *args, **kwargs), None
        device = self._resolved(named)
        # An operator's arguments come from C++, where "cpu" may stand for either device.
        is_unknown = device == HOST and isinstance(func, OperatorBase | OpOverloadPacket)
        return functools.partial(func, *args, **{**kwargs, "device": HOST}), None if is_unknown else device

    def _destination(self, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
        if func is Tensor.cpu:
            return HOST
        named = args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("other"))
        if isinstance(named, Tensor):
            return self._placement.device_of(named)
        if named is None or isinstance(named, torch.dtype | type):
            return self._placement.gpu if func is Tensor.cuda else None
        device = self._resolved(named)
        # `batch.to(device)` names the CPU where there is no GPU, and the batch is on the GPU already.
        return self._placement.gpu if device == HOST and self._placement.predates_step(args[0]) else device

    def _move(self, args: Any, kwargs: dict[str, Any], device: torch.device) -> Callable[[], Any]:
        tensor, dtype = args[0], None
        for value in (*args[1:], *kwargs.values()):
            if isinstance(value, torch.dtype | Tensor):
                dtype = value if isinstance(value, torch.dtype) else value.dtype
        return functools.partial(
            tensor.to,
            HOST,
            dtype,
            copy=kwargs.get("copy", False) or device != self._placement.device_of(tensor),
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )

    def _resolved(self, named: torch.device | str | int) -> torch.device:
        device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
        if device.type == "cuda" and device.index not in (None, self._placement.gpu.index):
            self._notify(Notice.OTHER_GPU, str(device))
        return HOST if device.type == "cpu" else self._placement.gpu
