"""Predicts the memory of eager code from the shapes of its operators, on fake tensors or real ones.

A block is one storage. So views, in-place results and shared tensors count once, for as long as any of them
is alive.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import OperatorObserver, is_dense, plain_parts
from workbench.compat.runtime.frames import NOWHERE, Locator, Place
from workbench.prediction.cuda_scratch import cuda_scratch_bytes
from workbench.prediction.scratch import scratch_bytes
from workbench.record.memory_history import (
    BEFORE,
    INPUTS,
    OPTIMIZER,
    PARAMETERS,
    TEMPORARIES,
    Block,
    History,
    Origin,
)
from workbench.state.layout import Layout
from workbench.state.residents import Kinds

_Result = TypeVar("_Result")
DeviceOf = Callable[[Tensor], torch.device]


def own_device(tensor: Tensor) -> torch.device:
    return tensor.device


class Tracker(OperatorObserver):
    """Records the blocks of memory that the code inside `tracking` allocates and frees.

    >>> with tracker.tracking():
    ...     step()
    >>> tracker.history(kinds, seeds)
    """

    def __init__(self, device_of: DeviceOf = own_device) -> None:
        super().__init__()
        self._device_of = device_of
        self.locator = Locator()
        self.optimizers: list[torch.optim.Optimizer] = []
        self.tick = 0
        self.blocks: list[Block] = []
        self._history = History()
        self._known: dict[int, tuple[weakref.ref[UntypedStorage], Block]] = {}
        self._devices: dict[Block, torch.device] = {}
        self._spans: dict[Block, tuple[int, int]] = {}
        self._places: dict[int, Place] = {}
        self._step: tuple[int | None, int] = (None, 0)
        self._freed_meanwhile: list[Block] = []
        self._sum: tuple[Block, Block] | None = None
        self._is_tracking = False

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        def opening(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            self.optimizers.append(optimizer)
            self._history.optimizer.append((self.tick, self.tick))

        def closing(*_: Any) -> None:
            self._history.optimizer[-1] = self._history.optimizer[-1][0], self.tick

        with (
            register_optimizer_step_pre_hook(opening),
            register_optimizer_step_post_hook(closing),
            torch.autograd.set_multithreading_enabled(False),
            self,
        ):
            self._is_tracking = True
            while self._freed_meanwhile:
                self._freed_meanwhile.pop().died = self._next_tick()
            try:
                yield
            finally:
                self._settle_sum()
                self._is_tracking = False

    def call(self, forward: Callable[[], _Result]) -> _Result:
        """Runs the user's function."""
        return forward()

    def blocks_of(self, tensors: Sequence[Tensor]) -> list[Block]:
        keys = (id(part.untyped_storage()) for t in tensors for part in plain_parts(t, fakes=True))
        return list(dict.fromkeys(self._known[key][1] for key in keys if key in self._known))

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        self._settle_sum()
        for tensor in read:
            self._note_existing(tensor)
        place, first = self._place(), len(self.blocks)
        for part in (part for tensor in results for part in plain_parts(tensor, fakes=True)):
            if id(storage := part.untyped_storage()) not in self._known:
                self._follow(storage, self._allocate(storage.nbytes(), place, self._device_of(part)))
        if len(self.blocks) > first and (size_bytes := self._scratch_bytes(func, args, results)):
            scratch = self._allocate(size_bytes, place, self._device_of(results[0]))
            scratch.died = self._next_tick()
        if func is torch.ops.aten.add.Tensor and self._step[0] is not None and len(self.blocks) == first + 1:
            self._note_sum(args[0], self.blocks[first])

    def _scratch_bytes(self, func: Any, args: Any, results: list[Tensor]) -> int:
        is_on_gpu = self._device_of(results[0]).type == "cuda"
        return (cuda_scratch_bytes if is_on_gpu else scratch_bytes)(func, args, results)

    def _place(self) -> Place:
        place, position = self.locator.place(inspect.currentframe()), autograd.running_position()
        if position != self._step[0]:
            self._step = position, self.tick
        if position is None:
            self._places.setdefault(autograd.next_position() - 1, place)
            return place
        is_recomputing = torch.is_grad_enabled()
        return place if is_recomputing else self._places.get(position, NOWHERE)

    def _note_existing(self, tensor: Tensor) -> None:
        """Records a storage that predates the step.

        As in a measurement, only the part that is read counts.
        """
        for part in plain_parts(tensor, fakes=True):
            storage, (start, end) = part.untyped_storage(), Layout.of(part).span_bytes()
            if id(storage) not in self._known:
                block = Block(0, category=PARAMETERS if isinstance(tensor, torch.nn.Parameter) else INPUTS)
                self.blocks.append(block)
                self._spans[block] = start, end
                self._follow(storage, block)
            block = self._known[id(storage)][1]
            self._devices[block] = self._device_of(part)
            if block.born == BEFORE:
                start, end = self._spans[block] = (
                    min(start, self._spans[block][0]),
                    max(end, self._spans[block][1]),
                )
                block.size_bytes = end - start

    def _allocate(self, size_bytes: int, place: Place, device: torch.device) -> Block:
        self.blocks.append(block := Block(size_bytes, self._next_tick(), Origin(*place)))
        self._devices[block] = device
        return block

    def _follow(self, storage: UntypedStorage, block: Block) -> None:
        def freed(_: object, key: int = id(storage)) -> None:
            del self._known[key]
            if block.born != BEFORE and self._is_tracking:
                block.died = self._next_tick()
            elif block.born != BEFORE:
                self._freed_meanwhile.append(block)

        self._known[id(storage)] = weakref.ref(storage, freed), block

    def _next_tick(self) -> int:
        if autograd.is_in_backward():
            passes = self._history.backward
            start = passes.pop()[0] if passes and passes[-1][1] == self.tick else self.tick
            passes.append((start, self.tick + 1))
        self.tick += 1
        return self.tick - 1

    def _note_sum(self, first: Tensor, total: Block) -> None:
        """Notes a sum of gradients that may be in place in a real run.

        Autograd adds in place to a gradient that nothing else holds, but not under a dispatch mode.
        """
        for old in self.blocks_of([first]):
            if old.born < self._step[1] and old.size_bytes == total.size_bytes and is_dense(first):
                self._sum = old, total

    def _settle_sum(self) -> None:
        if self._sum is not None and self._sum[0].died != math.inf:
            old, total = self._sum
            total.born, total.origin, old.size_bytes = old.born, old.origin, 0
        self._sum = None

    def device(self) -> torch.device:
        return next(
            (device for device in self._devices.values() if device.type != "cpu"), torch.device("cpu")
        )

    def history(self, kinds: Kinds, seeds: Sequence[Tensor]) -> History:
        """Returns the history of a later step like this one, in which the optimizer already has its state.

        `seeds` are the gradients that are used in place of a loss. They are left out, as in a measurement.
        """
        for seed in self.blocks_of(seeds):
            seed.size_bytes = 0
        history, device = self._history, self.device()
        for key, (_, block) in self._known.items():
            if key in kinds and (block.born == BEFORE or kinds[key][0] == OPTIMIZER):
                block.born, block.category, block.origin = BEFORE, kinds[key][0], Origin(kinds[key][1])
        history.blocks = [b for b in self.blocks if b.size_bytes and self._devices[b] == device]
        history.categorize()
        for block in history.blocks:
            if block.category == OPTIMIZER and block.born != BEFORE:
                block.category = TEMPORARIES
        return history
