"""Measures how far two tensors are apart, on a scale that a few huge values can't inflate.

The elements are put in tiers by the magnitude of eager's value: ordinary ones, outliers, and masks such as
-1e9. Each tier is measured against its own RMS, in three ways: over all its elements, in the worst slice
along any axis (a row or a channel, say), and at the worst element. Values are read a few megabytes at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Read = Callable[[int, int], Tensor]
"""Gives the elements of a flattened tensor from one position up to another."""
OVERALL, SLICE, ELEMENT = range(3)
_CHUNK = 2**18
_SHORTEST_ROW = 16
_OUTLIER_FACTOR = 64
_MASK_FACTOR = 1e4
_SMALLEST_MASK = 9e3
"""Older models mask with -10,000, which bfloat16 rounds to -9,984."""
_LARGEST = 1e140
"""Squares of larger values would overflow."""


@dataclass(frozen=True)
class Distance:
    figures: NDArray[np.float64]
    """Has a row for each tier, and the columns `OVERALL`, `SLICE` and `ELEMENT`."""
    largest: float
    """The largest absolute difference."""

    @property
    def relative(self) -> float:
        return float(self.figures[:, OVERALL].max())


def in_float64(values: Tensor) -> Tensor:
    """Only the CPU and CUDA are sure to have float64. Apple's GPUs and many of Intel's don't."""
    return (values if values.device.type in ("cpu", "cuda") else values.cpu()).double()


def reader(tensor: Tensor) -> Read:
    flat = tensor.reshape(-1)
    return lambda start, stop: flat[start:stop]


def spans(count: int, length: int = _CHUNK) -> Iterator[tuple[int, int]]:
    return ((start, min(start + length, count)) for start in range(0, count, length))


def tier_limits(sample: Tensor) -> tuple[float, float]:
    """The magnitudes above which a value is an outlier, and above which it is a mask."""
    magnitudes = sample.abs()
    nonzero = magnitudes[magnitudes > 0]
    if not nonzero.numel():
        return math.inf, math.inf
    # However many elements a mask covers, it is only one of the distinct values.
    distinct = nonzero.log2().mul_(128).round_().unique().div_(128).exp2_()
    if len(distinct) <= 2 and distinct[0] > _SMALLEST_MASK and len(nonzero) < len(magnitudes):
        return 0.0, 0.0  # It holds nothing but zeros and masks.
    typical = float(nonzero[nonzero <= 1000 * distinct.median()].median())
    return _OUTLIER_FACTOR * typical, max(_MASK_FACTOR * typical, _SMALLEST_MASK)


def absolute_errors(actual: Tensor, wanted: Tensor) -> Tensor:
    """Equal infinities and two NaNs agree. Any other value is infinitely far from one of those."""
    errors = (actual - wanted).abs_()
    if math.isfinite(errors.sum()):
        return errors
    agree = (actual == wanted) | (actual.isnan() & wanted.isnan())
    return errors.masked_fill_(agree, 0).nan_to_num_(math.inf, math.inf)


class _Sums:
    """Adds up a tensor's values along every axis, from its rows in order."""

    def __init__(self, leading: tuple[int, ...]) -> None:
        self._leading = leading
        self._rows: list[Tensor] = []
        self._columns: Tensor | int = 0

    def add(self, rows: Tensor) -> None:
        self._rows.append(rows.sum(1))
        if self._leading:
            self._columns = self._columns + rows.sum(0)

    def total(self) -> float:
        return float(torch.cat(self._rows).sum())

    def by_slice(self) -> Tensor:
        rows = torch.cat(self._rows)
        if not isinstance(self._columns, Tensor):
            return rows
        grid = rows.view(self._leading)
        axes = (grid.movedim(axis, 0).reshape(size, -1).sum(1) for axis, size in enumerate(self._leading))
        return torch.cat([rows, self._columns, *axes])


@dataclass(frozen=True)
class _Tier:
    number: int
    count: float
    rms: float
    slice_counts: Tensor
    slice_rms: Tensor


