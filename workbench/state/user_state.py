"""Saves and restores all of the user's state that calling their function may change."""

from __future__ import annotations

import contextlib
import gc
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench.compat.distributed import parallel
from workbench.compat.runtime.dispatch import plain_parts
from workbench.errors import WorkbenchError
from workbench.state.mutations import MutationTracker
from workbench.state.objects import ObjectState
from workbench.state.residents import Kinds, kinds_of
from workbench.state.tensor_store import TensorStore

_T = TypeVar("_T")


class UserState:
    """Tensors, `.grad`, generators, and the Python state of the arguments, modules and optimizers."""

    def __init__(
        self,
        roots: object,
        tensor_store: TensorStore,
        admit: Callable[[torch.nn.Module], None] = lambda wrapper: None,
        with_gradients: list[Tensor] | None = None,
    ) -> None:
        """`admit` is called with each DDP or FSDP wrapper before it runs, and may raise to refuse it.

        `with_gradients` is an earlier result of `live_leaves`, which is slow.
        """
        self._admit = admit
        self._usage_maps = parallel.UsageMaps()
        self.mutations = MutationTracker(tensor_store, self._usage_maps)
        self._modules: dict[int, torch.nn.Module] = {}
        self.has_unsettled_buckets = False
        self._wrappers: list[torch.nn.Module] = []
        self._objects = ObjectState(self._include_wrapper)
        self._objects.include(roots)
        self._optimizers = ObjectState()
        self._stepped: dict[int, torch.optim.Optimizer] = {}
        self._unused_optimizers: list[torch.optim.Optimizer] = []
        # A step may drop a `.grad` before any operator has touched its tensor, so all are noted up front.
        leaves = live_leaves() if with_gradients is None else with_gradients
        self._grads = {id(t): (t, t.grad) for t in leaves if t.grad is not None}

    @contextlib.contextmanager
    def dry_running(self) -> Iterator[None]:
        with self.mutations.dry_running(), self.watching_objects():
            yield

    @contextlib.contextmanager
    def watching_objects(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._include_module),
            register_optimizer_step_pre_hook(self._include_optimizer),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            try:
                yield
            finally:
                self._settle()
                self._objects.note_changes()
                self._optimizers.note_changes()

    def _include_wrapper(self, module: torch.nn.Module) -> None:
        if parallel.is_wrapper(module):
            self._admit(module)
            self._wrappers.append(module)
            self.has_unsettled_buckets |= parallel.will_rebuild_buckets(module)
            self._usage_maps.include(module)
            parallel.settle(module)
            self.mutations.disregard(parallel.gathered(module))

    def _settle(self) -> None:
        for wrapper in self._wrappers:
            parallel.settle(wrapper)

    def recover(self) -> None:
        """Resets the DDP and FSDP wrappers after a step that failed on any rank."""
        for wrapper in self._wrappers:
            parallel.recover(wrapper)

    def _include_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizers.include(optimizer)
        self._stepped[id(optimizer)] = optimizer
        if not optimizer.state:
            self._unused_optimizers.append(optimizer)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._stepped.values())

    def has_started_an_optimizer(self) -> bool:
        return any(optimizer.state for optimizer in self._unused_optimizers)

    def _include_module(self, module: torch.nn.Module, args: Any) -> None:
        if id(module) in self._modules:
            return
        if any(torch.nn.parameter.is_lazy(parameter) for parameter in module.parameters(recurse=False)):
            raise WorkbenchError(
                f"{type(module).__name__} has parameters that its first call creates, which can't be undone. "
                "Call the model once before you profile it."
            )
        self._modules[id(module)] = module
        self._objects.include(module)

    def outermost_modules(self) -> list[torch.nn.Module]:
        """Lists the modules that the step calls and that aren't inside another one, in calling order."""
        inner: set[int] = set()
        outermost = []
        for module in self._modules.values():
            if id(module) not in inner:
                outermost.append(module)
                inner.update(map(id, module.modules()))
        return outermost

    def kinds(self) -> Kinds:
        tensors = self.mutations.existing_tensors()
        loose = (part for t in tensors if isinstance(t, torch.nn.Parameter) for part in plain_parts(t))
        known = kinds_of(self.outermost_modules(), self._stepped.values())
        return {**{id(part.untyped_storage()): ("parameters", None) for part in loose}, **known}

    def leaves(self) -> list[Tensor]:
        """The existing tensors that the step reads and that can take a gradient."""
        shards = (shard for wrapper in self._wrappers for shard in parallel.shards(wrapper))
        tensors = {id(tensor): tensor for tensor in (*self.mutations.existing_tensors(), *shards)}
        return [t for t in tensors.values() if t.is_leaf and t.requires_grad]

    def restore(self, *, optimizers: bool = True) -> None:
        self._settle()
        self._objects.restore()
        if optimizers:
            self._optimizers.restore()
        self.mutations.restore()
        for leaf in self.leaves():
            leaf.grad = None
        for tensor, grad in self._grads.values():
            if tensor.grad is not grad:
                tensor.grad = grad

    def restore_thoroughly(self) -> None:
        """Like `restore`, but also undoes changes that the dry run didn't show."""
        self._settle()
        self._objects.note_changes()
        self._optimizers.note_changes()
        self.mutations.undo_stray_writes()
        self.restore()


def live_instances(base: type[_T]) -> list[_T]:
    # Types are compared by id, because isinstance would run the code of lazy proxies, and take ten times as
    # long.
    kinds = [base]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    is_wanted, everything = set(map(id, kinds)).__contains__, gc.get_objects()
    return list(itertools.compress(everything, map(is_wanted, map(id, map(type, everything)))))


def live_leaves() -> list[Tensor]:
    """All tensors of the process that can take a gradient."""
    return list(filter(_takes_a_gradient, live_instances(Tensor)))


def _takes_a_gradient(tensor: Tensor) -> bool:
    try:
        return not torch.nn.parameter.is_lazy(tensor) and tensor.requires_grad and tensor.is_leaf
    except RuntimeError:  # Autograd raises on the stale views that FSDP leaves behind.
        return False
