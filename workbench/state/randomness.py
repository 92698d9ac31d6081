"""Saves and restores every random number generator that a step is likely to draw from."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def _torch_generators() -> list[torch.Generator]:
    # torch.manual_seed is avoided, because it would also queue a seed for CUDA if CUDA hasn't started yet.
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


def _other_accelerators() -> list[tuple[Any, int]]:
    """The module and index of each device of MPS, XPU and the like, which have no list of generators."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or kind.type == "cuda":
        return []
    module = torch.get_device_module(kind)
    has_started = getattr(module, "is_initialized", module.is_available)()
    return [(module, index) for index in range(module.device_count() if has_started else 0)]


class RandomState:
    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = {generator: generator.get_state() for generator in _torch_generators()}
        self._others = {
            (module, index): module.get_rng_state(index) for module, index in _other_accelerators()
        }

    def include(self, generator: torch.Generator) -> None:
        """Adds a generator of the user's own, before its first draw."""
        self._torch.setdefault(generator, generator.get_state())

    def has_advanced(self) -> bool:
        """Whether torch or NumPy has drawn any random number since the state was saved.

        NumPy counts because Dynamo replaces its global generator with torch's, which gives other numbers.
        """
        if pickle.dumps(np.random.get_state()) != pickle.dumps(self._numpy):
            return True
        pairs = [(generator.get_state(), state) for generator, state in self._torch.items()]
        pairs += [(module.get_rng_state(index), state) for (module, index), state in self._others.items()]
        return not all(torch.equal(*pair) for pair in pairs)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in reversed(self._torch.items()):
            generator.set_state(state)
        for (module, index), state in self._others.items():
            module.set_rng_state(state, index)

    def reseed(self, seed: int) -> None:
        np.random.seed(seed)
        for generator in self._torch:
            generator.manual_seed(seed)
        for module in {module for module, _ in self._others}:
            getattr(module, "manual_seed_all", module.manual_seed)(seed)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Even an import can draw random numbers."""
    state = RandomState()
    try:
        yield
    finally:
        state.restore()
