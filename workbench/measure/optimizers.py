"""Measures the size of optimizers' state, and compares it with AdamW's."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.compat.runtime.dispatch import plain_parts, tensors_in
from workbench.compat.runtime.subclasses import local_part
from workbench.record.memory_history import (
    Block,
    History,
)
from workbench.record.schema import Finding
from workbench.units import size

_STEP_COUNT_BYTES = 4


@dataclass(frozen=True)
class OptimizerMemory:
    sizes: list[dict[str, Any]] = field(default_factory=list)
    """The rows of the table `optimizers`."""
    state: list[Block] = field(default_factory=list)
    steps: list[History] = field(default_factory=list)
    """The temporaries of each optimizer's step. A compiled step has none, because its graphs are replayed."""
    inputs: list[Block] = field(default_factory=list)
    """The parameters and gradients that the steps read. Like `state` and `steps`, it needs `capture`."""
    compile_ids: Collection[str] = ()
    """Dynamo's ids for the graphs that the steps ran."""


def state_sizes(optimizers: Iterable[torch.optim.Optimizer]) -> list[dict[str, Any]]:
    """Builds the rows of the table `optimizers`. Pass the optimizers in the order that they stepped."""
    stepped = list(optimizers)
    return [_row(one) for n, one in enumerate(stepped) if not any(_wraps(one, o) for o in stepped[n + 1 :])]


def _wraps(outer: torch.optim.Optimizer, inner: torch.optim.Optimizer) -> bool:
    """Whether `outer` wraps `inner` and leaves the state to it, as ZeroRedundancyOptimizer does."""
    has_own_state = outer.state is not inner.state and any(outer.state.values())
    return not has_own_state and not set(parameters_of(outer)).isdisjoint(parameters_of(inner))


def _row(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Builds one optimizer's row. For a DTensor, only this rank's shard counts."""
    has_state = any(optimizer.state.values())
    weights = [
        local_part(weight)
        for weight in parameters_of(optimizer)
        if (optimizer.state.get(weight) or weight.grad is not None if has_state else weight.requires_grad)
    ]
    weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
    return {
        "optimizer": type(optimizer).__name__,
        "parameters": len(weights),
        "elements": sum(weight.numel() for weight in weights),
        "parameter_bytes": weight_bytes,
        "state_bytes": sum(storage_sizes(optimizer.state.values()).values()),
        "adamw_state_bytes": 2 * weight_bytes + _STEP_COUNT_BYTES * len(weights),
    }


def state_findings(rows: Iterable[Mapping[str, Any]]) -> Iterator[Finding]:
    for row in rows:
        own, plain = row["state_bytes"], row["adamw_state_bytes"]
        # Small differences are ignored, because some Adam variants keep one more counter for each parameter.
        if row["elements"] and abs(own - plain) > 2 * _STEP_COUNT_BYTES * row["parameters"]:
            held = f"{size(own)} of state, {own / plain:.0%} of" if own else "no state, compared with"
            message = (
                f"{row['optimizer']} holds {held} the {size(plain)} that AdamW would hold "
                "for the same parameters."
            )
            yield Finding("optimizer-state", "info", message)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def storage_sizes(values: Iterable[Any], device: torch.device | None = None) -> dict[int, int]:
    parts = (part for tensor in tensors_in(list(values)) for part in plain_parts(tensor, fakes=True))
    return {
        id(p.untyped_storage()): p.untyped_storage().nbytes() for p in parts if device in (None, p.device)
    }
