"""Gives compiled code the optimizer's step counters that Dynamo has moved, and eager code the user's own.

When Dynamo traces an optimizer on a GPU, it replaces each counter on the CPU by a copy on the GPU, and guards
on that copy. An eager step that found it there would wait for the GPU at every parameter.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


class MovedCounters:
    """Belongs to one compile of a step."""

    def __init__(self) -> None:
        self._moved: dict[int, Tensor] = {}
        """By the id of the parameter's state."""
        self._own: list[tuple[dict[str, Any], Tensor]] = []

    @contextlib.contextmanager
    def installed(self, optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
        states = (state for optimizer in optimizers for state in optimizer.state.values())
        self._own = [
            (s, s["step"]) for s in states if isinstance(s, dict) and isinstance(s.get("step"), Tensor)
        ]
        try:
            for state, own in self._own:
                if id(state) in self._moved:
                    state["step"] = self._moved[id(state)].copy_(own)
            yield
        finally:
            for state, own, moved in self._replaced():
                self._moved[id(state)], state["step"] = moved, own
            self._own = []

    def copy_to_own(self) -> None:
        """Lets the user's counters show what the compiled step has done, so that a check finds it."""
        for _, own, moved in self._replaced():
            own.copy_(moved)

    def _replaced(self) -> list[tuple[dict[str, Any], Tensor, Tensor]]:
        found = ((state, own, state.get("step")) for state, own in self._own)
        return [(s, own, now) for s, own, now in found if isinstance(now, Tensor) and _is_moved(now, own)]


def _is_moved(now: Tensor, own: Tensor) -> bool:
    return now.device != own.device
