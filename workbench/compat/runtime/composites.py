"""Lists the operators that a composite operator, such as ``einsum``, is made of.

Autograd takes a composite apart before a dispatch mode sees it. In inference mode, it arrives whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.compat.runtime.dispatch import map_leaves, unobserved

Call = tuple[Any, Any, Any, Any]
"""An operator, its arguments, its keyword arguments and its result."""


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result


def parts_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Call]:
    """Runs it on meta tensors. The list is empty if it is no composite, or needs values."""
    if not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return []

    def on_meta(value: Any) -> Any:
        is_tensor = isinstance(value, Tensor)
        return torch.empty(value.shape, dtype=value.dtype, device="meta") if is_tensor else value

    try:
        with unobserved(), torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
            args, kwargs = map_leaves(on_meta, (args, kwargs))
            with _Recorder() as recorder:
                func(*args, **kwargs)
    except (RuntimeError, TypeError):
        return []
    return [call for call in recorder.calls if call[0] is not func]