class Scale:
    """The magnitudes of one of eager's results. The result must have at least one element."""

    def __init__(self, eager: Read, shape: tuple[int, ...], sample: Tensor) -> None:
        self._eager, self._count, self._limits = eager, math.prod(shape), tier_limits(sample)
        leading, width = list(shape[:-1]), shape[-1] if shape else 1
        while len(leading) > 1 and width < _SHORTEST_ROW:
            width *= leading.pop()
        has_rows = bool(leading) and width <= _CHUNK
        self._leading = tuple(leading) if has_rows else ()
        self._width = width if has_rows else None
        self.largest_unmasked, self._has_tiers = 0.0, False
        for span in self._spans():
            magnitudes = self._magnitudes(span)
            self._has_tiers |= float(magnitudes.max()) > self._limits[0]
            unmasked = magnitudes.masked_fill_(magnitudes > min(self._limits[1], 1e30), 0)
            self.largest_unmasked = max(self.largest_unmasked, float(unmasked.max()))
        tiers = map(self._tier, range(3 if self._has_tiers else 1))
        self._tiers = [tier for tier in tiers if tier.count]
        self.is_nonzero = np.array([[tier.rms > 0] for tier in self._tiers])
        """For each tier. The figures of a tier of zeros are absolute, since nothing is relative to zero."""
        self.counts = np.array([[tier.count] for tier in self._tiers])

    def distance(self, actual: Read, wanted: Read) -> Distance:
        """Where `actual` has eager's own NaN or infinity, it is taken to be right."""
        sums = [_Sums(self._leading) for _ in self._tiers]
        figures, largest = np.zeros((len(self._tiers), 3)), 0.0
        for span in self._spans():
            values, magnitudes = self._rows(actual, span), self._magnitudes(span)
            errors = absolute_errors(values, self._rows(wanted, span))
            if (worst := float(errors.max())) == math.inf:
                as_in_eager = absolute_errors(values, self._rows(self._eager, span)) == 0
                worst = float(errors.masked_fill_(as_in_eager & errors.isinf(), 0).max())
            largest = max(largest, worst)
            for row, tier, squares in zip(figures, self._tiers, sums, strict=True):
                own = errors.where(self._is_in(tier.number, magnitudes), 0) if self._has_tiers else errors
                row[ELEMENT] = max(row[ELEMENT], float((own / (magnitudes + (tier.rms or 1))).max()))
                squares.add(own.square_())
        for row, tier, squares in zip(figures, self._tiers, sums, strict=True):
            row[OVERALL] = math.sqrt(squares.total() / tier.count) / (tier.rms or 1)
            by_slice = (squares.by_slice() / tier.slice_counts).sqrt_() / (tier.slice_rms + (tier.rms or 1))
            row[SLICE] = float(by_slice.max())
        return Distance(figures, largest)

    def sum_of_squares(self, distance: Distance | None = None) -> float:
        """Of the result's elements or, given a distance from it, of the errors."""
        if distance is None:
            return sum(tier.count * tier.rms**2 for tier in self._tiers)
        errors = zip(self._tiers, distance.figures[:, OVERALL], strict=True)
        return float(sum(tier.count * (error * (tier.rms or 1)) ** 2 for tier, error in errors))

    def _tier(self, number: int) -> _Tier:
        counts, squares = _Sums(self._leading), _Sums(self._leading)
        for span in self._spans():
            magnitudes = self._magnitudes(span)
            counts.add(is_in := self._is_in(number, magnitudes))
            squares.add(magnitudes.mul_(is_in).square_())
        count, slice_counts = counts.total(), counts.by_slice().clamp_(min=1)
        rms = math.sqrt(squares.total() / max(count, 1))
        return _Tier(number, count, rms, slice_counts, (squares.by_slice() / slice_counts).sqrt_())

    def _is_in(self, tier: int, magnitudes: Tensor) -> Tensor:
        low, high = (-1.0, *self._limits, math.inf)[tier : tier + 2]
        return (magnitudes > low) & (magnitudes <= high) if tier else magnitudes <= high

    def _spans(self) -> Iterator[tuple[int, int]]:
        return spans(self._count, _CHUNK - _CHUNK % (self._width or 1))

    def _rows(self, read: Read, span: tuple[int, int]) -> Tensor:
        return in_float64(read(*span)).reshape(-1, self._width or span[1] - span[0])

    def _magnitudes(self, span: tuple[int, int]) -> Tensor:
        return self._rows(self._eager, span).abs().nan_to_num_(0, 0).clamp_(max=_LARGEST)
