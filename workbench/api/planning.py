"""Plans activation checkpoints for a memory limit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.api.arguments import checked_arguments
from workbench.errors import OptionError
from workbench.options import Options, bytes_in
from workbench.planning.plan import Plan, make_plan
from workbench.state.exclusive import one_thread_at_a_time
from workbench.state.randomness import generators_kept


def plan_checkpoints(
    model: torch.nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    memory_limit: int | float | str = "2GiB",
    *,
    slots: int = 500,
    loss: Callable[[Any], Any] | None = None,
) -> Plan:
    """Finds the checkpoints that make an eager training step fastest within a memory limit.

    The limit, in bytes or as text, covers parameters, inputs, gradients and activations. It is counted in
    `slots`: more of them waste less, and take longer to solve.

    >>> plan = plan_checkpoints(model, (tokens,), {"labels": tokens}, memory_limit="6GiB")
    >>> plan.apply(model)(tokens, labels=tokens).loss.backward()
    """
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"plan_checkpoints needs a module, not {type(model).__name__}.")
    if type(slots) is not int or not 1 <= slots <= 20_000:
        raise OptionError(f"slots must be a whole number from 1 to 20,000, not {slots!r}.")
    limit_bytes, options = bytes_in("memory_limit", memory_limit), Options(backward=True, loss=loss)
    with one_thread_at_a_time(), generators_kept():
        return make_plan(model, *checked_arguments(model, args, kwargs), limit_bytes, slots, options)
