"""Tracks which existing tensors some code reads and writes, and undoes the writes.

One eager run, the dry run, is watched operator by operator. A storage is copied just before the first write
to it, or before its address is handed out. Weights that are only read are therefore never copied, even if
they are reached through a closure or a global.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from workbench.compat import patches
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
from workbench.state.ambient import is_autocasting_to, is_cudnn_work
from workbench.state.layout import place_of
from workbench.state.randomness import RandomState
from workbench.state.storage_copies import StorageCopies
from workbench.state.tensor_store import TensorStore, bytes_of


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
        self.autocast_dtypes: set[torch.dtype] = set()
        """The dtypes of the results that were computed under autocast to that dtype."""
        self.uses_cudnn = False
        """Whether the code runs a convolution or an RNN on a GPU."""
        self.reads_own_results = False
        """Whether a computed value goes to Python or decides a shape, so that it may steer the code."""
        self._older: weakref.WeakSet[UntypedStorage] | None = None
        """During a dry run of compiled code, all the storages that existed before it."""
        self.copies = StorageCopies(tensor_store)
        self._created: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._memory = self.copies.memory
        self._seen: dict[int, _Seen] = {}
        self._changing: list[_Seen] = []
        self._gloo_copies = GlooCopies()
        self._newest: UntypedStorage | None = None
        """The storage that the current operator is the first to read."""
        self._results_by_device: Counter[torch.device] = Counter()

    @contextlib.contextmanager
    def dry_running(self) -> Iterator[None]:
        try:
            with contextlib.ExitStack() as stack:
                for target in patches.RAW_ACCESS if self._older is None else ():
                    stack.enter_context(
                        patches.observed(target, lambda tensor, *_, **__: self.note_exposed([tensor]))
                    )
                with self:
                    yield
        finally:
            self.is_random = self.random_state.has_advanced()
            self._changing = [seen for seen in self._seen.values() if seen.has_changed()]
            self.copies.note_unseen_writes()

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

    def note_exposed(self, tensors: Iterable[Tensor], *, is_write_likely: bool = False) -> None:
        """Says that code other than operators, such as a Triton kernel, is about to get at these tensors."""
        if self.is_observing():
            with unobserved():
                for tensor in tensors:
                    self.note(tensor)
                    for storage in storages_in(tensor):
                        self.copies.note_possible_write(storage, is_likely=is_write_likely)

    def note_graph_inputs(self, inputs: Any) -> None:
        with unobserved():
            self.before(tensors := tensors_in(inputs), [], None)
        self._results_by_device.update(tensor.device for tensor in tensors)

    def before_opaque(self, tensors: list[Tensor]) -> None:
        for storage in storages_in(tensors):
            self.copies.note_possible_write(storage, is_likely=False)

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
            self.copies.note_write(part.untyped_storage())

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
            if part.dtype.itemsize == 2 and is_autocasting_to(part):
                self.autocast_dtypes.add(part.dtype)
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
            if id(storage) not in self._memory:
                self._newest = storage
            self.copies.note_read(part, may_write_unseen=self._older is not None)

    def guard_all(self) -> None:
        """Copies all that the code reads, so that `undo_stray_writes` covers tensors of any size."""
        self.copies.guard_all()

    def restore(self, *, with_values: bool = True) -> None:
        """Undoes the changes that the dry run showed. The values may be left out if they are right."""
        if with_values:
            self.copies.restore()
        for seen in self._changing:
            seen.restore()
        self.random_state.restore()

    def undo_stray_writes(self) -> bool:
        """Undoes changes that the dry run didn't show, and returns whether any values had changed."""
        has_found = self.copies.undo_stray_writes()
        for seen in self._seen.values():
            seen.restore()
        return has_found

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
