"""Runs code that builds tensors, and gives it meta tensors once real ones would take much memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.compat.runtime.dispatch import is_view, map_leaves, tensors_in, written_by

_REAL_FLOAT_BYTES, _REAL_INTEGER_BYTES = 32 * 2**20, 128 * 2**20
"""Integers have their own allowance, because models branch on the values of masks and lengths."""


class MetaResults(TorchDispatchMode):
    """Views of real tensors stay real. With `allocates`, everything does, and is only counted."""

    def __init__(self, note_generator: Callable[[torch.Generator], None], *, allocates: bool) -> None:
        super().__init__()
        self.real_bytes = 0
        self.has_replaced = False
        self.gpu: torch.device | None = None
        """The GPU that the code has used or asked for, which this machine need not have."""
        self._note_generator = note_generator
        self._left_bytes: dict[bool, float] = {True: _REAL_FLOAT_BYTES, False: _REAL_INTEGER_BYTES}
        if allocates:
            self._left_bytes = dict.fromkeys(self._left_bytes, math.inf)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self, contextlib.nullcontext() if torch.cuda.is_available() else _CpuForCuda(self._note_device):
            yield

    def _note_device(self, device: torch.device | None) -> None:
        if device is not None and device.type == "cuda":
            self.gpu = torch.device("cuda", device.index or 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs, written = tensors_in((args, kwargs)), written_by(func, args, kwargs)
        for device in (*(tensor.device for tensor in inputs), kwargs.get("device")):
            self._note_device(device)
        if kwargs.get("generator") is not None:
            self._note_generator(kwargs["generator"])
        are_real = not any(tensor.is_meta for tensor in inputs)
        if is_view(func) or (written and are_real):
            return func(*args, **kwargs)
        if written and not written[0].is_meta:
            raise RuntimeError(f"{func} would write the values of a meta tensor to a real one.")
        try:
            result = _on_meta(func, args, kwargs)
        except Exception:
            if not are_real:
                raise
            return func(*args, **kwargs)  # The result depends on values, or the arguments are wrong.
        if not are_real:
            return result
        is_float = any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_in(result))
        size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(result))
        if size_bytes > self._left_bytes[is_float]:
            self.has_replaced = True
            return result
        self._left_bytes[is_float] -= size_bytes
        self.real_bytes += size_bytes
        return func(*args, **kwargs)


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def to_meta(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_meta:
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")

    args, kwargs = map_leaves(to_meta, (args, kwargs))
    settings = {"device": torch.device("meta"), "generator": None, "pin_memory": None}
    taken = (argument.name for argument in func._schema.arguments if argument.kwarg_only)
    return func(*args, **{**kwargs, **{name: settings[name] for name in taken if name in settings}})


class _CpuForCuda(TorchFunctionMode):
    """Puts on the CPU what is meant for a GPU. Torch would try to start CUDA before any operator runs."""

    def __init__(self, note_device: Callable[[torch.device], None]) -> None:
        super().__init__()
        self._note_device = note_device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.cuda:
            func, args = Tensor.to, (args[0], (args[1] if args[1:] else kwargs.pop("device", None)) or "cuda")
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if func is Tensor.to and args[1:] and self._is_gpu(args[1]):
            args, kwargs["copy"] = (args[0], "cpu", *args[2:]), True
        elif self._is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)

    def _is_gpu(self, named: object) -> bool:
        if not isinstance(named, str | torch.device) and type(named) is not int:
            return False
        device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
        self._note_device(device)
        return device.type == "cuda"
