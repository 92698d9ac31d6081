"""The step of an estimate's `optimizer=`, on the stand-ins for the weights."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from workbench.compat.fakes import Fakes
from workbench.errors import OptionError, WorkbenchError, describe, unknown_name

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
    """`weights` are those that have a gradient."""
    try:
        made = choice if isinstance(choice, Optimizer) else choice(weights)
        if not isinstance(made, Optimizer):
            raise OptionError(f"optimizer= must give an optimizer, and gave {type(made).__name__}.")
        copy = _like(made, fakes)
        if set(weights).isdisjoint(weight for group in copy.param_groups for weight in group["params"]):
            raise OptionError(
                "The optimizer holds none of the parameters that this step trains. Pass its class or name."
            )
        for group in copy.param_groups:
            # The default on a GPU, which torch doesn't choose for fake tensors.
            if weights[0].is_cuda and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
        copy.step()
    except WorkbenchError:
        raise
    except Exception as error:
        raise OptionError(f"The optimizer's step can't be estimated: {describe(error)}") from error


def _like(optimizer: Optimizer, fakes: Fakes) -> Optimizer:
    """A new optimizer with the same settings, on the stand-ins."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), state=collections.defaultdict(dict))
    vars(copy).pop("step", None)  # A scheduler's wrapper, which would step the original.
    copy.param_groups = [{**g, "params": list(map(fakes.twin, g["params"]))} for g in optimizer.param_groups]
    return copy
