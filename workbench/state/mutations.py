"""Tracks which existing tensors some code reads and writes, and undoes the writes.

One eager run, the dry run, is watched operator by operator. A storage is copied just before the first write
to it. Weights that are only read are therefore never copied, even if they are reached through a closure or a
global.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from workbench.compat.distributed.collectives import GlooCopies
from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import (
    OperatorObserver,
    exposes_values,
    is_sparse,
    operator_name,
    plain_parts,
    refill_sparse,
    storages_in,
    tensors_in,
    unobserved,
)
from workbench.state import interrupts
from workbench.state.ambient import is_cudnn_work
from workbench.state.layout import Layout, place_of
from workbench.state.randomness import RandomState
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
class _Memory:
    storage: UntypedStorage
    dtype: torch.dtype
    span_bytes: tuple[int, int]
    copy: StoredBytes | None = None
    written: bool = False
    span_copy: StoredBytes | None = None
    """A copy of `span_bytes`, for memory that has no `copy` and that only a faulty backend would write to."""

    def span(self) -> Tensor:
        return bytes_of(self.storage)[slice(*self.span_bytes)]


class _Seen:
    """The state of an existing tensor when it was first read."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = autograd.version_of(tensor)
        self.requires_grad = tensor.requires_grad
        self.had_history = not tensor.is_leaf
        self.place = place_of(tensor)
        self.gradient = None if self.had_history else tensor.grad
        self.sparse_copy: Tensor | None = None
        """A write to a sparse tensor may replace its indices and values, and so not show in its memory."""

    def has_changed(self) -> bool:
        now = autograd.version_of(self.tensor), self.tensor.requires_grad, place_of(self.tensor)
        return self.sparse_copy is not None or now != (self.version, self.requires_grad, self.place)

    def restore(self) -> None:
        if self.sparse_copy is not None:
            refill_sparse(self.tensor, self.sparse_copy)
        if self.place is not None and place_of(self.tensor) != self.place:
            self.tensor.data = self.place[1].over(self.place[0])
        if self.tensor.requires_grad != self.requires_grad:
            self.tensor.detach_().requires_grad_(self.requires_grad)
        autograd.rewind_version(self.tensor, self.version)


