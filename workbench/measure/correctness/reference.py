"""Stores eager's results, and measures how far another run's results are from them.

Values are compared a few megabytes at a time against a copy in the `TensorStore`, so a check never holds two
sets of gradients in memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime import subclasses
from workbench.compat.runtime.dispatch import has_strided_data, plain_parts
from workbench.measure.workload import Results, Runner
from workbench.state.tensor_store import StoredBytes, TensorStore

Key = tuple[str, str, int]
"""Identifies a result by its phase, its name, and the number of earlier results with that name."""
_SAMPLE_SIZE = 2**14


@dataclass(frozen=True)
class Tolerance:
    """An element passes if ``|actual - eager| <= atol + rtol * |eager|``."""

    rtol: float
    atol: float | None
    """None means `rtol` times the largest magnitude in the tensor."""


@dataclass(frozen=True)
class Difference:
    passes: bool
    largest: float | None = None
    rms: float = math.inf
    problem: str | None = None
    """Says why the two can't be compared element by element, if they can't."""


@dataclass(frozen=True)
class Expected:
    values: StoredBytes
    shape: tuple[int, ...]
    dtype: torch.dtype
    magnitude: float
    sample: Tensor


def each_result(run: Runner, visit: Callable[[Key, Tensor], None], **options: Any) -> None:
    """Runs once, and calls `visit` with each output, changed tensor and gradient."""
    counts: Counter[tuple[str, str]] = Counter()

    def inspect(phase: str, results: Results) -> None:
        for name, value in results:
            for tensor in _comparable(value):
                visit((phase, name, counts[phase, name]), tensor)
                counts[phase, name] += 1

    run(inspect=inspect, **options)


def _comparable(value: Any) -> Iterator[Tensor]:
    if not isinstance(value, Tensor):
        value = torch.tensor(complex(value) if isinstance(value, complex) else float(value), device="cpu")
    value = subclasses.awaited(value).detach()
    if value.layout not in (torch.strided, torch.jagged):
        value = value.to_dense()
    for part in [value] if has_strided_data(value) else plain_parts(value):
        part = part.resolve_conj().resolve_neg()
        yield torch.view_as_real(part) if part.is_complex() else part


def sample_of(tensor: Tensor) -> Tensor:
    """Samples evenly spaced elements as finite float64 on the CPU. An odd step avoids sampling one column."""
    flat = tensor.reshape(-1)
    return flat[:: flat.numel() // _SAMPLE_SIZE | 1].to("cpu", torch.float64, copy=True).nan_to_num(0, 0, 0)


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.element_size() <= 4 else values.double()


class Reference:
    def __init__(self, eager: Runner, tensor_store: TensorStore, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self.expected: dict[Key, Expected] = {}

        def keep(key: Key, tensor: Tensor) -> None:
            flat = tensor.reshape(-1).contiguous()
            chunks = flat.split(2**20) if flat.numel() else ()
            magnitude = max((_largest_finite(_widened(chunk)) for chunk in chunks), default=0.0)
            kept = tensor_store.keep(_as_bytes(flat))
            self.expected[key] = Expected(kept, tuple(tensor.shape), tensor.dtype, magnitude, sample_of(flat))

        each_result(eager, keep)

    def differences(self, run: Runner, **options: Any) -> dict[Key, Difference]:
        """Runs once, and compares every result that either side has."""
        found: dict[Key, Difference] = {}
        each_result(run, lambda key, tensor: found.update({key: self._compare(key, tensor)}), **options)
        for key, expected in self.expected.items():
            if key not in found and (run.with_backward or key[0] != "backward"):
                found[key] = _absent(key, expected.magnitude, "is missing")
        return found

    def _compare(self, key: Key, tensor: Tensor) -> Difference:
        expected = self.expected.get(key)
        if expected is None:
            return _absent(key, _largest_finite(_widened(tensor)), "has no counterpart in eager")
        if tensor.dtype != expected.dtype:
            return Difference(False, problem=f"is {tensor.dtype}, not {expected.dtype}")
        if tuple(tensor.shape) != expected.shape:
            return Difference(False, problem=f"has shape {list(tensor.shape)}, not {list(expected.shape)}")
        rtol, atol = self.tolerance.rtol, self.tolerance.atol
        atol = rtol * expected.magnitude if atol is None else atol
        flat, passes, largest, squares = tensor.reshape(-1), True, 0.0, 0.0
        for offset, chunk in expected.values.chunks():
            wanted = chunk.view(expected.dtype)
            start = offset // flat.element_size()
            actual = flat[start : start + wanted.numel()].to(wanted.device)
            if not tensor.is_floating_point():
                passes = passes and torch.equal(actual, wanted)
            actual, wanted = _widened(actual), _widened(wanted)
            equal = (actual == wanted) | (actual.isnan() & wanted.isnan())
            error = (actual - wanted).abs_().masked_fill_(equal, 0).nan_to_num_(math.inf, math.inf)
            passes = passes and bool((error <= atol + rtol * wanted.nan_to_num(0, 0, 0).abs_()).all())
            largest = max(largest, float(error.max()))
            squares += float(error.double().square_().sum())
        return Difference(passes, largest, math.sqrt(squares / max(flat.numel(), 1)))


def _absent(key: Key, magnitude: float, problem: str) -> Difference:
    # Autograd gives no gradient where a compiled backward gives zeros.
    return (
        Difference(True, 0.0, 0.0)
        if key[1].startswith("the gradient") and not magnitude
        else Difference(False, problem=problem)
    )


def _as_bytes(flat: Tensor) -> Tensor:
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _largest_finite(values: Tensor) -> float:
    """Leaves out the huge values that stand for minus infinity in masks."""
    magnitudes = values.abs().nan_to_num_(0, 0, 0)
    return float(magnitudes.masked_fill_(magnitudes > 1e30, 0).max()) if values.numel() else 0.0
