"""Records the moments in a step at which FSDP's hooks would run, for every module, as any may be a unit."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from workbench.compat.runtime import autograd
from workbench.compat.runtime.autograd import after_this_backward
from workbench.compat.runtime.global_hooks import after_every_module
from workbench.prediction.node_costs import NodeTracker
from workbench.prediction.tracker import DeviceOf
from workbench.record.memory_history import Block
from workbench.state.objects import leaves

_Result = TypeVar("_Result")


class Moment(enum.Enum):
    PRE_FORWARD = enum.auto()
    POST_FORWARD = enum.auto()
    PRE_BACKWARD = enum.auto()
    """A gradient has reached one of the module's outputs."""
    POST_BACKWARD = enum.auto()
    """The gradients of the module's inputs are ready. This never happens if the inputs need no gradients."""
    GRADIENT = enum.auto()
    END_OF_BACKWARD = enum.auto()


class HookEvent(NamedTuple):
    moment: Moment
    tick: int
    subject: int
    """The id of the module, or of the parameter that got a gradient."""
    in_backward: bool
    gradient: Block | None = None


class HookEventTracker(NodeTracker):
    def __init__(self, device_of: DeviceOf) -> None:
        super().__init__(device_of)
        self.hook_events: list[HookEvent] = []
        self.function = Module()
        """A placeholder module that represents the user's function in the events that `call` records."""
        self._open: dict[tuple[int, int], int] = {}
        """The modules whose backward is running, keyed by their call's autograd position and event index."""
        self._starts: dict[int, tuple[int, int]] = {}
        self._hooked: dict[int, Tensor] = {}
        self._handles = contextlib.ExitStack()
        self._awaits_end = False

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._entering),
            after_every_module(self._leaving),
            self._handles,
            super().tracking(),
        ):
            yield

    def call(self, forward: Callable[[], _Result]) -> _Result:
        self._entering(self.function, ())
        result = forward()
        self._leaving(self.function, (), {}, result)
        return result

    def before(self, read: list[Tensor], written: list[Tensor], generator: torch.Generator | None) -> None:
        self._close_passed()
        for weight in read:
            if (
                isinstance(weight, torch.nn.Parameter)
                and weight.requires_grad
                and id(weight) not in self._hooked
            ):
                self._hooked[id(weight)] = weight
                self._handles.enter_context(weight.register_post_accumulate_grad_hook(self._accumulated))

    def _entering(self, module: Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._close_passed()
            self._starts[id(module)] = autograd.next_position(), len(self.hook_events)
            self._note(Moment.PRE_FORWARD, id(module))

    def _leaving(self, module: Module, args: Any, kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._note(Moment.POST_FORWARD, key := id(module))
        start = self._starts[key] if _needing_gradients((args, kwargs)) else None

        def reached(_: Tensor) -> None:
            self._close_passed()
            self._note(Moment.PRE_BACKWARD, key)
            self._open.update({start: key} if start else {})
            if not self._awaits_end:
                self._awaits_end = True
                after_this_backward(self._ended)

        for tensor in _needing_gradients(output):
            # FSDP treats an input that is returned unchanged, such as T5's position bias, as a tensor of this
            # call.
            if autograd.producers(tensor, self._starts[key][0]):
                self._handles.enter_context(tensor.register_hook(reached))

    def _accumulated(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self._note(Moment.GRADIENT, id(weight), next(iter(self.blocks_of([weight.grad])), None))

    def _ended(self) -> None:
        self._close_from(0)
        self._note(Moment.END_OF_BACKWARD, 0)
        self._awaits_end = False

    def _close_passed(self) -> None:
        """Autograd runs nodes newest first, so a module's backward is over when an older node runs."""
        if self._open and (position := autograd.running_position()) is not None:
            self._close_from(position + 1)

    def _close_from(self, position: int) -> None:
        for start in sorted((start for start in self._open if start[0] >= position), reverse=True):
            self._note(Moment.POST_BACKWARD, self._open.pop(start))

    def _note(self, moment: Moment, subject: int, gradient: Block | None = None) -> None:
        self.hook_events.append(HookEvent(moment, self.tick, subject, autograd.is_in_backward(), gradient))


def _needing_gradients(tree: Any) -> list[Tensor]:
    values = (value for _, value in leaves(tree, "", into_objects=False)) if torch.is_grad_enabled() else ()
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]
