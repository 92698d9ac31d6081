"""Runs CUDA's autocast and composite operators from a dispatch key above autograd.

A torch function mode sees only the outermost call, so it would miss the ``nll_loss`` in ``cross_entropy``. A
dispatch mode comes too late, after autograd has saved its tensors. The key is the autocast key of a device
for which torch has no kernels, and it is on for this thread only.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.library import _scoped_library, fallthrough_kernel

from workbench.compat import patches
from workbench.compat.fake_cuda.autocast_casts import Casts, policies
from workbench.compat.fake_cuda.operators import Composite
from workbench.compat.fake_cuda.placement import HOST, Placement

_KEY = torch._C.DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_CUDA_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)


@contextlib.contextmanager
def intercepting(placement: Placement, casts: Casts, composites: Mapping[str, Composite]) -> Iterator[None]:
    def kernel(name: str, func: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch._C.DisableTorchFunction())
            if name in policies() and torch.is_autocast_enabled("cuda"):
                # As in torch, the operators that this one is made of aren't cast again.
                stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_CUDA_AUTOCAST))
                func, args, kwargs = casts.apply(policies()[name], func, args, kwargs)
                return func(*args, **kwargs)
            if name in composites and placement.device_of(args[0]) != HOST:
                result = composites[name](*args, **kwargs)
                if result is not None:
                    return result
            return func.redispatch(keys.remove(_KEY), *args, **kwargs)

    with _scoped_library("_", "IMPL") as others, _scoped_library("aten", "IMPL") as library:
        others.fallback(fallthrough_kernel, _KEY.name)
        for name in {*policies(), *composites}:
            packet, _, overload = name.partition(".")
            func = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, functools.partial(kernel, name, func), _KEY.name, with_keyset=True)
        with (
            patches.wrapped(patches.HIGHER_ORDER_KEYS, _without_the_key),
            torch._C._IncludeDispatchKeyGuard(_KEY),
            torch._C._SetExcludeDispatchKeyGuard(_KEY, False),
        ):
            yield


def _without_the_key(compute_keys: Callable[..., Any]) -> Callable[..., Any]:
    """Operators such as ``torch.cond`` are dispatched in Python, where the fallback doesn't apply."""
    return lambda *args, **kwargs: compute_keys(*args, **kwargs).remove(_KEY)