class MutationTracker(OperatorObserver):
    """Learns from a dry run what some code changes, so that it can be undone after every run.

    >>> with tracker.dry_running():
    ...     step()
    >>> tracker.restore()  # before each further step, and after the last
    """

    def __init__(
        self, tensor_store: TensorStore, is_foreign: Callable[[Tensor], bool] = lambda tensor: False
    ) -> None:
        """`is_foreign` picks the tensors that are a library's own records. Their changes aren't undone."""
        super().__init__()
        self._is_foreign = is_foreign
        self.random_state = RandomState()
        self.is_random = False
        self.dtypes: set[torch.dtype] = set()
        self.uses_cudnn = False
        """Whether the code runs a convolution or an RNN on a GPU."""
        self.reads_own_results = False
        """Whether a computed value goes to Python or decides a shape, so that it may steer the code."""
        self._drifting: set[int] = set()
        self._drifted_runs = 0
        self._older: weakref.WeakSet[UntypedStorage] | None = None
        """During a dry run of compiled code, all the storages that existed before it."""
        self._tensor_store = tensor_store
        self._created: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._memory: dict[int, _Memory] = {}
        self._seen: dict[int, _Seen] = {}
        self._changing: list[_Seen] = []
        self._guarded_bytes = 0
        self._gloo_copies = GlooCopies()
        self._newest: UntypedStorage | None = None
        """The storage that the current operator is the first to read."""
        self._results_by_device: Counter[torch.device] = Counter()

    @contextlib.contextmanager
    def dry_running(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            self.is_random = self.random_state.has_advanced()
            self._changing = [seen for seen in self._seen.values() if seen.has_changed()]
            for memory in self._unexpected_writes():
                memory.written = True
                if self._older is not None and memory.copy is not None and not memory.copy.is_in_memory:
                    memory.copy = self._tensor_store.keep(bytes_of(memory.copy.load()), "often")

    @contextlib.contextmanager
    def dry_running_compiled(self, live_tensors: Iterable[Tensor]) -> Iterator[None]:
        """A dry run of code with compiled graphs, whose inputs must be passed to `note_graph_inputs`.

        A graph's kernels are no operators. So all that is read is copied, to find afterwards what has
        changed.
        """
        self._older = weakref.WeakSet(storages_in(list(live_tensors)))
        try:
            with self.dry_running():
                yield
        finally:
            self._older = None

    def note_graph_inputs(self, inputs: Any) -> None:
        with unobserved():
            self.before(tensors := tensors_in(inputs), [], None)
        self._results_by_device.update(tensor.device for tensor in tensors)

    def before(self, read: list[Tensor], written: list[Tensor], generator: torch.Generator | None) -> None:
        if generator is not None:
            self.random_state.include(generator)
        self._newest = None
        for tensor in read:
            self.note(tensor)
        for seen in (self._seen.get(id(tensor)) for tensor in written if is_sparse(tensor)):
            if seen is not None and seen.sparse_copy is None:
                seen.sparse_copy = seen.tensor.detach().clone()
        for part in (part for tensor in written if not is_sparse(tensor) for part in plain_parts(tensor)):
            if (memory := self._memory.get(id(part.untyped_storage()))) is not None:
                memory.copy = memory.copy or self._copy_to_restore(memory.storage)
                memory.written = True

    def _copy_to_restore(self, storage: UntypedStorage) -> StoredBytes:
        copy, data = _latest_copies.get(id(storage)), bytes_of(storage)
        is_alike = copy is not None and (copy.size_bytes, copy.device) == (data.numel(), data.device)
        if copy is None or not (is_alike and copy.is_in_memory and copy.equals(data)):
            copy = _latest_copies[id(storage)] = self._tensor_store.keep(data, "often")
        return copy

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        if self._gloo_copies.is_split_by(func, read) and self._newest is not None:
            del self._memory[id(self._newest)], self._seen[id(read[0])]
            self._created.add(self._newest)
        self._newest = None
        self.uses_cudnn |= is_cudnn_work(operator_name(func), (tensor.device for tensor in results))
        if exposes_values(func, read):
            self.reads_own_results |= any(storage in self._created for storage in storages_in(read))
        for whole, part in ((tensor, part) for tensor in results for part in plain_parts(tensor)):
            self.dtypes.add(part.dtype)
            self._results_by_device[part.device] += 1
            if id(storage := part.untyped_storage()) not in self._memory:
                self._created.add(storage)
            else:
                self._views.update({id(view): view for view in (whole, part) if id(view) not in self._seen})

    def disregard(self, storages: Iterable[UntypedStorage]) -> None:
        """Treats these storages as created by the code, because they hold nothing between two runs."""
        self._created.update(storages)

    def expect_writes(self, storages: Iterable[UntypedStorage]) -> None:
        """Saves `storages` for `restore`, when an earlier dry run has shown that they are written to."""
        tensors = [bytes_of(storage) for storage in storages]
        self.before(tensors, tensors, None)

    def note(self, tensor: Tensor) -> None:
        """Counts `tensor` as read, unless the tracked code created it."""
        for part in plain_parts(tensor):
            storage = part.untyped_storage()
            is_new = self._older is not None and storage not in self._older
            if id(storage) not in self._memory and (is_new or self._is_foreign(part)):
                self._created.add(storage)
            if storage in self._created:
                continue
            if id(tensor) not in self._seen and id(tensor) not in self._views:
                self._seen[id(tensor)] = _Seen(tensor)
            start, end = Layout.of(part).span_bytes()
            if id(storage) not in self._memory:
                self._memory[id(storage)] = _Memory(storage, part.dtype, (start, end), self._guard(part))
                self._newest = storage
            memory = self._memory[id(storage)]
            memory.span_bytes = min(start, memory.span_bytes[0]), max(end, memory.span_bytes[1])

    def _guard(self, tensor: Tensor) -> StoredBytes | None:
        if self._older is not None:
            return self._tensor_store.keep(bytes_of(tensor.untyped_storage()), "rarely")
        size_bytes = tensor.untyped_storage().nbytes()
        large_parameter = isinstance(tensor, torch.nn.Parameter) and size_bytes > _GUARDED_PARAMETER_BYTES
        if large_parameter or self._guarded_bytes + size_bytes > _GUARDED_BYTES:
            return None
        self._guarded_bytes += size_bytes
        return self._tensor_store.keep(bytes_of(tensor.untyped_storage()))

    def _unexpected_writes(self) -> list[_Memory]:
        guarded = (memory for memory in self._memory.values() if not memory.written)
        return [m for m in guarded if m.copy is not None and not m.copy.equals(bytes_of(m.storage))]

    def guard_all(self) -> None:
        """Copies all that the code reads, so that `undo_stray_writes` covers tensors of any size."""
        for memory in self._memory.values():
            if memory.copy is None and memory.span_copy is None and memory.storage.nbytes():
                memory.span_copy = self._tensor_store.keep(memory.span(), "rarely")

    @contextlib.contextmanager
    def drifting(self, may_drift: Callable[[UntypedStorage], bool]) -> Iterator[None]:
        """Inside, `restore` lets the values of some large storages go on from run to run.

        That is meant for what an optimizer updates, whose values don't affect the time. They are put back
        after `MOST_DRIFTING_RUNS` runs, by `undo_drift`, and at the end.
        """
        sizes = {
            key: m.storage.nbytes() for key, m in self._memory.items() if m.written and may_drift(m.storage)
        }
        if sum(sizes.values()) >= _LEAST_DRIFTING_BYTES:
            self._drifting = {key for key, size in sizes.items() if size >= _SMALLEST_DRIFTING_BYTES}
        try:
            yield
        finally:
            with interrupts.deferred():
                self.undo_drift()
                self._drifting = set()

    def undo_drift(self) -> None:
        if self._drifted_runs:
            self._copy_back(self._drifting)
            self._drifted_runs = 0

    @contextlib.contextmanager
    def copies_on_device(self) -> Iterator[None]:
        """Inside, the copies that every run needs are on their GPU, in up to half of its free memory.

        It should be entered once all variants have run, when the allocator holds all that they need.
        """
        written = (m for key, m in self._memory.items() if m.written and key not in self._drifting)
        elsewhere = [(m, m.copy) for m in written if m.copy is not None and not m.copy.is_on_its_device]
        gpus = {copy.device for _, copy in elsewhere if copy.device.type == "cuda"}
        room_bytes = Counter({gpu: torch.cuda.mem_get_info(gpu)[0] // 2 for gpu in gpus})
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

    def _copy_back(self, keys: Iterable[int]) -> None:
        for memory in map(self._memory.__getitem__, keys):
            if memory.written and memory.copy is not None:
                memory.copy.copy_into(memory.storage)

    def restore(self, *, with_values: bool = True) -> None:
        """Undoes the changes that the dry run showed. The values may be left out if they are right."""
        if with_values:
            self._drifted_runs += bool(self._drifting)
            self._copy_back(key for key in self._memory if key not in self._drifting)
            if self._drifted_runs >= MOST_DRIFTING_RUNS:
                self.undo_drift()
        for seen in self._changing:
            seen.restore()
        self.random_state.restore()

    def undo_stray_writes(self) -> bool:
        """Undoes changes that the dry run didn't show, and returns whether any values had changed."""
        strays = self._unexpected_writes()
        for memory in strays:
            assert memory.copy is not None
            memory.copy.copy_into(memory.storage)
        for memory in self._memory.values():
            is_allocated = memory.storage.nbytes() >= memory.span_bytes[1]  # FSDP frees what it has gathered.
            if memory.span_copy is not None and is_allocated and not memory.span_copy.equals(memory.span()):
                memory.span_copy.write_to(memory.span())
                strays.append(memory)
        for seen in self._seen.values():
            seen.restore()
        return bool(strays)

    def has_read(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._memory

    def writes_to(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._memory and self._memory[id(storage)].written

    def existing_tensors(self) -> list[Tensor]:
        return [seen.tensor for seen in self._seen.values()]

    def first_gradient_of(self, tensor: Tensor) -> Tensor | None:
        """The `.grad` that an existing tensor had when it was first read."""
        return self._seen[id(tensor)].gradient if id(tensor) in self._seen else None

    def tensors_with_history(self) -> list[Tensor]:
        return [seen.tensor for seen in self._seen.values() if seen.had_history]

    def written_values(self) -> Iterator[Tensor]:
        """Yields the current contents of everything that the code writes to, always in the same order."""
        for memory in self._memory.values():
            if memory.written:
                yield memory.span().view(memory.dtype)
        yield from (seen.tensor for seen in self._changing if seen.sparse_copy is not None)

    def devices(self) -> list[torch.device]:
        """Where the work happens: the accelerators with the busiest first, or else the CPU."""
        busiest_first = (device for device, _ in self._results_by_device.most_common())
        return [device for device in busiest_first if device.type != "cpu"] or [torch.device("cpu")]

    def device(self) -> torch.device:
        return self.devices()[0]

    def resident_bytes(self) -> int:
        return sum(self.residents().values())

    def residents(self) -> dict[int, int]:
        """Gives the bytes that the code reads from each existing storage on its device, by storage id."""
        device = self.device()
        return {
            key: m.span_bytes[1] - m.span_bytes[0]
            for key, m in self._memory.items()
            if m.storage.device == device
        }
