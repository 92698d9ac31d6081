"""Notes which optimizers step in a job, and how much memory their steps take."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from workbench.measure.optimizers import OptimizerMemory, parameters_of, state_sizes, storage_sizes
from workbench.record.memory_history import (
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    TEMPORARIES,
    Block,
    History,
    Origin,
)
from workbench.state.residents import kinds_of
from workbench.state.user_state import live_instances

_MOST_OPTIMIZERS = 1024


@dataclass
class _Steps:
    gradient_bytes: int
    temporary_bytes: int = 0


class OptimizerLog:
    def __init__(self) -> None:
        self.stepped: dict[torch.optim.Optimizer, _Steps] = {}

    def note(self, optimizer: torch.optim.Optimizer) -> bool:
        """Is called before a step. Says whether it is this optimizer's first."""
        if optimizer in self.stepped or len(self.stepped) >= _MOST_OPTIMIZERS:
            return False
        gradients = (parameter.grad for parameter in parameters_of(optimizer))
        self.stepped[optimizer] = _Steps(sum(storage_sizes(gradients).values()))
        return True

    def expects_another(self) -> bool:
        """Whether some optimizer has parameters that no step has updated yet. This is slow."""
        updated = {id(weight) for optimizer in self.stepped for weight in parameters_of(optimizer)}
        others = (other for other in live_instances(torch.optim.Optimizer) if "param_groups" in vars(other))
        return any(id(weight) not in updated for other in others for weight in parameters_of(other))

    def note_temporaries(self, optimizer: torch.optim.Optimizer, size_bytes: int) -> None:
        if optimizer in self.stepped:
            self.stepped[optimizer].temporary_bytes = size_bytes

    def result(self, modules: Iterable[torch.nn.Module], device: torch.device) -> OptimizerMemory:
        """What the replayed graphs' memory timeline lacks of the optimizers."""
        kinds = kinds_of(modules, self.stepped)
        sizes = storage_sizes([list(optimizer.state.values()) for optimizer in self.stepped], device)
        state = [
            Block(size, origin=Origin(kinds[key][1]), category=OPTIMIZER)
            for key, size in sizes.items()
            if key in kinds
        ]
        weight_bytes = sum(storage_sizes(list(map(parameters_of, self.stepped)), device).values())
        gradient_bytes = sum(steps.gradient_bytes for steps in self.stepped.values())
        temporaries = [
            History([Block(steps.temporary_bytes, 0, category=TEMPORARIES, died=1)], times_us=[0.0] * 3)
            for steps in self.stepped.values()
        ]
        inputs = [Block(weight_bytes, category=PARAMETERS), Block(gradient_bytes, category=GRADIENTS)]
        return OptimizerMemory(state_sizes(self.stepped), state, temporaries, inputs)
