"""Runs any code in a wider dtype, without changing or copying the tensors that it is given.

Each operator's inputs are widened as it runs, and casts to a narrow dtype give the wide one. Weights
therefore stay as they are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import is_view, map_leaves, tensors_in, written_by

_aten, _functional = torch.ops.aten, torch.nn.functional
_HALVES = (torch.float16, torch.bfloat16)
# On the CPU, these draw the same numbers in every dtype.
_DROPOUTS = (_aten.bernoulli_.float, _aten.bernoulli.p, _aten.native_dropout.default)
# These refuse mixed dtypes before any of their operators is dispatched.
_STRICT_FUNCTIONS = (
    _functional.scaled_dot_product_attention,
    _functional.prelu,
    _functional.bilinear,
    _functional.multi_head_attention_forward,
    *(getattr(torch, f"conv{kind}{axes}d") for kind in ("", "_transpose") for axes in (1, 2, 3)),
    torch.convolution,
    torch.tensordot,
    torch.rnn_tanh,
    torch.rnn_relu,
    torch.lstm,
    torch.gru,
    torch.allclose,
    torch.isclose,
)


class NotWidenedError(Exception):
    """The code would compute something else in a wider dtype."""


@contextlib.contextmanager
def widened(wide: torch.dtype) -> Iterator[None]:
    """`wide` is float32 or float64."""
    dtypes = dict.fromkeys(_HALVES, wide)
    if wide is torch.float64:
        dtypes |= {torch.float32: wide, torch.complex64: torch.complex128}
    with _Operators(dtypes), _Functions(dtypes):
        yield


def _widen(value: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    if isinstance(value, Tensor) and value.dtype in dtypes:
        return value.to(dtypes[value.dtype])
    return value


class _Functions(TorchFunctionMode):
    def __init__(self, dtypes: dict[torch.dtype, torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _STRICT_FUNCTIONS:
            args, kwargs = map_leaves(lambda value: _widen(value, self._dtypes), (args, kwargs))
        return func(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dtypes: dict[torch.dtype, torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tags = kwargs or {}, getattr(func, "tags", ())
        floats = [t for t in tensors_in((args, kwargs)) if t.is_floating_point() or t.is_complex()]
        is_subclass = any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)
        if floats and (is_subclass or func.namespace not in ("aten", "prims", "higher_order")):
            raise NotWidenedError(f"{func} isn't an ordinary operator on ordinary tensors")
        if floats and func is _aten.view.dtype and args[1] != args[0].dtype:
            raise NotWidenedError("it reinterprets the bits of a tensor")
        # In a backward pass, autograd casts each gradient to its tensor's dtype. Checkpoints enable grad.
        fits_a_gradient = (
            func is _aten._to_copy.default and autograd.is_in_backward() and not torch.is_grad_enabled()
        )
        if is_view(func) or torch.Tag.inplace_view in tags or fits_a_gradient:
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded not in tags or (func in _DROPOUTS and args[0].is_cpu):
            return self._run(func, args, kwargs)
        if not floats:
            return map_leaves(lambda value: _widen(value, self._dtypes), func(*args, **kwargs))
        before = _random_state(floats[0].device, kwargs.get("generator"))
        result = self._run(func, args, kwargs)
        if not torch.equal(before, _random_state(floats[0].device, kwargs.get("generator"))):
            raise NotWidenedError(f"{func} would draw other random numbers")
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        copies: dict[int, Tensor] = {}

        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                if id(value) not in copies:
                    copies[id(value)] = _widen(value, self._dtypes)
                return copies[id(value)]
            return self._dtypes.get(value, value) if isinstance(value, torch.dtype) else value

        wide_args, wide_kwargs = map_leaves(widen, (args, kwargs))
        if func in (_aten._softmax.default, _aten._log_softmax.default):
            wide_args = (*wide_args[:2], False)  # This flag is for half-precision inputs.
        result = func(*wide_args, **wide_kwargs)
        written = {id(copies[id(tensor)]): tensor for tensor in written_by(func, args, kwargs)}
        for tensor in written.values():
            if copies[id(tensor)] is not tensor:
                tensor.copy_(copies[id(tensor)])
        return map_leaves(lambda v: written[id(v)] if id(v) in written else _widen(v, self._dtypes), result)


def _random_state(device: torch.device, generator: torch.Generator | None) -> Tensor:
    if generator is not None:
        return generator.get_state()
    return (
        torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
    )
