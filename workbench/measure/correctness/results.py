"""Runs a workload for its results, and stores them so that a check never holds two sets in memory."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.compat.runtime import subclasses
from workbench.compat.runtime.dispatch import has_strided_data, plain_parts
from workbench.measure.correctness.changes import CHANGED
from workbench.measure.correctness.digests import strided_sample
from workbench.measure.correctness.distance import Scale, spans, tier_limits
from workbench.measure.workload import Results, Runner
from workbench.state.tensor_store import TensorStore

_MOST_LOADED_BYTES = 64 * 2**20


class Key(NamedTuple):
    phase: str
    name: str
    number: int
    """The number of earlier results with this name."""

    @property
    def is_gradient(self) -> bool:
        return self.name.startswith("the gradient")

    @property
    def is_output(self) -> bool:
        return self.name.startswith("output") and not self.name.endswith(CHANGED.format(""))


class StoredResult:
    def __init__(self, tensor: Tensor, tensor_store: TensorStore, *, is_state: bool = False) -> None:
        self.shape, self.dtype, self.count = tuple(tensor.shape), tensor.dtype, tensor.numel()
        flat = tensor.reshape(-1).contiguous()
        self._bytes = tensor_store.keep(
            flat.as_strided(flat.shape, (1,)).view(torch.uint8), "often" if is_state else "sometimes"
        )
        self._sample = strided_sample(flat)

    def read(self, start: int, stop: int) -> Tensor:
        return self._bytes.read(start * self.dtype.itemsize, stop * self.dtype.itemsize).view(self.dtype)

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        """Comparing reads the result several times. Inside, one of moderate size is fetched only once."""
        stored = self._bytes
        try:
            if stored.size_bytes <= _MOST_LOADED_BYTES:
                self._bytes = stored.on_its_device()
            yield
        finally:
            self._bytes = stored

    def equals(self, tensor: Tensor) -> bool:
        flat = tensor.reshape(-1)
        return all(torch.equal(flat[start:stop], self.read(start, stop)) for start, stop in spans(self.count))

    def is_zero(self) -> bool:
        return not any(self.read(*span).any() for span in spans(self.count))

    @functools.cached_property
    def scale(self) -> Scale:
        return Scale(self.read, self.shape, self._sample.double().nan_to_num(0, 0, 0))

    @functools.cached_property
    def _smallest_mask(self) -> float:
        return min(tier_limits(self._sample.double().nan_to_num(0, 0, 0))[1], 1e30)

    def sample(self, like: Tensor | None = None) -> Tensor:
        """Evenly spaced elements of this result or of one `like` it, with 0 for masks, NaN and infinity."""
        values = (self._sample if like is None else strided_sample(like.reshape(-1))).double()
        return values.where(values.abs() <= self._smallest_mask, 0)


def stored_results(run: Runner, tensor_store: TensorStore, **options: Any) -> dict[Key, StoredResult]:
    found: dict[Key, StoredResult] = {}

    def keep(key: Key, tensor: Tensor) -> None:
        found[key] = StoredResult(tensor, tensor_store, is_state=not (key.is_gradient or key.is_output))

    each_result(run, keep, **options)
    return found


def each_result(run: Runner, visit: Callable[[Key, Tensor], None], **options: Any) -> None:
    """Runs once, and calls `visit` with each output, changed tensor and gradient."""
    counts: Counter[tuple[str, str]] = Counter()

    def inspect(phase: str, results: Results) -> None:
        for name, value in results:
            for tensor in _comparable(value):
                visit(Key(phase, name, counts[phase, name]), tensor)
                counts[phase, name] += 1

    run(inspect=inspect, **options)


def _comparable(value: Any) -> Iterator[Tensor]:
    if isinstance(value, np.ndarray | np.generic):
        value = (
            torch.tensor(np.array(value), device="cpu")
            if value.dtype.kind in "biufc"
            else str(value.tolist())
        )
    if isinstance(value, str):
        value = torch.tensor(list(map(ord, value)), dtype=torch.int32, device="cpu")
    if isinstance(value, int) and abs(value) < 2**63:
        value = torch.tensor(value, dtype=torch.int64, device="cpu")
    if not isinstance(value, Tensor):
        value = torch.tensor(complex(value) if isinstance(value, complex) else float(value), device="cpu")
    value = subclasses.awaited(value).detach()
    if value.is_nested:
        parts = [value.values()] if value.layout == torch.jagged else value.unbind()
    elif value.layout != torch.strided:
        parts = [value.to_dense()]
    elif value.is_quantized:
        parts = [value.dequantize()]
    else:
        parts = [value] if has_strided_data(value) else plain_parts(value)
    for part in parts:
        part = part.resolve_conj().resolve_neg()
        yield torch.view_as_real(part) if part.is_complex() else part
