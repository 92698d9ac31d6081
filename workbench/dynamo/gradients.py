"""Finds which outputs of a graph really receive a gradient, and makes random gradients to replay them with.

A graph often returns more than the loss depends on, such as logits or a key-value cache. A backward pass from
all outputs would cost more than the real one. A tensor hook can't tell whether a gradient comes from outside
the graph or from inside it, so this module reads the autograd graph instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime import autograd, dispatch, subclasses

_MARKS = "workbench"
UNUSUAL_SEED = 1_736_451_829
"""With a seed that users pick too, a gradient could equal their input, and a norm's backward would give 0."""


@dataclass
class GradientRecord:
    outputs: set[int] = field(default_factory=set)
    """Positions of the outputs that received a gradient from outside."""
    passes: int = 0
    waiting: int = 0
    """The number of calls since the last backward pass."""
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
                # The mark is stored on the node, so that it is freed with the user's autograd graph.
                autograd.notes_of(node).setdefault(_MARKS, []).append((number, index, invocation))


def trace_backward(roots: Iterable[Any], passes: int = 1) -> None:
    """Counts `passes` backward passes for each marked call that one from `roots` goes through."""
    reached = set()
    for node, number, consumer_position in autograd.gradient_paths(roots):
        for marked_number, index, invocation in autograd.notes_of(node).get(_MARKS, ()):
            if marked_number == number and consumer_position >= invocation.end_position:
                invocation.record.outputs.add(index)
                reached.add(invocation)
    for record in (invocation.record for invocation in reached):
        record.passes += passes
        record.most_waiting, record.waiting = max(record.most_waiting, record.waiting), 0


def dense_values(output: Tensor) -> Tensor:
    """The stored values of a nested or sparse output, which take an ordinary gradient, or else the output."""
    if not (output.is_nested or dispatch.is_sparse(output)):
        return output
    with torch.enable_grad():
        return (output.coalesce() if output.is_sparse else output).values()


class GradientSeeds:
    """Random gradients for outputs. They are the same in every round, and don't use torch's global RNG."""

    def __init__(self) -> None:
        self._seeds: dict[tuple[Any, ...], Tensor] = {}

    def matching(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [self._seed(position, output) for position, output in enumerate(outputs)]

    def tensors(self) -> list[Tensor]:
        return list(self._seeds.values())

    def _seed(self, position: int, output: Tensor) -> Tensor:
        key = (position, tuple(output.shape), output.dtype, output.device)
        if key not in self._seeds:
            # Allocate it where a dry run sees it, or the dry run would count it among the user's tensors.
            seed = self._seeds[key] = subclasses.empty_gradient(output)
            if dispatch.is_fake(seed):
                return seed
            with dispatch.unobserved():
                generator = torch.Generator().manual_seed(UNUSUAL_SEED + position)
                own = subclasses.local_part(seed)
                dtype = torch.complex64 if own.is_complex() else torch.float32
                own.copy_(torch.randn(own.shape, generator=generator, dtype=dtype, device="cpu"))
        return self._seeds[key]
