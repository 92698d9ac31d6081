"""Which outputs of a graph really receive a gradient, and the stand-ins for those gradients.

A graph often returns more than the loss depends on (logits, a key-value cache), and a backward pass from
all of it would be another, dearer one. A tensor hook can't tell a gradient from outside from one that
arises inside the graph, so the backward pass's own graph is read instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime import autograd, dispatch, subclasses

_MARKS = "workbench"


@dataclass
class GradientRecord:
    outputs: set[int] = field(default_factory=set)
    """Positions of the outputs that received a gradient from outside."""
    passes: int = 0
    waiting: int = 0
    """The calls since the last backward pass."""
    most_waiting: int = 0


@dataclass(frozen=True, eq=False)
class _Invocation:
    record: GradientRecord
    end_position: int


def mark_outputs(outputs: Sequence[Any], start_position: int, record: GradientRecord) -> None:
    """Marks the outputs of a call that began at `start_position`, for `trace_backward` to find."""
    invocation = _Invocation(record, autograd.next_position())
    record.waiting += 1
    for index, output in enumerate(outputs):
        if isinstance(output, Tensor) and output.requires_grad:
            for node, number in autograd.producers(output, start_position):
                # Kept on the node, so that the mark lives as long as the user's graph and no longer.
                autograd.notes_of(node).setdefault(_MARKS, []).append((number, index, invocation))


def trace_backward(roots: Iterable[Any]) -> None:
    """Updates the record of each marked call that a backward pass from `roots` goes through."""
    reached = set()
    for node, number, consumer_position in autograd.gradient_paths(roots):
        for marked_number, index, invocation in autograd.notes_of(node).get(_MARKS, ()):
            if marked_number == number and consumer_position >= invocation.end_position:
                invocation.record.outputs.add(index)
                reached.add(invocation)
    for record in (invocation.record for invocation in reached):
        record.passes += 1
        record.most_waiting, record.waiting = max(record.most_waiting, record.waiting), 0


class GradientSeeds:
    """Random gradients for some outputs: the same in every round, and not drawn from torch's stream."""

    def __init__(self) -> None:
        self._seeds: dict[tuple[Any, ...], Tensor] = {}

    def matching(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [self._seed(position, output) for position, output in enumerate(outputs)]

    def tensors(self) -> list[Tensor]:
        return list(self._seeds.values())

    def _seed(self, position: int, output: Tensor) -> Tensor:
        key = (position, tuple(output.shape), output.dtype, output.device)
        if key not in self._seeds:
            # Allocated in view of a survey, which would otherwise count it among the user's tensors.
            seed = self._seeds[key] = subclasses.empty_gradient(output)
            if dispatch.is_fake(seed):
                return seed
            with dispatch.unobserved():
                generator = torch.Generator().manual_seed(position)
                own = subclasses.local_part(seed)
                own.copy_(torch.randn(own.shape, generator=generator, dtype=torch.float32, device="cpu"))
        return self._seeds[key]
