"""Saves and restores all of the user's state that calling their function may change."""

from __future__ import annotations

import contextlib
import gc
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench import units
from workbench.compat.distributed import parallel
from workbench.compat.runtime.dispatch import plain_parts, storages_in, tensors_in
from workbench.errors import WorkbenchError
from workbench.record.schema import Finding
from workbench.state import interrupts, saved
from workbench.state.mutations import MutationTracker
from workbench.state.reachable import ReachableState, takes_settings
from workbench.state.residents import Kinds, kinds_of
from workbench.state.tensor_store import TensorStore

_T = TypeVar("_T")


class UserState:
    """The tensors that a call writes to, `.grad`, the generators, and all Python state that `roots` reach."""

    def __init__(
        self,
        roots: Mapping[str, object],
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
        self._thread = threading.get_ident()
        self._objects = ReachableState(self._include_wrapper)
        for name, root in roots.items():
            self._objects.include(root, name)
        self._stepped: dict[int, torch.optim.Optimizer] = {}
        self._unused_optimizers: list[torch.optim.Optimizer] = []
        # A step may drop a `.grad` before any operator has touched its tensor, and may reach that tensor
        # through a library's globals. So all leaves' gradients are noted, unless gc.freeze() hides them.
        leaves = [*(live_leaves() if with_gradients is None else with_gradients), *self._objects.tensors]
        self._known_leaves = {id(leaf): leaf for leaf in leaves}
        self._grads = {id(t): (t, t.grad) for t in leaves if t.grad is not None}

    @contextlib.contextmanager
    def dry_running(self, *, is_compiled: bool = False) -> Iterator[None]:
        mutations = self.mutations
        tracking = mutations.dry_running_compiled(live_tensors()) if is_compiled else mutations.dry_running()
        with tracking, self.watching_objects(is_compiled=is_compiled):
            yield

    @contextlib.contextmanager
    def watching_objects(self, *, is_compiled: bool = False) -> Iterator[None]:
        include = torch.compiler.disable(self._include_optimizer) if is_compiled else self._include_optimizer
        with (
            register_module_forward_pre_hook(self._include_module),
            register_optimizer_step_pre_hook(include),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            try:
                yield
            finally:
                self._settle()
                self._objects.note_changes()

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
        if threading.get_ident() != self._thread:
            return
        self._objects.include(optimizer, "the optimizer")
        self._stepped[id(optimizer)] = optimizer
        # An optimizer from a C++ extension, such as Apex's, writes without any operator.
        weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        updated = tensors_in([weights, [optimizer.state.get(weight) for weight in weights]])
        self.mutations.note_exposed(updated, is_write_likely=True)
        if not optimizer.state:
            self._unused_optimizers.append(optimizer)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._stepped.values())

    def has_started_an_optimizer(self) -> bool:
        return any(optimizer.state for optimizer in self._unused_optimizers)

    def _include_module(self, module: torch.nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():  # Even in eager, torch.cond and the like trace their bodies.
            return
        if id(module) in self._modules or threading.get_ident() != self._thread:
            return
        if any(torch.nn.parameter.is_lazy(parameter) for parameter in module.parameters(recurse=False)):
            raise WorkbenchError(
                f"{type(module).__name__} has parameters that its first call creates, which can't be undone. "
                "Call the model once before you profile it."
            )
        self._modules[id(module)] = module
        self._objects.include(module, type(module).__name__)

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

    def updated_by_optimizers(self) -> set[int]:
        """The ids of the storages of the stepped optimizers' parameters and state."""
        held = [
            (*o.state.values(), *(group["params"] for group in o.param_groups)) for o in self.optimizers()
        ]
        return set(map(id, storages_in(held)))

    def restore(self, *, with_values: bool = True) -> None:
        self._settle()
        self.mutations.restore(with_values=with_values)
        for leaf in self.leaves():
            leaf.grad = None if id(leaf) in self._known_leaves else self.mutations.first_gradient_of(leaf)
        self._objects.restore()
        for tensor, grad in self._grads.values():
            if tensor.grad is not grad:
                tensor.grad = grad

    def restore_all_but_optimizers(self) -> None:
        """The optimizers keep the state that their first step has made."""
        held = [(vars(o), o.state, *o.state.values(), *o.param_groups) for o in self._stepped.values()]
        started = [
            saved.container(container)
            for containers in held
            for container in containers
            if isinstance(container, dict)
        ]
        self.restore()
        for each in filter(None, started):
            each.put_back()

    def restore_thoroughly(self) -> None:
        """Like `restore`, but also undoes changes that the dry run didn't show."""
        with interrupts.deferred():
            self._settle()
            self.mutations.undo_stray_writes()
            self.restore()
            self._objects.note_changes()
            self._objects.restore()

    def lost_changes(self) -> list[str]:
        return self._objects.lost_changes()


def lost_change_findings(lost_changes: Sequence[str]) -> list[Finding]:
    message = (
        f"The code changes {units.listed(list(dict.fromkeys(lost_changes)), 300)}, which can't be put back. "
        "The workbench has called it several times, and each call did so."
    )
    fix = "Move that use out of the measured code. For example, pass the next batch as an argument."
    return [Finding("state-changed", "warning", message, fix)] if lost_changes else []


def live_instances(base: type[_T]) -> list[_T]:
    # Types are compared by id, because isinstance would run the code of lazy proxies, and take ten times as
    # long.
    kinds = [base]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    is_wanted, everything = set(map(id, kinds)).__contains__, gc.get_objects()
    return list(itertools.compress(everything, map(is_wanted, map(id, map(type, everything)))))


def live_tensors() -> list[Tensor]:
    """All tensors of the process that Python knows, and their gradients."""
    gradients = (leaf.grad for leaf in live_leaves() if leaf.grad is not None)
    return [*gradients, *live_instances(Tensor)]


def live_leaves() -> list[Tensor]:
    """All tensors of the process that can take a gradient."""
    return [tensor for tensor in live_instances(Tensor) if takes_settings(tensor) and tensor.requires_grad]
