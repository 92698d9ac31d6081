"""What ``compat/distributed`` assumes about collectives, DTensor, DDP and FSDP.

The checks use torch's fake process group, which opens no socket and sends nothing.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from workbench.compat.assumptions.compiling import calls_of, compiling
from workbench.compat.assumptions.registry import (
    Skip,
    assumption,
    expect,
    expect_attributes,
    expect_equal,
    find,
)

_RANKS = "profiling on several ranks"
_DDP = "profiling under DDP"
_FSDP1 = "profiling under FSDP1"
_FSDP2 = "profiling under FSDP2"


def _distributed() -> Any:
    if not torch.distributed.is_available():
        raise Skip("this torch was built without torch.distributed")
    return torch.distributed


@contextlib.contextmanager
def _fake_group() -> Iterator[Any]:
    """Makes this process rank 0 of 2, and yields ``torch.distributed``."""
    dist = _distributed()
    if dist.is_initialized():
        raise Skip("this process already has a process group")
    try:
        find("torch.testing._internal.distributed.fake_pg")  # Importing it registers the backend.
    except (ImportError, AttributeError):
        raise Skip("this torch has no fake process group to check with") from None
    with mock.patch.object(sys, "excepthook", sys.excepthook):  # `init_process_group` replaces it.
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
        try:
            yield dist
        finally:
            dist.destroy_process_group()


def _mesh() -> Any:
    return find("torch.distributed.device_mesh.DeviceMesh")("cpu", [0, 1])


@assumption(_RANKS)
def default_store_can_be_cloned() -> None:
    with _fake_group() as dist:
        store = dist.distributed_c10d._get_default_store()
        dist.PrefixStore("check", store.clone()).set("key", "value")
        expect_equal("the value that the clone stored", store.get("check/key"), b"value")


@assumption(_RANKS)
def collectives_can_be_intercepted() -> None:
    core, seen = find("torch._C"), []
    below = core._dispatch_keyset_full_after(core.DispatchKey.BackendSelect)
    with _fake_group() as dist, find("torch.library._scoped_library")("c10d", "IMPL") as library:
        operator = torch.ops.c10d.allreduce_.default
        position = [argument.name for argument in operator._schema.arguments].index("process_group")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            result = operator.redispatch(keys & below, *args, **kwargs)
            dist.Work.unbox(result[-1]).wait()
            ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(args[position]))
            seen.append((ranks, keys.has(core.DispatchKey.Meta)))
            return result

        library.impl("allreduce_", kernel, "BackendSelect", with_keyset=True)
        dist.all_reduce(torch.ones(2))
    expect_equal("the ranks of each call, and whether it was on meta tensors", seen, [([0, 1], False)])


@assumption(_RANKS)
def collective_operators_keep_their_names() -> None:
    _distributed()
    registered = set(find("torch._C._dispatch_get_all_op_names")())
    same_size = ("allreduce_", "broadcast_", "reduce_", "_allgather_base_", "_reduce_scatter_base_")
    for name in ("send", "recv_", "recv_any_source_", *same_size):
        expect(f"c10d::{name}" in registered, f"there is no operator c10d::{name}")
        arguments = getattr(torch.ops.c10d, name).default._schema.arguments
        expect("process_group" in [a.name for a in arguments], f"c10d::{name} takes no process_group")
        expect("Tensor" in str(arguments[0].type), f"the first argument of c10d::{name} holds no tensor")


@assumption("recovering when ranks issue different collectives")
def backends_count_their_collectives() -> None:
    expect_attributes(_distributed().ProcessGroup, "_get_backend")
    expect_attributes(find("torch._C._distributed_c10d.Backend"), "_get_sequence_number_for_group")


@assumption("profiling graphs with functional collectives")
def async_collective_result_can_be_unwrapped() -> None:
    with _fake_group() as dist:
        collectives = find("torch.distributed._functional_collectives")
        result = collectives.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        expect(isinstance(result, collectives.AsyncCollectiveTensor), "the result is of another type")
        result.trigger_wait()
        expect_equal("the type of the tensor inside", type(result.elem), torch.Tensor)


@assumption("profiling DTensors")
def dtensor_can_be_unwrapped_and_rebuilt() -> None:
    with _fake_group():
        tensors, local = find("torch.distributed.tensor"), torch.ones(2)
        whole = tensors.DTensor.from_local(local, _mesh(), [tensors.Shard(0)], shape=(4,), stride=(1,))
        expect_equal("the local tensor's address", whole._local_tensor.data_ptr(), local.data_ptr())
        names, context = whole.__tensor_flatten__()
        inner = {name: getattr(whole, name) for name in names}
        rebuilt = type(whole).__tensor_unflatten__(inner, context, whole.shape, whole.stride())
        expect_equal("the rebuilt tensor", (rebuilt.shape, rebuilt.placements), ((4,), whole.placements))


@assumption(_DDP)
def ddp_shows_and_resets_its_reducer() -> None:
    with _fake_group():
        module = find("torch.nn.parallel.DistributedDataParallel")(
            torch.nn.Linear(2, 2), find_unused_parameters=True, init_sync=False
        )
        expect_attributes(module, "require_backward_grad_sync", "static_graph", "_has_rebuilt_buckets")
        used = module.reducer._get_local_used_map()
        expect_equal("the map of used parameters", (used.dtype, used.shape), (torch.int32, (2,)))
        module.reducer._reset_state()


@assumption("capturing graphs under DDP")
def ddp_optimizer_splits_at_buckets() -> None:
    _distributed()
    optimizer_type, subgraphs = find("torch._dynamo.backends.distributed.DDPOptimizer"), []

    def compile_subgraph(graph: Any, example_inputs: Any) -> Any:
        subgraphs.append(graph)
        return graph.forward

    optimizer = optimizer_type(bucket_bytes_cap=1, backend_compile_fn=None, first_bucket_cap=1)
    expect_attributes(optimizer, "backend_compile_fn")
    optimizer.backend_compile_fn = compile_subgraph
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    with compiling(lambda x: model(x), optimizer.compile_fn) as compiled:
        compiled.call(torch.ones(2))
    sizes = [bucket.size for bucket in optimizer.buckets if bucket.size and bucket.nodes]
    expect_equal("the bytes in each bucket", sizes, [16, 16])
    expect(len(subgraphs) >= 2, "the backend didn't get a subgraph for each bucket")


@assumption(_FSDP1)
def fsdp1_shows_its_state() -> None:
    with _fake_group():
        home, started = find("torch.distributed.fsdp.fully_sharded_data_parallel"), []
        module = home.FullyShardedDataParallel(
            torch.nn.Linear(2, 2), device_id=torch.device("cpu"), use_orig_params=True
        )
        expect_equal("_is_root before the first call", module._is_root, None)
        with calls_of(home, "_root_pre_forward", lambda state, *args: started.append(state)):
            module(torch.ones(2))
        expect_equal("the modules that _root_pre_forward got", started, [module])
        handle, flat = module._handle, module._handle.flat_param
        expect_attributes(module, "_use_orig_params", "training_state", "_post_backward_callback_queued")
        expect_attributes(module._exec_order_data, "next_iter", "handles_post_forward_order")
        expect_attributes(handle, "_training_state", "_skipped_use_sharded_views", "_post_forward_index")
        expect_attributes(handle, "_ran_pre_backward_hook", "_needs_pre_backward_unshard", "_prefetched")
        expect_attributes(flat, "_params", "_local_shard", "_full_param_padded", "_post_backward_called")
        flat._post_backward_hook_state[-1].remove()
        common = find("torch.distributed.fsdp._common_utils")
        handle._training_state = common.HandleTrainingState.IDLE
        module.training_state = common.TrainingState.IDLE
        find("torch.distributed.fsdp._runtime_utils._reshard")(module, handle, handle.uses_sharded_strategy)
        expect_equal("the address after resharding", flat.data_ptr(), flat._local_shard.data_ptr())


@assumption(_FSDP2)
def fsdp2_shows_and_resets_its_state() -> None:
    with _fake_group():
        module = find("torch.distributed.fsdp.fully_shard")(torch.nn.Linear(2, 2), mesh=_mesh())
        state = module._get_fsdp_state()
        held = find("torch.distributed._composable_state._module_state_mapping")[module]
        held_state = held() if isinstance(held, weakref.ref) else held
        expect(held_state is state, "_module_state_mapping doesn't lead to the module's state")
        module(torch.ones(2))
        expect(state._is_root and state in state._state_ctx.all_states, "the root state isn't marked")
        (group,) = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        parameter = group.fsdp_params[0]
        expect(parameter.all_gather_outputs, "a gathered parameter has no all_gather_outputs")
        if hasattr(state, "_reset_iter_state"):
            state._reset_iter_state()
        else:
            _expect_early_fsdp2_state(state, group)
            group._to_sharded()
        expect(module.weight is parameter.sharded_param, "the reset didn't shard the parameters again")


def _expect_early_fsdp2_state(state: Any, group: Any) -> None:
    """A torch without ``_reset_iter_state`` is reset through these attributes."""
    expect_attributes(type(state._training_state), "IDLE")
    expect_attributes(state, "_modules_to_run_forward")
    expect_attributes(state._comm_ctx, "all_gather_state", "post_forward_order")
    expect_attributes(state._state_ctx, "iter_forward_root", "post_backward_final_callback_queued")
    expect_attributes(group, "_training_state", "_all_gather_result", "_post_forward_indices")
