"""Saves the inputs of a graph at the moment of a call, and makes equal tensors for each replay.

Whole storages are copied, so that strides, offsets and memory shared between inputs are all preserved.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from workbench.compat.distributed import parallel
from workbench.compat.runtime import autograd, subclasses
from workbench.compat.runtime.dispatch import has_strided_data
from workbench.errors import WorkbenchError
from workbench.state.layout import Layout
from workbench.state.tensor_store import StoredBytes, TensorStore, bytes_of


@dataclass(frozen=True, eq=False)
class _Slot:
    storage: int
    layout: Layout
    requires_grad: bool
    is_leaf: bool
    type: type[Tensor]
    is_conjugate: bool


@dataclass(frozen=True, eq=False)
class _Wrapper:
    """A subclass that wraps other tensors, as a DTensor does."""

    inner: list[_Slot | _Wrapper | _Opaque]
    wrap: Callable[[Sequence[Tensor]], Tensor]
    requires_grad: bool
    is_leaf: bool


@dataclass(frozen=True, eq=False)
class _Opaque:
    """A sparse, nested or lazily negated tensor, which is replayed as a clone."""

    tensor: Tensor
    requires_grad: bool


class Snapshot:
    """Saves `values` as they are now. If `borrow` accepts a tensor, its storage is shared, not copied."""

    def __init__(
        self, values: Sequence[Any], tensor_store: TensorStore, borrow: Callable[[Tensor], bool]
    ) -> None:
        self._storages: list[StoredBytes | UntypedStorage | weakref.ref[UntypedStorage]] = []
        self._borrowed_versions: list[tuple[Tensor, int | None]] = []
        positions: dict[int, int] = {}
        self._short_lived = parallel.all_gathered()
        slots: dict[int, _Slot | _Wrapper | _Opaque] = {}
        for tensor in (value for value in values if isinstance(value, Tensor) and id(value) not in slots):
            slots[id(tensor)] = self._slot(tensor, tensor, tensor_store, borrow, positions)
        self._short_lived.clear()
        self._slots = [slots[id(value)] if isinstance(value, Tensor) else value for value in values]

    def _slot(
        self,
        tensor: Tensor,
        outer: Tensor,
        tensor_store: TensorStore,
        borrow: Callable[[Tensor], bool],
        positions: dict[int, int],
    ) -> _Slot | _Wrapper | _Opaque:
        """`outer` is the graph's input: either `tensor` itself, or a subclass that wraps it."""
        requires_grad = tensor is outer and tensor.requires_grad
        is_leaf = tensor.is_leaf or tensor is not outer
        tensor = subclasses.unwrap_async_result(tensor)
        if subclasses.is_wrapper(tensor):
            parts, wrap = subclasses.unwrap(tensor)
            inner = [self._slot(part, outer, tensor_store, borrow, positions) for part in parts]
            return _Wrapper(inner, wrap, requires_grad, is_leaf)
        if not has_strided_data(tensor) or tensor.is_neg():
            return _Opaque(tensor.detach() if borrow(outer) else tensor.detach().clone(), requires_grad)
        storage = tensor.untyped_storage()
        if id(storage) not in positions:
            positions[id(storage)] = len(self._storages)
            if id(storage) not in self._short_lived and (
                borrow(outer) or _is_small_part(tensor, tensor_store)
            ):
                self._storages.append(storage)
                watched = tensor.detach() if tensor is outer else outer
                self._borrowed_versions.append((watched, autograd.version_of(outer)))
            else:
                self._storages.append(tensor_store.keep(bytes_of(storage)))
        position = positions[id(storage)]
        return _Slot(position, Layout.of(tensor), requires_grad, is_leaf, type(tensor), tensor.is_conj())

    def has_changed(self) -> bool:
        """Whether a borrowed tensor has been written to since the snapshot was taken."""
        return any(autograd.version_of(tensor) != version for tensor, version in self._borrowed_versions)

    def borrowed(self) -> list[UntypedStorage]:
        return [held for held in self._storages if isinstance(held, UntypedStorage)]

    def offloaded(self, tensor_store: TensorStore, most_bytes: int) -> Snapshot:
        """Makes a snapshot that keeps no memory alive, by copying its storages to `tensor_store`.

        Once the store holds `most_bytes`, borrowed storages are referenced weakly instead.
        """

        def offload(held: Any) -> Any:
            if isinstance(held, UntypedStorage) and tensor_store.bytes_on_disk + held.nbytes() > most_bytes:
                return weakref.ref(held)
            return tensor_store.keep(bytes_of(_in_memory(held)))

        copy = Snapshot([], tensor_store, bool)
        copy._storages = [offload(held) for held in self._storages]
        copy._slots = [None if isinstance(slot, _Opaque) else slot for slot in self._slots]
        return copy

    def load(self) -> Inputs:
        storages = [_in_memory(held) for held in self._storages]
        for slot in _innermost_first(self._slots):
            if isinstance(slot, _Slot) and storages[slot.storage].nbytes() < slot.layout.span_bytes()[1]:
                raise WorkbenchError("an input's memory was freed after the call, so it can't be replayed")
        return Inputs(self._slots, storages)


