"""Measures the memory of optimizers: the size of their state, and the temporaries of their first step."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from workbench.compat.dynamo import tracing
from workbench.compat.dynamo.compile_ids import announcing_compiles
from workbench.compat.runtime import profiling
from workbench.compat.runtime.allocations import AllocationLog, logging_allocations
from workbench.compat.runtime.dispatch import plain_parts, tensors_in
from workbench.compat.runtime.subclasses import local_part
from workbench.measure.allocation_history import history_of
from workbench.record.memory_history import (
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    TEMPORARIES,
    Block,
    History,
    Origin,
)
from workbench.record.schema import Finding
from workbench.state.residents import kinds_of
from workbench.units import size

_STEP_COUNT_BYTES = 4


@dataclass
class OptimizerStep(History):
    """The temporaries of a first step. A compiled step has none here, because its graphs are replayed."""

    compile_ids: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class OptimizerMemory:
    sizes: list[dict[str, Any]] = field(default_factory=list)
    """The rows of the table `optimizers`."""
    state: list[Block] = field(default_factory=list)
    steps: list[OptimizerStep] = field(default_factory=list)
    inputs: list[Block] = field(default_factory=list)
    """The parameters and gradients that the steps read. Like `state` and `steps`, it needs `capture`."""


class OptimizerWatch:
    def __init__(self) -> None:
        self._steps: dict[torch.optim.Optimizer, OptimizerStep] = {}
        self._gradient_bytes = 0
        self._measures = True
        self._stepping: torch.optim.Optimizer | None = None
        self._listening, self._profiler = contextlib.ExitStack(), contextlib.ExitStack()
        self._log: AllocationLog | None = None

    @contextlib.contextmanager
    def watching(self, *, measures: bool = True) -> Iterator[None]:
        """Watches optimizer steps. With ``measures=False``, it only notes which optimizers step."""
        before, after = tracing.untraced(self._before), tracing.untraced(self._after)
        self._measures = measures

        def hook(function: Any) -> Any:
            # A compiled step is captured as a graph, and a hook with side effects would break that graph.
            return lambda *arguments: None if torch.compiler.is_compiling() else function(*arguments)

        with (
            register_optimizer_step_pre_hook(hook(before)),
            register_optimizer_step_post_hook(hook(after)),
            self._listening,
            self._profiler,
        ):
            yield

    def _before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        weights, is_first = _weights(optimizer), optimizer not in self._steps
        self._steps.setdefault(optimizer, OptimizerStep(times_us=[0.0]))
        if self._stepping is not None:
            return
        if is_first:
            self._gradient_bytes += sum(_sizes(weight.grad for weight in weights).values())
        # A closure runs the whole model, so the log would include Dynamo and the copying of inputs.
        if not self._measures or any(map(callable, (*args[1:], *kwargs.values()))):
            return
        self._stepping = optimizer
        self._listening.enter_context(announcing_compiles(self._compiling))
        if is_first and weights and not profiling.profiler_is_busy():
            self._log = self._profiler.enter_context(logging_allocations(weights[0].device))

    def _compiling(self, compile_id: str) -> None:
        """Stops logging, because the log would now include the compiler's memory and the copies of inputs."""
        assert self._stepping is not None
        self._steps[self._stepping].compile_ids.add(compile_id)
        self._profiler.close()
        self._log = None

    def _after(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if self._stepping is not optimizer:
            return
        self._profiler.close()
        self._listening.close()
        log, self._log, self._stepping = self._log, None, None
        if log is not None:
            found = history_of(log, log.allocations[0].time_ns if log.allocations else 0, math.inf)
            # A block that outlives the step is optimizer state, which is counted from the state's tensors.
            blocks = [
                replace(block, category=TEMPORARIES) for block in found.blocks if block.died != math.inf
            ]
            self._steps[optimizer] = OptimizerStep(
                blocks, times_us=found.times_us, reserved_bytes=found.reserved_bytes
            )

    def result(self, modules: Iterable[torch.nn.Module], device: torch.device) -> OptimizerMemory:
        kinds = kinds_of(modules, self._steps)
        sizes = _sizes([list(optimizer.state.values()) for optimizer in self._steps], device)
        state = [
            Block(size, origin=Origin(kinds[key][1]), category=OPTIMIZER)
            for key, size in sizes.items()
            if key in kinds
        ]
        weight_bytes = sum(_sizes(list(map(_weights, self._steps)), device).values())
        inputs = [Block(weight_bytes, category=PARAMETERS), Block(self._gradient_bytes, category=GRADIENTS)]
        return OptimizerMemory(state_sizes(self._steps), state, list(self._steps.values()), inputs)


def state_sizes(optimizers: Iterable[torch.optim.Optimizer]) -> list[dict[str, Any]]:
    """Builds the rows of the table `optimizers`. Pass the optimizers in the order that they stepped."""
    stepped = list(optimizers)
    return [_row(one) for n, one in enumerate(stepped) if not any(_wraps(one, o) for o in stepped[n + 1 :])]


def _wraps(outer: torch.optim.Optimizer, inner: torch.optim.Optimizer) -> bool:
    """Whether `outer` wraps `inner` and leaves the state to it, as ZeroRedundancyOptimizer does."""
    has_own_state = outer.state is not inner.state and any(outer.state.values())
    return not has_own_state and not set(_weights(outer)).isdisjoint(_weights(inner))


def _row(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Builds one optimizer's row. For a DTensor, only this rank's shard counts."""
    has_state = any(optimizer.state.values())
    weights = [
        local_part(weight)
        for weight in _weights(optimizer)
        if (optimizer.state.get(weight) or weight.grad is not None if has_state else weight.requires_grad)
    ]
    weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
    return {
        "optimizer": type(optimizer).__name__,
        "parameters": len(weights),
        "elements": sum(weight.numel() for weight in weights),
        "parameter_bytes": weight_bytes,
        "state_bytes": sum(_sizes(optimizer.state.values()).values()),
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


def _weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _sizes(values: Iterable[Any], device: torch.device | None = None) -> dict[int, int]:
    parts = (part for tensor in tensors_in(list(values)) for part in plain_parts(tensor, fakes=True))
    return {
        id(p.untyped_storage()): p.untyped_storage().nbytes() for p in parts if device in (None, p.device)
    }
