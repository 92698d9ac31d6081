"""Everything of the user's that calling their function may change, and its way back."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench.errors import WorkbenchError
from workbench.state.footprint import Footprint
from workbench.state.objects import ObjectState
from workbench.state.vault import Vault


class UserState:
    """Tensors, `.grad`, generators, and the Python state of the arguments, modules and optimizers."""

    def __init__(self, roots: object, vault: Vault) -> None:
        self.footprint = Footprint(vault)
        self._modules: dict[int, torch.nn.Module] = {}
        self._objects = ObjectState()
        self._objects.include(roots)
        # A step may drop a `.grad` before any operator has touched its tensor, so all are noted up front.
        self._grads = {id(t): (t, t.grad) for t in _live_leaves() if t.grad is not None}

    @contextlib.contextmanager
    def surveying(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._include_module),
            register_optimizer_step_pre_hook(lambda optimizer, *_: self._objects.include(optimizer)),
            self.footprint.surveying(),
        ):
            try:
                yield
            finally:
                self._objects.note_changes()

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
        """The modules that the step calls and that are no part of another one, in the order of calling."""
        inner: set[int] = set()
        outermost = []
        for module in self._modules.values():
            if id(module) not in inner:
                outermost.append(module)
                inner.update(map(id, module.modules()))
        return outermost

    def leaves(self) -> list[Tensor]:
        """The existing tensors that the step reads and that can take a gradient."""
        return [t for t in self.footprint.existing_tensors() if t.is_leaf and t.requires_grad]

    def restore(self) -> None:
        self._objects.restore()
        self.footprint.restore()
        for leaf in self.leaves():
            leaf.grad = None
        for tensor, grad in self._grads.values():
            if tensor.grad is not grad:
                tensor.grad = grad

    def restore_thoroughly(self) -> None:
        """Also undoes what the survey didn't see coming."""
        self._objects.note_changes()
        self.footprint.undo_stray_writes()
        self.restore()


def _live_leaves() -> list[Tensor]:
    # By type(), because isinstance would run the code of lazy proxies.
    tensors = (value for value in gc.get_objects() if issubclass(type(value), Tensor))
    return [t for t in tensors if not torch.nn.parameter.is_lazy(t) and t.is_leaf and t.requires_grad]
