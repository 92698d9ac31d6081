"""Finds the process group, intercepts each collective as it is issued, and can issue one again.

Every collective, whether from Python, DDP's reducer or generated code, goes through one of c10d's operators.
A kernel registered for those operators at an unused dispatch key sees them all, and slows down nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workbench.compat import patches
from workbench.compat.dynamo.tracing import untraced
from workbench.compat.runtime.dispatch import (
    has_strided_data,
    map_leaves,
    operator_name,
    tensors_in,
    unobserved,
)

_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
# These need tensors of the same size on all ranks. The other collectives don't.
_SAME_SIZE_ON_ALL_RANKS = ("allreduce_", "broadcast_", "reduce_", "_allgather_base_", "_reduce_scatter_base_")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    _connect: Callable[[], Any]

    def connect(self, prefix: str) -> Any:
        """Opens a new connection to the job's key-value store."""
        return dist.PrefixStore(prefix, self._connect())


def world() -> World | None:
    """Returns this process's rank in its distributed job, or None if there are no other ranks."""
    if not dist.is_available():
        return None
    if dist.is_initialized():
        if dist.get_world_size() == 1 or dist.get_backend() in ("fake", "threaded"):
            return None
        store: Any = dist.distributed_c10d._get_default_store()
        return World(dist.get_rank(), dist.get_world_size(), store.clone)
    env = os.environ
    if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or int(env.get("WORLD_SIZE", 1)) == 1:
        return None
    # torchrun keeps a store of its own, which is there before any process group.
    address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    return World(
        int(env["RANK"]),
        int(env["WORLD_SIZE"]),
        lambda: dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=30)),
    )


@contextlib.contextmanager
def deferring_destroy() -> Iterator[contextlib.AbstractContextManager[None]]:
    """Yields an inner context. A ``destroy_process_group()`` inside it is deferred until the outer one ends.

    A script usually ends by destroying its group, but its graphs are replayed after that.
    """
    if not dist.is_available():
        yield contextlib.nullcontext()
        return
    destroy, create = dist.destroy_process_group, dist.init_process_group
    pending: list[Any] = []
    is_deferring = False

    def destroy_pending() -> None:
        groups, pending[:] = list(pending), []
        for group in groups:
            if dist.is_initialized():
                destroy(group)

    def destroy_later(group: Any = None) -> None:
        (pending.append if is_deferring and dist.is_initialized() else destroy)(group)

    def create_after_pending(*args: Any, **kwargs: Any) -> None:
        destroy_pending()
        create(*args, **kwargs)

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        nonlocal is_deferring
        is_deferring = True
        try:
            with (
                patches.replaced(patches.DESTROY_PROCESS_GROUP, destroy_later),
                patches.replaced(patches.INIT_PROCESS_GROUP, create_after_pending),
            ):
                yield
        finally:
            is_deferring = False

    try:
        yield block()
    finally:
        destroy_pending()


@dataclass(frozen=True)
class _TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Collective:
    """One call of a collective. It keeps the shapes of its tensors, but not the tensors."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name: str = operator._schema.name.partition("::")[2]
        self.is_point_to_point = self.name in _POINT_TO_POINT
        position = [argument.name for argument in operator._schema.arguments].index("process_group")
        self.group: Any = dist.ProcessGroup.unbox(args[position])
        self.members: list[int] = dist.get_process_group_ranks(self.group)
        first = tensors_in(args)[0]
        self.summary = self.name.strip("_")
        """The summary is equal on all members of the group if their calls match."""
        if self.name in _SAME_SIZE_ON_ALL_RANKS:
            self.summary += f" of {first.numel():,} {first.dtype}".replace("torch.", "")
        self._operator, self._device = operator, first.device
        self._arguments = map_leaves(_to_spec, (args, kwargs))

    def issued_so_far(self) -> int:
        """Returns how many collectives this rank has ever issued in the group."""
        return int(self.group._get_backend(self._device)._get_sequence_number_for_group())

    def issue_with_zeros(self) -> None:
        args, kwargs = map_leaves(_to_zeros, self._arguments)
        with torch.no_grad():
            wait(self._operator(*args, **kwargs))


def _to_spec(value: Any) -> Any:
    return _TensorSpec(tuple(value.shape), value.dtype, value.device) if isinstance(value, Tensor) else value


def _to_zeros(value: Any) -> Any:
    is_tensor = isinstance(value, _TensorSpec)
    return torch.zeros(value.shape, dtype=value.dtype, device=value.device) if is_tensor else value


def wait(result: Any) -> None:
    """Waits for the collective whose operator returned `result`."""
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None and (unboxed := dist.Work.unbox(work)) is not None:
        unboxed.wait()


class GlooCopies:
    """Recognises gloo's private copy of a reduce-scatter's input.

    No dispatch mode sees gloo make the copy, but one does see it being split while the work is waited for.
    """

    def __init__(self) -> None:
        self._scattered_bytes: set[int] = set()

    def is_split_by(self, func: Any, read: list[Tensor]) -> bool:
        """Whether the operator may be splitting such a copy. Call this for every operator."""
        if "reduce_scatter" in (name := operator_name(func)):
            self._scattered_bytes.update(t.nbytes for t in read if t.device.type == "cpu")
        if name not in ("split", "chunk") or type(read[0]) is not Tensor or read[0].requires_grad:
            return False
        return has_strided_data(read[0]) and read[0].untyped_storage().nbytes() in self._scattered_bytes


Interceptor = Callable[[Collective, Callable[[], Any]], Any]
"""Takes a call and the function that issues it, and returns that function's result."""


@contextlib.contextmanager
def intercepting(
    intercept: Interceptor, around: Callable[[], contextlib.AbstractContextManager[object]]
) -> Iterator[None]:
    """Passes each collective to `intercept`. The context from `around` encloses all the added work."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        issue = functools.partial(operator.redispatch, keys & below, *args, **kwargs)
        if keys.has(torch._C.DispatchKey.Meta):
            return issue()
        with around(), unobserved():
            return intercept(Collective(operator, args, kwargs), issue)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name, operator in _operators().items():
            hidden = functools.partial(untraced(kernel), operator)
            library.impl(name, hidden, "BackendSelect", with_keyset=True)
        yield


@functools.cache
def _operators() -> dict[str, Any]:
    names = (n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("c10d::") and "." not in n)
    operators = {name: getattr(torch.ops.c10d, name).default for name in names}
    return {name: op for name, op in operators.items() if "process_group" in str(op._schema)}
