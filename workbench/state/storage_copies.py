"""Keeps copies of the storages that some code reads, and puts their values back."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from workbench.state import interrupts
from workbench.state.layout import Layout
from workbench.state.tensor_store import StoredBytes, TensorStore, bytes_of

# Small tensors are copied even if eager only reads them. That catches writes that no schema declares.
_GUARDED_BYTES = 16 * 2**20
_GUARDED_PARAMETER_BYTES = 256 * 2**10
# Counters such as Adam's `step` never drift, and nothing does in a model that is quick to restore.
_SMALLEST_DRIFTING_BYTES, _LEAST_DRIFTING_BYTES = 2**10, 16 * 2**20
MOST_DRIFTING_RUNS = 50

_latest_copies: weakref.WeakValueDictionary[int, StoredBytes] = weakref.WeakValueDictionary()
"""By the id of the storage. A step and its subgraphs write to the same weights, and can share one copy."""


@dataclass
class Memory:
    storage: UntypedStorage
    dtype: torch.dtype
    span_bytes: tuple[int, int]
    """The part of the storage that is read."""
    copy: StoredBytes | None = None
    written: bool = False
    span_copy: StoredBytes | None = None
    """A copy of `span_bytes`, for memory that has no `copy` and that only a faulty backend would write to."""

    def span(self) -> Tensor:
        return bytes_of(self.storage)[slice(*self.span_bytes)]


class StorageCopies:
    def __init__(self, tensor_store: TensorStore) -> None:
        self.memory: dict[int, Memory] = {}
        """By the id of the storage, in the order of the first reads."""
        self._tensor_store = tensor_store
        self._guarded_bytes = 0
        self._drifting: set[int] = set()
        self._drifted_runs = 0

    def note_read(self, tensor: Tensor, *, may_write_unseen: bool) -> None:
        storage, (start, end) = tensor.untyped_storage(), Layout.of(tensor).span_bytes()
        if id(storage) not in self.memory:
            keep = self._tensor_store.keep
            copy = keep(bytes_of(storage), "rarely") if may_write_unseen else self._guard(tensor)
            self.memory[id(storage)] = Memory(storage, tensor.dtype, (start, end), copy)
        memory = self.memory[id(storage)]
        memory.span_bytes = min(start, memory.span_bytes[0]), max(end, memory.span_bytes[1])

    def note_write(self, storage: UntypedStorage) -> None:
        """Must be called before the write."""
        if (memory := self.memory.get(id(storage))) is not None:
            memory.copy, memory.written = memory.copy or self._copy_to_restore(storage), True

    def note_possible_write(self, storage: UntypedStorage, *, is_likely: bool) -> None:
        """Makes sure of a copy, so that `note_unseen_writes` can tell."""
        if (memory := self.memory.get(id(storage))) is not None and memory.copy is None:
            keep = self._tensor_store.keep
            memory.copy = self._copy_to_restore(storage) if is_likely else keep(bytes_of(storage), "rarely")

    def note_unseen_writes(self) -> None:
        for memory, copy in self._changed_unseen():
            memory.written = True
            if not copy.is_in_memory:
                memory.copy = self._tensor_store.keep(bytes_of(copy.load()), "often")

    def guard_all(self) -> None:
        for memory in self.memory.values():
            if memory.copy is None and memory.span_copy is None and memory.storage.nbytes():
                memory.span_copy = self._tensor_store.keep(memory.span(), "rarely")

    def restore(self) -> None:
        self._drifted_runs += bool(self._drifting)
        self._copy_back(key for key in self.memory if key not in self._drifting)
        if self._drifted_runs >= MOST_DRIFTING_RUNS:
            self.undo_drift()

    def undo_stray_writes(self) -> bool:
        """Puts back what has changed without a noted write, and says whether there was any."""
        has_found = False
        for memory, copy in self._changed_unseen():
            copy.copy_into(memory.storage)
            has_found = True
        for memory in self.memory.values():
            is_allocated = memory.storage.nbytes() >= memory.span_bytes[1]  # FSDP frees what it has gathered.
            if memory.span_copy is not None and is_allocated and not memory.span_copy.equals(memory.span()):
                memory.span_copy.write_to(memory.span())
                has_found = True
        return has_found

    @contextlib.contextmanager
    def drifting(self, may_drift: Callable[[UntypedStorage], bool]) -> Iterator[None]:
        """Inside, `restore` lets the values of some large storages go on from run to run.

        That is meant for what an optimizer updates, whose values don't affect the time. They are put back
        after `MOST_DRIFTING_RUNS` runs, by `undo_drift`, and at the end.
        """
        sizes = {
            key: m.storage.nbytes() for key, m in self.memory.items() if m.written and may_drift(m.storage)
        }
        if sum(sizes.values()) >= _LEAST_DRIFTING_BYTES:
            self._drifting = {key for key, size in sizes.items() if size >= _SMALLEST_DRIFTING_BYTES}
        try:
            yield
        finally:
            with interrupts.deferred():  # An interrupt may have cut a run or a restore short.
                self._copy_back(self._drifting)
                self._drifting, self._drifted_runs = set(), 0

    def undo_drift(self) -> None:
        if self._drifted_runs:
            self._copy_back(self._drifting)
            self._drifted_runs = 0

    @contextlib.contextmanager
    def on_device(self, peak_bytes: int) -> Iterator[None]:
        """Inside, the copies that every run needs are on their GPU, in up to half of its free memory.

        `peak_bytes` is left free besides. It is the most that a run adds, which the allocator may have
        returned to the driver.
        """
        written = (m for key, m in self.memory.items() if m.written and key not in self._drifting)
        elsewhere = [(m, m.copy) for m in written if m.copy is not None and not m.copy.is_on_its_device]
        gpus = {copy.device for _, copy in elsewhere if copy.device.type == "cuda"}
        room_bytes = Counter({gpu: (torch.cuda.mem_get_info(gpu)[0] - peak_bytes) // 2 for gpu in gpus})
        try:
            for memory, copy in elsewhere:
                if copy.size_bytes <= room_bytes[copy.device]:
                    room_bytes[copy.device] -= copy.size_bytes
                    with contextlib.suppress(torch.OutOfMemoryError):  # The process may have a lower limit.
                        memory.copy = copy.on_its_device()
            yield
        finally:
            for memory, copy in elsewhere:
                memory.copy = copy

    def _guard(self, tensor: Tensor) -> StoredBytes | None:
        size_bytes = tensor.untyped_storage().nbytes()
        large_parameter = isinstance(tensor, torch.nn.Parameter) and size_bytes > _GUARDED_PARAMETER_BYTES
        if large_parameter or self._guarded_bytes + size_bytes > _GUARDED_BYTES:
            return None
        self._guarded_bytes += size_bytes
        return self._tensor_store.keep(bytes_of(tensor.untyped_storage()))

    def _copy_to_restore(self, storage: UntypedStorage) -> StoredBytes:
        copy, data = _latest_copies.get(id(storage)), bytes_of(storage)
        is_alike = copy is not None and (copy.size_bytes, copy.device) == (data.numel(), data.device)
        if copy is None or not (is_alike and copy.is_in_memory and copy.equals(data)):
            copy = _latest_copies[id(storage)] = self._tensor_store.keep(data, "often")
        return copy

    def _changed_unseen(self) -> list[tuple[Memory, StoredBytes]]:
        guarded = ((m, m.copy) for m in self.memory.values() if not m.written and m.copy is not None)
        return [(memory, copy) for memory, copy in guarded if not copy.equals(bytes_of(memory.storage))]

    def _copy_back(self, keys: Iterable[int]) -> None:
        for memory in map(self.memory.__getitem__, keys):
            if memory.written and memory.copy is not None:
                memory.copy.copy_into(memory.storage)
