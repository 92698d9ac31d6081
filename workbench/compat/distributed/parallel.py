"""Finds the memory that DDP, FSDP1 and FSDP2 manage, and resets them to their state between two steps."""

from __future__ import annotations

import contextlib
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from workbench.compat import patches
from workbench.compat.dynamo.tracing import untraced
from workbench.compat.runtime.autograd import is_in_backward
from workbench.compat.runtime.dispatch import storages_in

_fsdp1_seen: weakref.WeakSet[Module] = weakref.WeakSet()


def _fsdp(name: str) -> Any:
    """Imports one of FSDP's modules on demand, because a build without torch.distributed lacks them."""
    return importlib.import_module(f"torch.distributed.fsdp.{name}")


def _is_fsdp1(module: object) -> bool:
    return any(kind.__name__ == "FullyShardedDataParallel" for kind in type(module).__mro__)


def _fsdp2_state(module: Any) -> Any:
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None


def _groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [getattr(state, "_fsdp_param_group", None)] if groups is None else groups))


def is_wrapper(module: Module) -> bool:
    return is_machinery(module) or _fsdp2_state(module) is not None


def is_machinery(value: object) -> bool:
    """Whether the object's attributes are internal to torch.distributed, so nothing else may change them."""
    kind = type(value)
    if issubclass(kind, Module):
        return issubclass(kind, DistributedDataParallel) or _is_fsdp1(value)
    is_torch_file = str(kind.__module__).startswith("torch.distributed")
    return is_torch_file and not issubclass(kind, torch.optim.Optimizer)


@contextlib.contextmanager
def announcing_fsdp1(announce: Callable[[Module], None]) -> Iterator[None]:
    """Calls `announce` as each FSDP1 wrapper's forward begins, before anything inside it is compiled."""
    if not torch.distributed.is_available():
        yield
        return

    def wrap(begin: Callable[..., Any]) -> Callable[..., Any]:
        def noting(state: Module, *args: Any) -> Any:
            _fsdp1_seen.add(state)
            announce(state)
            return begin(state, *args)

        return untraced(noting)

    with patches.wrapped(patches.FSDP1_PRE_FORWARD, wrap):
        yield


def hides_parameters(wrapper: Any) -> bool:
    """Whether an FSDP1 wrapper has ``use_orig_params=False``."""
    return not wrapper._use_orig_params


def _flat_parameter(module: Any) -> Any:
    return module._handle.flat_param if _is_fsdp1(module) and module._handle else None


def shards(module: Module) -> list[Tensor]:
    """Returns the sharded parameters that get this module's gradients. No operator of a step reads them."""
    if (flat := _flat_parameter(module)) is not None:
        return [*(flat._params or ()), flat]
    return [p.sharded_param for group in _groups(_fsdp2_state(module)) for p in group.fsdp_params]


def gathered(module: Module) -> list[UntypedStorage]:
    """Returns the storages that FSDP gathers whole parameters into, and then resizes to zero bytes."""
    return _gathered(_flat_parameter(module), _fsdp2_state(module))


