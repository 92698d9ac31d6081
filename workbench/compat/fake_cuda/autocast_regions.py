"""Lets ``torch.autocast`` turn CUDA's autocast on and off, also on a machine without CUDA.

A region for the CPU counts as one for CUDA, because code that picks its device at run time names the CPU
here. So both devices' flags always have the same value, and checkpoints, which restore both, agree with them.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from workbench.compat import patches
from workbench.compat.fake_cuda.notices import Notice, Notify

DEVICES = ("cpu", "cuda")


def dtype_around(notify: Notify) -> torch.dtype | None:
    """Returns the dtype of the autocast region that the caller is in, or None outside one."""
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    if torch.is_autocast_enabled("cpu"):
        notify(Notice.CPU_AUTOCAST)
        return torch.get_autocast_dtype("cpu")
    torch.autocast_increment_nesting()
    # A region that torch has disabled for want of CUDA still sets the dtype and counts as a level.
    if torch.autocast_decrement_nesting() == 0 or torch.cuda.is_available():
        return None
    notify(Notice.AUTOCAST_ASSUMED_ON, str(dtype := torch.get_autocast_dtype("cuda")))
    return dtype


class Regions:
    def __init__(self, notify: Notify) -> None:
        self._notify, self._thread = notify, threading.get_ident()
        self._wanted: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._outer: list[list[tuple[bool, torch.dtype]]] = []

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        with (
            patches.wrapped(patches.AUTOCAST_INIT, self._initializing),
            patches.wrapped(patches.AUTOCAST_ENTER, self._entering),
            patches.wrapped(patches.AUTOCAST_EXIT, self._exiting),
        ):
            yield

    def _is_ours(self, device_type: str) -> bool:
        return device_type in DEVICES and threading.get_ident() == self._thread

    def _initializing(self, init: Callable[..., None]) -> Callable[..., None]:
        def run(
            region: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
        ) -> None:
            if self._is_ours(device_type) and device_type == "cuda" and not torch.cuda.is_available():
                self._wanted[region], enabled = enabled, False
            init(region, device_type, dtype, enabled, cache_enabled)

        return run

    def _entering(self, enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(region: Any) -> Any:
            if not self._is_ours(region.device):
                return enter(region)
            is_on = self._is_on(region)
            self._outer.append([(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in DEVICES])
            result = enter(region)
            _assign([(is_on, region.fast_dtype)] * len(DEVICES))
            return result

        return run

    def _exiting(self, leave: Callable[..., Any]) -> Callable[..., Any]:
        def run(region: Any, *error: Any) -> Any:
            result = leave(region, *error)
            if self._is_ours(region.device) and self._outer:
                _assign(self._outer.pop())
            return result

        return run

    def _is_on(self, region: Any) -> bool:
        if region in self._wanted:
            return self._wanted[region]
        if region.device == "cpu" and region._enabled and not torch.is_autocast_enabled("cuda"):
            self._notify(Notice.CPU_AUTOCAST)
        if region.device == "cpu" or torch.cuda.is_available():
            return bool(region._enabled)
        # The region was made before the estimate, as a decorator is, and torch kept no record of `enabled`.
        # One that is meant to turn autocast off has no reason to name a dtype.
        if torch.is_autocast_enabled("cuda"):
            return bool(region.fast_dtype == torch.bfloat16)
        if region.fast_dtype == torch.bfloat16:
            self._notify(Notice.AUTOCAST_ASSUMED_ON, str(region.fast_dtype))
            return True
        self._notify(Notice.AUTOCAST_ASSUMED_OFF)
        return False


def _assign(states: list[tuple[bool, torch.dtype]]) -> None:
    for device, (is_on, dtype) in zip(DEVICES, states, strict=True):
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, dtype)
