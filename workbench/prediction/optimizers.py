"""Runs the step of an estimate's `optimizer=` on fake copies of the weights."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from workbench.compat.runtime.dispatch import map_leaves, plain_parts, tensors_in, unobserved
from workbench.compat.runtime.fake_tensors import Fakes
from workbench.errors import OptionError, WorkbenchError, describe, unknown_name
from workbench.prediction.fsdp_units import Weight
from workbench.prediction.tracker import Tracker
from workbench.record.memory_history import OPTIMIZER, History

OptimizerChoice = str | Optimizer | Callable[..., Optimizer] | None


def resolve(choice: OptimizerChoice) -> Optimizer | Callable[..., Optimizer] | None:
    if isinstance(choice, str):
        known = {
            n.lower(): kind
            for n, kind in vars(torch.optim).items()
            if isinstance(kind, type) and n != "Optimizer"
        }
        if choice.lower() not in known:
            raise unknown_name("optimizer", choice, known)
        return known[choice.lower()]
    if not (choice is None or isinstance(choice, Optimizer) or callable(choice)):
        raise OptionError(f"optimizer must be an optimizer, its class or its name, not {choice!r}.")
    return choice


def take_step(choice: Optimizer | Callable[..., Optimizer], weights: list[Any], fakes: Fakes) -> None:
    """Runs one optimizer step. `weights` are the parameters that have a gradient."""
    try:
        with fakes.users_code():
            made = choice if isinstance(choice, Optimizer) else choice(weights)
        if not isinstance(made, Optimizer):
            raise OptionError(f"optimizer= must return an optimizer, but it returned {type(made).__name__}.")
        copy = _like(made, fakes.substitute_for)
        if set(weights).isdisjoint(weight for group in copy.param_groups for weight in group["params"]):
            raise OptionError(
                "The optimizer holds none of the parameters that this step trains. Pass its class or name."
            )
        _step(copy, fakes)
    except WorkbenchError:
        raise
    except Exception as error:
        raise OptionError(f"The optimizer's step can't be estimated: {describe(error)}") from error


def _step(optimizer: Optimizer, fakes: Fakes) -> None:
    with fakes.only_tables_real(), fakes.users_code():
        optimizer.step()


class ShardedStep(NamedTuple):
    optimizer: Optimizer
    history: History


def step_on_shards(
    optimizer: Optimizer, weights: Sequence[Weight], trained: Collection[int], fakes: Fakes
) -> ShardedStep:
    """Runs the optimizer's step on one rank's shards.

    Dividing the unsharded step's memory would be wrong, because the state may depend on a parameter's size,
    as quantized state does. `trained` has the ids of the fake weights that get a gradient.
    """
    known = {id(weight.tensor): weight for weight in weights}
    modules: dict[Any, str | None] = {}

    def shard_of(tensor: Any) -> Any:
        weight = known.get(id(whole := fakes.substitute_for(tensor)))
        shape = weight.shard_shape if weight else whole.shape
        shard = torch.nn.Parameter(whole.detach().new_empty(shape), whole.requires_grad)
        shard.grad = torch.empty_like(shard) if id(whole) in trained else None
        modules[shard] = weight.module if weight else None
        return shard

    with fakes.active():
        copy = _like(optimizer, shard_of)
        with (tracker := Tracker(fakes.device_of)).tracking():
            try:
                _step(copy, fakes)
            except Exception as error:
                raise OptionError(
                    f"The optimizer's step can't be estimated on shards: {describe(error)}"
                ) from error
        with unobserved():
            kinds = {
                id(part.untyped_storage()): (OPTIMIZER, modules.get(shard))
                for shard, state in copy.state.items()
                for tensor in tensors_in(state)
                for part in plain_parts(tensor, fakes=True)
            }
            return ShardedStep(copy, tracker.history(kinds, ()))


def as_it_ran(optimizer: Optimizer, fakes: Fakes) -> Optimizer:
    """Copies the optimizer, with fake tensors in place of its weights and of any state that it had before."""
    copy = _like(optimizer, fakes.substitute_for)
    for key, state in optimizer.state.items():
        copy.state[fakes.substitute_for(key)] = map_leaves(fakes.substitute_for, state)
    return copy


def _like(optimizer: Optimizer, replace: Callable[[Any], Any]) -> Optimizer:
    """Returns a new optimizer with the same settings, for the weights that `replace` returns."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), state=collections.defaultdict(dict))
    # A scheduler wraps `step`, and its wrapper would step the original optimizer.
    vars(copy).pop("step", None)
    copy.param_groups = [{**g, "params": list(map(replace, g["params"]))} for g in optimizer.param_groups]
    return copy
