"""The global settings that decide what a graph computes: grad mode, autocast, precision and the like."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_CUDNN_NAMES = re.compile(r"conv(olution|\dd|_t)|rnn|lstm|gru")
_cuda, _cudnn = torch.backends.cuda, torch.backends.cudnn


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "anomaly_detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "flash_attention": (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "efficient_attention": (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    "math_attention": (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    "cudnn_attention": (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "cudnn": _attribute(_cudnn, "enabled"),
    "cudnn_benchmark": _attribute(_cudnn, "benchmark"),
    "cudnn_tf32": _attribute(_cudnn, "allow_tf32"),
    "mkldnn": _attribute(torch.backends.mkldnn, "enabled"),
}


# The newer way to choose the precision of float32 work. The older setters above change these too.
_FP32_OWNERS = {
    "cuda_matmul": _cuda.matmul,
    **{f"mkldnn_{name}": getattr(torch.backends.mkldnn, name) for name in ("matmul", "conv")},
}


def _read(name: str) -> Any:
    try:
        return _SETTINGS[name][0]()
    except RuntimeError:  # torch refuses its older precision getters once the newer setters were used
        return None


@dataclass(frozen=True)
class Ambient:
    grad_enabled: bool
    inference_mode: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    autocast_cache: bool
    settings: tuple[tuple[str, Any], ...]
    fp32_precisions: tuple[tuple[str, str], ...] = ()

    @classmethod
    def current(cls) -> Ambient:
        autocasting = (device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device))
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple((device, torch.get_autocast_dtype(device)) for device in autocasting),
            torch.is_autocast_cache_enabled(),
            tuple((name, _read(name)) for name in _SETTINGS),
            tuple((name, owner.fp32_precision) for name, owner in _FP32_OWNERS.items()),
        )

    def for_backward(self) -> Ambient:
        """Backward passes belong outside autocast: each operator runs in the dtype of its forward."""
        return dataclasses.replace(self, autocast=())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Applies these settings. The previous ones are restored, whatever the code changes or raises."""
        outer = Ambient.current()
        depth = _autocast_depth()
        dtypes = {device: torch.get_autocast_dtype(device) for device in _AUTOCAST_DEVICES}
        with torch.inference_mode(self.inference_mode):
            try:
                self._assign(outer)
                # As in `with torch.autocast`, casts of weights are cached for this call only.
                torch.clear_autocast_cache()
                if self.autocast:
                    torch.autocast_increment_nesting()
                yield
            finally:
                # An error inside a graph can leave the graph's own autocast open.
                while _autocast_depth() > depth:
                    torch.autocast_decrement_nesting()
                torch.clear_autocast_cache()
                outer._assign(Ambient.current())  # noqa: SLF001
                for device, dtype in dtypes.items():
                    torch.set_autocast_dtype(device, dtype)

    def _assign(self, now: Ambient) -> None:
        torch.set_grad_enabled(self.grad_enabled)
        dtypes = dict(self.autocast)
        for device in _AUTOCAST_DEVICES:
            torch.set_autocast_enabled(device, device in dtypes)
            if device in dtypes:
                torch.set_autocast_dtype(device, dtypes[device])
        torch.set_autocast_cache_enabled(self.autocast_cache)
        for (name, wanted), (_, actual) in zip(self.settings, now.settings, strict=True):
            if wanted != actual and wanted is not None:
                _SETTINGS[name][1](wanted)
        for name, wanted in self.fp32_precisions:
            if _FP32_OWNERS[name].fp32_precision != wanted:
                _FP32_OWNERS[name].fp32_precision = wanted

    def uses_tf32(self, *, with_cudnn: bool) -> bool:
        """Whether float32 products may be computed with about half of float32's digits.

        By default only cuDNN does that. `with_cudnn` says that the work has a convolution or an RNN on a GPU.
        """
        settings = dict(self.settings)
        in_cudnn = with_cudnn and settings["cudnn"] and settings["cudnn_tf32"] is not False
        return in_cudnn or settings["matmul_precision"] != "highest"

    def as_code(self) -> list[str]:
        """The grad mode and autocast state, as context managers in a script."""
        grad = "inference_mode" if self.inference_mode else "enable_grad" if self.grad_enabled else "no_grad"
        return [
            f"torch.{grad}()",
            *(f"torch.autocast({device!r}, {dtype})" for device, dtype in self.autocast),
        ]

    def __str__(self) -> str:
        grad = "inference mode" if self.inference_mode else "grad" if self.grad_enabled else "no grad"
        casts = (f"autocast {device} {str(dtype).removeprefix('torch.')}" for device, dtype in self.autocast)
        return ", ".join([grad, *casts])


def is_cudnn_work(name: str, devices: Iterable[torch.device]) -> bool:
    """Whether an operator or function of this name, with tensors on these devices, may run in cuDNN."""
    return bool(_CUDNN_NAMES.search(name)) and any(device.type == "cuda" for device in devices)


def is_autocasting_to(result: torch.Tensor) -> bool:
    """Inside an operator autocast seems to be off, but the depth of its contexts still shows."""
    kind = result.device.type
    return (
        kind in _AUTOCAST_DEVICES and _autocast_depth() > 0 and torch.get_autocast_dtype(kind) == result.dtype
    )


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