def all_gathered() -> set[int]:
    """Returns the ids of the `gathered` storages of all FSDP modules."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return set()
    held = importlib.import_module("torch.distributed._composable_state")._module_state_mapping
    states = (state() if isinstance(state, weakref.ref) else state for state in list(held.values()))
    found = [*(_gathered(None, state) for state in states), *map(gathered, list(_fsdp1_seen))]
    return {id(storage) for storages in found for storage in storages}


def _gathered(flat: Any, state: Any) -> list[UntypedStorage]:
    tensors = [
        getattr(flat, n, None) for n in ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")
    ]
    for parameter in (p for group in _groups(state) for p in group.fsdp_params):
        tensors += [*parameter.all_gather_outputs, *getattr(parameter, "_unsharded_inner_tensors", ())]
    return storages_in(tensors)


def settle(module: Module) -> None:
    """Shards the module's parameters again, and ends FSDP's iteration, however far it had got."""
    if _is_fsdp1(module):
        _reset_fsdp1(module)
    elif (state := _fsdp2_state(module)) is not None and state._is_root:
        if hasattr(state, "_reset_iter_state"):
            with _keeping_gradients(state):
                state._reset_iter_state()
        else:
            _reset_early_fsdp2(state)


@contextlib.contextmanager
def _keeping_gradients(root: Any) -> Iterator[None]:
    """In torch 2.16, FSDP2's reset also drops the gradients, which may be the user's."""
    groups = (group for state in root._state_ctx.all_states for group in _groups(state))
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    leaves = (t for p in parameters for t in (p.sharded_param, getattr(p, "_unsharded_param", None)))
    held = [(leaf, leaf.grad) for leaf in leaves if leaf is not None and leaf.grad is not None]
    yield
    for leaf, grad in held:
        # A gradient of another dtype was left by a failed backward pass, so it isn't restored.
        if leaf.grad is None and getattr(leaf, "grad_dtype", None) in (None, grad.dtype):
            leaf.grad = grad


def reduces_gradients(module: Module) -> bool:
    """Whether this is DDP, about to prepare for a backward pass that all its ranks must join."""
    is_ddp = isinstance(module, DistributedDataParallel)
    return is_ddp and module.training and torch.is_grad_enabled() and bool(module.require_backward_grad_sync)


def will_rebuild_buckets(module: Any) -> bool:
    """DDP allocates its buckets anew in its second iteration, in the order in which gradients came."""
    if not isinstance(module, DistributedDataParallel) or module._has_rebuilt_buckets:
        return False
    return module.static_graph or not module.find_unused_parameters


class UsageMaps:
    """Recognises the tensor in which DDP marks used parameters. With a static graph, it marks only once."""

    def __init__(self) -> None:
        self._shapes: set[torch.Size] = set()

    def include(self, module: Any) -> None:
        # The reducer exposes only a copy of the map, and not while it runs, so the map is matched by shape.
        if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer"):
            known = module.reducer._get_local_used_map()
            self._shapes.update([] if known is None else [known.shape])

    def __call__(self, tensor: Tensor) -> bool:
        return tensor.dtype == torch.int32 and tensor.shape in self._shapes and is_in_backward()


def recover(module: Any) -> None:
    """Resets DDP or FSDP1 after a failed step. All ranks must call it, as DDP then rebuilds its buckets."""
    if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer"):
        module.reducer._reset_state()
    elif _is_fsdp1(module) and module._is_root:
        module._exec_order_data.next_iter()


def _reset_fsdp1(state: Any) -> None:
    if state._is_root is None:
        return
    common, handle = _fsdp("_common_utils"), state._handle
    state.training_state, state._post_backward_callback_queued = common.TrainingState.IDLE, False
    if not handle:
        return
    flat = handle.flat_param
    handle._training_state = common.HandleTrainingState.IDLE
    if flat.data_ptr() != flat._local_shard.data_ptr() or handle._skipped_use_sharded_views:
        flat.grad = None
        _fsdp("_runtime_utils")._reshard(state, handle, handle.uses_sharded_strategy)
    if (hook := vars(flat).pop("_post_backward_hook_state", None)) is not None:
        hook[-1].remove()
    vars(flat).pop("_saved_grad_shard", None)
    flat._post_backward_called = False
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index = None
    state._exec_order_data.handles_post_forward_order.clear()


def _reset_early_fsdp2(root: Any) -> None:
    """Resets FSDP2 on a torch that has no ``_reset_iter_state``."""
    idle = type(root._training_state).IDLE
    communication, iteration = root._comm_ctx, root._state_ctx
    communication.all_gather_state = communication.reduce_scatter_state = None
    getattr(communication, "reduce_scatter_states", []).clear()
    communication.post_forward_order.clear()
    iteration.iter_forward_root, iteration.post_backward_final_callback_queued = None, False
    for state in iteration.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in _groups(state):
            group._training_state, group._all_gather_result = idle, None
            group._post_forward_indices.clear()
            group._to_sharded()
