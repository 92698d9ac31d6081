"""Runs the user's code on fake tensors, which have shapes but take no memory.

Small tensors stay real if they depend on no weight or floating-point input. Examples are token ids, masks,
positions and counters. Libraries branch on their values, and some take another path if they are fake.
"""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.compat import patches
from workbench.compat.runtime.dispatch import (
    has_strided_data,
    is_view,
    map_leaves,
    operator_name,
    plain_parts,
    tensors_in,
    unobserved,
    written_by,
)
from workbench.compat.runtime.subclasses import is_wrapper

_LARGEST_REAL_BYTES, _LARGEST_TABLE_BYTES = 16 * 2**20, 64 * 2**10
_WITHOUT_META_KERNEL = ("_fused_sgd_", "_fused_adagrad_")
"""These update their arguments in place, and return nothing."""
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_SHAPE_RULE = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)


class _WithFakeTensor(collections.UserList[type]):
    """A view of one of torch's lists of types. DTensor appends itself to those when it is imported."""

    def __init__(self, types: list[type]) -> None:
        self.data = types

    def __contains__(self, kind: object) -> bool:
        return kind is FakeTensor or kind in self.data


@contextlib.contextmanager
def foreach_takes_fakes() -> Iterator[None]:
    """Lets optimizers and gradient clipping choose foreach for fake tensors, as they do for real ones."""
    with contextlib.ExitStack() as stack:
        for target in patches.FOREACH_TYPES:
            stack.enter_context(patches.wrapped(target, _WithFakeTensor))
        yield


class Fakes(TorchDispatchMode):
    """A dispatch mode that substitutes fake tensors for the user's. Meta tensors count as being on `device`.

    With `moves_all`, so do the tensors of every other device.

    ``guessed(False)`` is called when the code reads a number from a fake tensor, and gets NaN instead.
    ``guessed(True)`` is called when it reads a number that was drawn at random.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(
        self, device: torch.device, guessed: Callable[[bool], None], *, moves_all: bool = False
    ) -> None:
        super().__init__()
        self._device, self._guessed, self._moves_all = device, guessed, moves_all
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._largest_real_bytes = _LARGEST_REAL_BYTES
        self._substitutes: dict[int, tuple[Tensor, Tensor]] = {}
        self._storages: dict[int, UntypedStorage] = {}
        self._real: weakref.WeakKeyDictionary[UntypedStorage, bool] = weakref.WeakKeyDictionary()
        """The real storages that this mode made, each with whether it still holds the right values."""
        self._random: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def originals(self) -> list[Tensor]:
        return [original for original, _ in self._substitutes.values()]

    def device_of(self, tensor: Tensor) -> torch.device:
        """Returns the device whose memory the tensor would take in a real step."""
        return tensor.device

    def users_code(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for the code that is estimated, as opposed to the workbench's own."""
        return contextlib.nullcontext()

    def substitute_for(self, value: Any) -> Any:
        """Returns the fake tensor or small real copy for a user's tensor. Other values are unchanged."""
        if not isinstance(value, Tensor) or isinstance(value, FakeTensor):
            return value
        if torch._C._functorch.is_functorch_wrapped_tensor(value):
            return value
        if id(value) not in self._substitutes:
            with torch._C.DisableTorchFunction(), unobserved():
                parts = plain_parts(value, fakes=True)
                if any(isinstance(p, FakeTensor) or p.untyped_storage() in self._real for p in parts):
                    return value
                with torch.inference_mode(False), torch.no_grad():
                    self._substitutes[id(value)] = value, self._make_substitute(value)
        return self._substitutes[id(value)][1]

    def _make_substitute(self, tensor: Tensor) -> Tensor:
        is_plain = has_strided_data(tensor) or (
            tensor.is_meta and type(tensor) in (Tensor, torch.nn.Parameter)
        )
        if not is_plain:
            return self._mode.from_tensor(tensor, static_shapes=True)
        device = self._device if tensor.is_meta or self._moves_all else tensor.device
        is_integer_or_scalar = not (tensor.is_floating_point() or tensor.is_complex()) or tensor.dim() == 0
        if (
            is_integer_or_scalar
            and not (tensor.is_meta or tensor.requires_grad)
            and tensor.nbytes <= _LARGEST_REAL_BYTES
        ):
            copy = tensor.detach().to(device, copy=True)
            self._real[copy.untyped_storage()] = True
            return copy
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            self._storages[storage._cdata] = UntypedStorage(storage.nbytes(), device="meta")
        meta = torch.empty(0, dtype=tensor.dtype, device="meta")
        meta.set_(self._storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
        fake = FakeTensor(self._mode, meta, device)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(fake, tensor.requires_grad)
        return fake.requires_grad_(tensor.requires_grad)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # Fake tensors log a traceback for each error, which they also raise.
        foreach = contextlib.nullcontext() if self._device.type == "cpu" else foreach_takes_fakes()
        with patches.replaced(patches.FAKE_TENSOR_LOG_DISABLED, True), foreach, self:
            yield

    @contextlib.contextmanager
    def only_tables_real(self) -> Iterator[None]:
        """Lowers the size limit for real tensors. An optimizer's many small states would otherwise add up."""
        self._largest_real_bytes = _LARGEST_TABLE_BYTES
        try:
            yield
        finally:
            self._largest_real_bytes = _LARGEST_REAL_BYTES

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if func is torch.ops.aten.lift_fresh.default and has_strided_data(args[0]):
            self._real[args[0].untyped_storage()] = True
        args, kwargs = map_leaves(self.substitute_for, (args, kwargs or {}))
        if kwargs.get("device") is not None and kwargs["device"].type == "meta":
            kwargs["device"] = self._device
        if func.namespace == "aten" and operator_name(func) in _WITHOUT_META_KERNEL:
            return None
        inputs = tensors_in((args, kwargs))
        are_real = not any(isinstance(tensor, FakeTensor) or is_wrapper(tensor) for tensor in inputs)
        if func.namespace == "profiler" or (are_real and inputs and is_view(func)):
            return func(*args, **kwargs)
        are_known = (
            are_real
            and self._can_run(func, args)
            and all(self._real.get(t.untyped_storage(), False) for t in inputs if has_strided_data(t))
        )
        try:
            with self._mode:
                result = func(*args, **kwargs)
        except NEEDS_VALUES:
            if are_known:
                return self._run_on_real_tensors(func, args, kwargs)
            if func is not torch.ops.aten._local_scalar_dense.default or not args[0].is_floating_point():
                raise
            self._guessed(False)
            return math.nan
        if (
            are_known
            and sum(t.numel() * t.element_size() for t in tensors_in(result)) <= self._largest_real_bytes
        ):
            return self._run_on_real_tensors(func, args, kwargs)
        for tensor in written_by(func, args, kwargs):
            if not (isinstance(tensor, FakeTensor) or is_wrapper(tensor)):
                self._real[tensor.untyped_storage()] = False
                result = tensor if isinstance(result, Tensor) else result
        return result

    def _can_run(self, func: Any, args: Sequence[Any]) -> bool:
        """A collective never runs: its result depends on the other ranks, which would wait for it."""
        return "c10d" not in func.namespace

    def _run_on_real_tensors(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        read = (t.untyped_storage() for t in tensors_in((args, kwargs)) if has_strided_data(t))
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) or any(
            storage in self._random for storage in read
        )
        for tensor in filter(has_strided_data, tensors_in(result)):
            self._real[tensor.untyped_storage()] = True
            if is_random:
                self._random.add(tensor.untyped_storage())
        if is_random and func is torch.ops.aten._local_scalar_dense.default:
            self._guessed(True)
        return result
