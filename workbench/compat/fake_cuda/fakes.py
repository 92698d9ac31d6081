"""Runs the user's code on fake tensors as if they were on a GPU.

Fake ``cuda`` tensors won't do: without a GPU, autograd aborts the process on them. So the tensors are fake
CPU tensors, and this package changes each place where torch or the user's code tells the two devices apart.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench.compat import patches
from workbench.compat.fake_cuda import operators
from workbench.compat.fake_cuda.attention_choice import Capability
from workbench.compat.fake_cuda.autocast_casts import Casts
from workbench.compat.fake_cuda.autocast_regions import Regions
from workbench.compat.fake_cuda.device_calls import DeviceCalls
from workbench.compat.fake_cuda.dispatch_key import intercepting
from workbench.compat.fake_cuda.notices import Notify
from workbench.compat.fake_cuda.placement import HOST, Placement
from workbench.compat.runtime.dispatch import map_leaves, tensors_in
from workbench.compat.runtime.fake_tensors import Fakes, foreach_takes_fakes


class CudaFakes(Fakes):
    """Every tensor that predates the step counts as being on `gpu`, which has that compute `capability`."""

    def __init__(
        self, gpu: torch.device, capability: Capability, guessed: Callable[[bool], None], notify: Notify
    ) -> None:
        super().__init__(HOST, guessed, moves_all=True)
        self._capability, self._notify = capability, notify
        self._thread = threading.get_ident()
        self._placement = Placement(gpu, notify)
        self._casts = Casts(self._placement)
        self._calls = DeviceCalls(self._placement, notify)

    def device_of(self, tensor: Tensor) -> torch.device:
        return self._placement.device_of(tensor)

    def users_code(self) -> contextlib.AbstractContextManager[None]:
        return self._calls.listening()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        composites = operators.composites(self._capability, self._notify)
        with contextlib.ExitStack() as stack:
            for context in (
                super().active(),
                foreach_takes_fakes(),
                Regions(self._notify).patched(),
                intercepting(self._placement, self._casts, composites),
                patches.wrapped(patches.FAKE_TENSOR_DEVICE, self._device_property),
                self._patched(patches.CLEAR_AUTOCAST_CACHE, self._clear_autocast_cache),
                self._patched(patches.RUN_BACKWARD, self._run_backward),
                self._patched(patches.PUSH_SAVED_TENSOR_HOOKS, self._push_hooks),
                self._patched(patches.GROUP_BY_DEVICE, self._group_by_device),
                self._patched(patches.FLATTEN_RNN_WEIGHTS, _skip),
                *(self._patched(target, _skip) for target in patches.CUDA_CALLS_WITHOUT_MEMORY),
                self._patched(patches.CUDA_CURRENT_DEVICE, self._current_device),
            ):
                stack.enter_context(context)
            stack.enter_context(register_optimizer_step_pre_hook(self._place_step_counts))
            stack.callback(self._casts.clear_cache)
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if func.namespace != "prim":
                with self:
                    result = operators.as_cuda_returns(func, args, result)
                inputs = list(map(self.substitute_for, tensors_in((args, kwargs))))
                self._placement.follow(func, inputs, result)
            return result

    def _can_run(self, func: Any, args: Sequence[Any]) -> bool:
        return super()._can_run(func, args) and not operators.lacks_cpu_kernel(func, args)

    def _patched(
        self, target: patches.Target, replacement: Callable[..., Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Calls ``replacement(function, ...)`` in place of the target's function, on this thread only."""

        def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != self._thread:
                    return function(*args, **kwargs)
                return replacement(function, *args, **kwargs)

            return call

        return patches.wrapped(target, wrap)

    def _device_property(self, own: Any) -> property:
        """A fake tensor answers ``.device`` itself, without asking torch function modes."""
        return property(lambda t: self.device_of(t) if self._calls.is_listening() else own.fget(t), own.fset)

    def _clear_autocast_cache(self, clear: Callable[[], None]) -> None:
        self._casts.clear_cache()
        clear()

    def _run_backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Checkpoints and custom functions run the user's code during backward."""
        return self._calls.listening_in(engine)(*args, **kwargs)

    def _push_hooks(self, push: Callable[..., None], pack: Any, unpack: Any) -> None:
        """Hooks such as ``save_on_cpu`` move the tensors that autograd saves."""
        push(self._calls.listening_in(pack), unpack)

    def _group_by_device(self, group: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
        groups = group(map_leaves(self.substitute_for, lists), *args, **kwargs)
        return {(self.device_of(found[0][0][0]), dtype): found for (_, dtype), found in groups.items()}

    def _current_device(self, current: Callable[[], int]) -> int:
        """Checkpoints look up the generator of the current device, so with GPUs it must be a real one."""
        index = self._placement.gpu.index
        return current() if 0 < torch.cuda.device_count() <= index else index

    def _place_step_counts(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """An optimizer that has stepped before keeps its counts on the host, unless its kernels read them."""
        for group in optimizer.param_groups:
            if not (group.get("fused") or group.get("capturable")):
                states = (optimizer.state.get(weight, {}) for weight in group["params"])
                for count in tensors_in([state.get("step") for state in states]):
                    self._placement.put(self.substitute_for(count), HOST)


def _skip(*args: Any, **kwargs: Any) -> None:
    """Stands in for a call that needs CUDA, and that changes nothing which an estimate counts."""
