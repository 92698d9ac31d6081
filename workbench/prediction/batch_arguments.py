"""Gets the arguments for a batch size from the user's `make_args`, without allocating a large batch.

Large tensors that torch would make become meta tensors. Other libraries, such as numpy, can't be stopped from
allocating, so their memory is measured, and the shapes of a batch that is too large follow from smaller ones.
"""

from __future__ import annotations

import contextlib
import random
import tracemalloc
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from workbench import units
from workbench.compat.runtime.dispatch import flatten, unflatten
from workbench.compat.runtime.meta_results import MetaResults
from workbench.errors import OptionError, WorkbenchError
from workbench.state import saved
from workbench.state.objects import leaves
from workbench.state.randomness import RandomState
from workbench.state.reachable import named_values

_MOST_REAL_BYTES = 256 * 2**20
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    gpu: torch.device | None
    """The GPU that `make_args` puts them on."""
    has_stand_ins: bool
    """Whether meta tensors stand in for some of them."""

    def shapes(self) -> Hashable:
        """Equal for arguments that differ only in the values of their tensors and arrays."""
        values = self.args, self.kwargs
        inside_objects = (leaf for _, leaf in leaves(values, "", into_objects=True))
        return tuple(map(_shape_of, (*flatten(values)[0], *inside_objects)))


def _shape_of(value: Any) -> Hashable:
    if isinstance(value, Tensor) and value.is_nested:
        return value.numel()
    if isinstance(value, Tensor | np.ndarray):
        return tuple(value.shape), value.dtype
    if isinstance(value, str):
        return len(value)
    return value if isinstance(value, int) else type(value).__name__


class _Sample(NamedTuple):
    """What one call allocated, and its arguments with a meta tensor in the place of each tensor."""

    real_bytes: int
    values: list[Any]
    structure: Any
    gpu: torch.device | None


class BatchArguments:
    def __init__(self, make_args: Callable[[int], Any]) -> None:
        self._make_args = make_args
        self._samples: dict[int, _Sample] = {}
        self._allocates = False
        self._most_bytes = min(_MOST_REAL_BYTES, psutil.virtual_memory().available // 4)

    def at(self, batch: int) -> Arguments:
        while True:
            if len(self._samples) < 2:
                size = min(batch, 2 * max(self._samples, default=2))
            else:
                largest = max(self._samples)
                safe = largest * self._most_bytes // max(self._samples[largest].real_bytes, 1)
                if batch > max(safe, largest) and safe < 2 * largest:
                    return self._extrapolated(batch)
                size = min(batch, max(safe, largest))
            if (arguments := self._call(size)) and size == batch:
                return arguments

    def _call(self, batch: int) -> Arguments | None:
        """Returns None if `make_args` needs the values of its tensors. Later calls then really allocate."""
        state = RandomState()
        mode = MetaResults(state.include, allocates=self._allocates)
        try:
            with _named_generators_kept(self._make_args), _python_peak() as peak_bytes, mode.active():
                made = self._make_args(batch)
                real_bytes = peak_bytes() + (mode.real_bytes if self._allocates else 0)
        except Exception:
            if not mode.has_replaced:
                raise
            self._allocates = True
            self._samples.clear()
            return None
        finally:
            state.restore()
        args, kwargs = _args_and_kwargs(made)
        values, structure = flatten((args, kwargs))
        self._samples[batch] = _Sample(real_bytes, list(map(_without_data, values)), structure, mode.gpu)
        return Arguments(args, kwargs, mode.gpu, mode.has_replaced)

    def _extrapolated(self, batch: int) -> Arguments:
        (low, one), (high, other) = sorted(self._samples.items(), key=lambda item: item[0])[-2:]

        def size(small: int, large: int) -> int:
            return large + max(large - small, 0) * (batch - high) // (high - low)

        def grown(small: Any, large: Any) -> Any:
            if isinstance(large, Tensor) and isinstance(small, Tensor) and small.dim() == large.dim():
                shape = list(map(size, small.shape, large.shape))
                return large.new_empty(shape).requires_grad_(large.requires_grad)
            if type(small) is type(large) is int:
                return size(small, large)
            if isinstance(large, bool | float | str | None) and small == large:
                return large
            raise refusal

        refusal = WorkbenchError(
            f"make_args would take about {units.size(other.real_bytes * batch // high)} of this machine's "
            f"memory for a batch of {batch:,}. Have it return tensors, whose shapes follow from those of "
            "smaller batches."
        )
        if one.structure != other.structure:
            raise refusal
        args, kwargs = unflatten(list(map(grown, one.values, other.values)), other.structure)
        return Arguments(args, kwargs, other.gpu, has_stand_ins=True)


def _args_and_kwargs(made: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(made, Mapping):
        return (), dict(made)
    if not isinstance(made, Tensor | tuple | list):
        raise OptionError(
            f"make_args must return a tuple of arguments, a tensor or a dict of keyword arguments, not "
            f"{type(made).__name__}. For one argument, return (x,)."
        )
    return ((made,) if isinstance(made, Tensor) else tuple(made)), {}


def _without_data(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_nested and value.layout == torch.strided:
        return torch.empty(value.shape, dtype=value.dtype, device="meta", requires_grad=value.requires_grad)
    return value if isinstance(value, int | float | str | None) else type(value)


@contextlib.contextmanager
def _python_peak() -> Iterator[Callable[[], int]]:
    """Yields a function that returns the most that Python and numpy have allocated inside."""
    with contextlib.ExitStack() as stack:
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        tracemalloc.reset_peak()
        start_bytes = tracemalloc.get_traced_memory()[0]
        yield lambda: tracemalloc.get_traced_memory()[1] - start_bytes


@contextlib.contextmanager
def _named_generators_kept(fn: Any) -> Iterator[None]:
    """Restores the generators of Python and numpy that the function has in its variables."""
    values = named_values(fn) if isinstance(fn, types.FunctionType) else []
    with contextlib.ExitStack() as stack:
        for value in values:
            if isinstance(value, _GENERATORS) and (state := saved.buffer_or_generator(value)):
                stack.callback(state.put_back)
        yield
