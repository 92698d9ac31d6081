"""Observes each operator as it runs, and finds the arguments that it writes to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses import FakeTensor
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

from workbench.compat import patches

unobserved = _disable_current_modes
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
map_leaves = pytree.tree_map
flatten, unflatten = pytree.tree_flatten, pytree.tree_unflatten
# Fake and jagged tensors answer these in Python. Autograd asks them while it holds the tensor's lock.
_METADATA_QUERIES = frozenset(
    (
        torch.ops.prim.device,
        torch.ops.prim.layout,
        *(
            getattr(torch.ops.aten, prefix + name)
            for name in ("size", "stride", "numel", "storage_offset", "is_contiguous")
            for prefix in ("", "sym_")
        ),
        torch.ops.aten.dim,
        torch.ops.aten.is_strides_like_format,
        torch.ops.aten.is_non_overlapping_and_dense,
    )
)
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class OperatorObserver(TorchDispatchMode):
    """A context in which `before` and `ran` see the tensors of every operator, backward ones too."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Without this, compiled code that is called inside the mode runs eagerly, and does so from then on.
        return True

    def is_observing(self) -> bool:
        """It isn't in other threads, under `unobserved`, or inside `before` and `ran`."""
        return self in _python_dispatch._get_current_dispatch_mode_stack()

    def before(self, read: list[Tensor], written: list[Tensor], generator: torch.Generator | None) -> None:
        pass

    def before_opaque(self, tensors: list[Tensor]) -> None:
        """Follows `before` for a Triton kernel in a graph, which may write to any of its arguments."""

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        pass

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "_overloadpacket", None) in _METADATA_QUERIES:
            return func(*args, **kwargs)
        read = tensors_in((args, kwargs))
        if func is torch.ops.aten.lift_fresh.default and args[0].untyped_storage().resizable():
            read = []  # The argument is the new tensor of torch.tensor(...), so nothing is read.
        self.before(read, written_by(func, args, kwargs), kwargs.get("generator"))
        if operator_name(func) == "triton_kernel_wrapper_mutation":
            self.before_opaque(read)
        result = func(*args, **kwargs)
        self.ran(func, args, kwargs, result, read, tensors_in(result))
        return result


@contextlib.contextmanager
def without_modes() -> Iterator[list[TorchDispatchMode]]:
    """Suspends the active dispatch modes, and yields them for `under_modes`.

    Under most modes, Dynamo neither compiles nor runs compiled code.
    """
    with unobserved() as modes, patches.replaced(patches.IS_IN_DISPATCH_MODE, False):
        _python_dispatch.set_is_in_mode_without_ignore_compile_internals(False)
        try:
            yield modes[::-1]
        finally:
            hides = any(not mode.ignore_compile_internals() for mode in modes)
            _python_dispatch.set_is_in_mode_without_ignore_compile_internals(hides)


@contextlib.contextmanager
def under_modes(modes: Sequence[TorchDispatchMode]) -> Iterator[None]:
    """Activates the modes without calling ``__enter__``, which would reset a mode such as a FLOP counter."""
    with contextlib.ExitStack() as stack:
        for mode in modes:
            _python_dispatch._push_mode(mode)
            stack.callback(_python_dispatch._pop_mode)
        yield


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def named_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the arguments that have their default."""
    return {**dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)), **kwargs}


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    schema = getattr(func, "_schema", None)
    if schema is None:
        return []
    values = named_arguments(func, args, kwargs)
    names = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    # Collectives write to their first argument without declaring it.
    if schema.name.startswith("c10d::") and schema.name != "c10d::send":
        names.append(schema.arguments[0].name)
    # The normalisation operators update their statistics without declaring it.
    updates_statistics = values.get("training", values.get("use_input_stats", True))
    if "running_mean" in values and updates_statistics and "backward" not in schema.name:
        names += ["running_mean", "running_var"]
    return tensors_in([values.get(name) for name in names])


def plain_parts(tensor: Tensor, *, fakes: bool = False) -> list[Tensor]:
    """Returns the strided tensors that hold the data: `tensor`, or those in a subclass or sparse tensor."""
    if is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [
            part for value in inner if isinstance(value, Tensor) for part in plain_parts(value, fakes=fakes)
        ]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return [tensor] if has_strided_data(tensor) or (fakes and is_fake(tensor)) else []


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in _SPARSE_LAYOUTS


def refill_sparse(tensor: Tensor, earlier: Tensor) -> None:
    """Gives a sparse tensor the indices and values of another, which may have more or fewer of them."""
    with torch.no_grad():
        if not tensor.is_sparse:
            tensor.resize_as_sparse_(earlier)
        tensor.copy_(earlier)


def storages_in(tree: Any) -> list[UntypedStorage]:
    return [part.untyped_storage() for tensor in tensors_in(tree) for part in plain_parts(tensor)]


def has_strided_data(tensor: Tensor) -> bool:
    """Whether a storage, sizes, strides and an offset fully describe the tensor's values."""
    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor._is_zerotensor()
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not special and not wrapper and torch._C._has_storage(tensor)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def operator_name(func: Any) -> str:
    return str(getattr(func, "overloadpacket", func).__name__)


def exposes_values(func: Any, read: Sequence[Tensor]) -> bool:
    """Whether the operator gives its inputs' values to Python, or a result whose shape depends on them."""
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in read[1:])
    tags = getattr(func, "tags", ())
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def is_view(func: Any) -> bool:
    return bool(getattr(func, "is_view", False)) or func is torch.ops.aten._unsafe_view.default


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is not a view, and fills its memory without gaps."""
    return not tensor._is_view() and is_non_overlapping_and_dense_or_false(tensor)


def convolution_backend(source: Tensor, weight: Tensor, settings: Sequence[Any]) -> str:
    """Names the backend that torch picks. `settings` are ``aten.convolution``'s arguments from the stride."""
    return str(torch._C._select_conv_backend(source, weight, None, *settings).name)