def _innermost_first(slots: Iterable[Any]) -> Iterator[Any]:
    for slot in slots:
        if isinstance(slot, _Wrapper):
            yield from _innermost_first(slot.inner)
        yield slot


def _in_memory(held: StoredBytes | UntypedStorage | weakref.ref[UntypedStorage]) -> UntypedStorage:
    storage = (
        held.load() if isinstance(held, StoredBytes) else held() if isinstance(held, weakref.ref) else held
    )
    if storage is None:
        raise WorkbenchError(
            "The real inputs are no longer available, because the model's weights have been freed."
        )
    return storage


def _is_small_part(tensor: Tensor, tensor_store: TensorStore) -> bool:
    """Whether this is a small view of a storage that is too large to copy, such as a batch of a data set."""
    start, end = Layout.of(tensor).span_bytes()
    size_bytes = tensor.untyped_storage().nbytes()
    return not tensor_store.has_memory_for(size_bytes) and 8 * (end - start) < size_bytes


class Inputs:
    """A snapshot loaded into memory. It never uses the user's tensor objects, their hooks or `.grad`."""

    def __init__(self, slots: Sequence[Any], storages: Sequence[UntypedStorage]) -> None:
        self._slots = slots
        self._storages = storages

    def fresh(self, is_written: Callable[[UntypedStorage], bool] = lambda storage: True) -> list[Any]:
        """New tensors over the same memory, with no autograd history from an earlier replay."""
        sharing: dict[int, list[_Slot]] = {}
        distinct = {id(slot): slot for slot in _innermost_first(self._slots)}.values()
        for slot in (slot for slot in distinct if isinstance(slot, _Slot)):
            sharing.setdefault(slot.storage, []).append(slot)
        made: dict[int, Tensor] = {}
        with torch.inference_mode(False), torch.enable_grad():
            for position, slots in sharing.items():
                storage = self._storages[position]
                as_views = len(slots) > 1 and is_written(storage) and _can_share_base(slots)
                tensors = _views(slots, storage) if as_views else [_tensor(slot, storage) for slot in slots]
                made.update(zip(map(id, slots), tensors, strict=True))
            for slot in distinct:
                if isinstance(slot, _Opaque):
                    made[id(slot)] = slot.tensor.detach().clone().requires_grad_(slot.requires_grad)
                elif isinstance(slot, _Wrapper):
                    wrapper = slot.wrap([made[id(part)] for part in slot.inner])
                    wrapper.requires_grad_(slot.requires_grad)
                    made[id(slot)] = wrapper if slot.is_leaf else _Intermediate.apply(wrapper)
        return [made.get(id(slot), slot) for slot in self._slots]


class _Intermediate(torch.autograd.Function):
    """Turns a leaf into a non-leaf without copying it, so that autograd allows writes to it."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return _alias(leaf)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _alias(tensor: Tensor) -> Tensor:
    if not subclasses.is_wrapper(tensor):
        return Layout.of(tensor).over(tensor.untyped_storage())
    parts, wrap = subclasses.unwrap(tensor)
    return wrap(parts).requires_grad_(False)


def _tensor(slot: _Slot, storage: UntypedStorage) -> Tensor:
    tensor = slot.layout.over(storage)
    if slot.is_conjugate:
        tensor = tensor.conj()
    if slot.type is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, slot.requires_grad)
    if slot.type is not Tensor:
        tensor = tensor.as_subclass(slot.type).detach()
    tensor.requires_grad_(slot.requires_grad)
    as_leaf = slot.is_leaf or slot.is_conjugate or slot.type is not Tensor
    return tensor if as_leaf else _Intermediate.apply(tensor)


def _can_share_base(slots: Sequence[_Slot]) -> bool:
    kinds = {(slot.layout.dtype, slot.requires_grad) for slot in slots}
    plain = all(slot.type is Tensor and not slot.is_conjugate for slot in slots)
    return plain and len(kinds) == 1


def _views(slots: Sequence[_Slot], storage: UntypedStorage) -> list[Tensor]:
    """Makes views of one base, so that autograd and compilers know that a write to one changes the others."""
    dtype = slots[0].layout.dtype
    base = Layout(dtype, (storage.nbytes() // dtype.itemsize,), (1,), 0).over(storage)
    if slots[0].requires_grad:
        base = _Intermediate.apply(base.requires_grad_())
    return [base.as_strided(slot.layout.shape, slot.layout.strides, slot.layout.offset) for slot in slots]
