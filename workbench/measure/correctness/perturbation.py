"""Disturbs the last digits of each operator's result, to show what other rounding could do to a result.

Rounding can have rare, large effects that eager's own error happens not to show. For example, it can move a
value across zero before a ReLU. And without a precise reference, this is the only measure of rounding.
"""

from __future__ import annotations

import re
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from workbench.compat.runtime.dispatch import OperatorObserver, operator_name, plain_parts, storages_in

# The relative perturbation for each dtype is about one rounding step. Float32 gets about thirty, so that a
# probe moves every value across zero that a backend's rounding might.
_JITTER = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 7.5e-4, torch.bfloat16: 6e-3}
# The error of a long sum scales with its terms, not its result, so a result near zero can change sign.
_LONG_SUMS = frozenset(("mm", "addmm", "bmm", "mv", "addmv", "convolution"))
# Eager adds in a tree. A compiler may add up to this many terms one after another, with more error.
_MOST_TERMS_IN_A_ROW = 4096
_REDUCTION = re.compile("sum|mean|var|std|norm|loss|convolution_backward")
_ASSERTS = frozenset(("_assert_async",))
_PROBABILITIES = {"binary_cross_entropy": (0, 1), "bernoulli": (0,)}
_DRAWS_BY_WEIGHT = frozenset(("multinomial", "poisson"))
# Each probe is a seed and a sign. A value just beside zero crosses it in only one direction, so each
# perturbation is also tried with the opposite sign.
PROBES = ((0, 1), (0, -1), (1, 1), (1, -1))


class Perturbation(OperatorObserver):
    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._seed, self._sign = seed, sign
        self._constants: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A failed assert in a kernel would end the GPU's context, so no perturbed value may reach one."""
        name = operator_name(func)
        if name in _ASSERTS:
            return None
        for position in _PROBABILITIES.get(name, ()):  # A sum of perturbed probabilities can exceed 1.
            args = (*args[:position], args[position].clamp(0, 1), *args[position + 1 :])
        if name in _DRAWS_BY_WEIGHT:
            args = (args[0].abs(), *args[1:])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        if "c10d" in func.namespace:  # A collective's result hasn't arrived yet.
            return
        inputs, name = set(map(id, storages_in(read))), operator_name(func)
        # What is computed from integers alone often becomes an index again, as T5's position buckets do.
        if all(s in self._constants for s in storages_in([t for t in read if _has_fractions(t)])):
            if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
                self._constants.update(storages_in(results))
            return
        self._constants.difference_update(storages_in(results))
        sizes = (part.numel() for tensor in read for part in plain_parts(tensor))
        reduced = max(sizes, default=0) if _REDUCTION.search(name) else 0
        for result in (part for tensor in results if not tensor.is_sparse for part in plain_parts(tensor)):
            if result.dtype in _JITTER and id(result.untyped_storage()) not in inputs:
                terms = max((1, *result.shape)) if name == "cumsum" else reduced // max(result.numel(), 1)
                self._perturb(result, min(terms, _MOST_TERMS_IN_A_ROW), is_long_sum=name in _LONG_SUMS)

    def _perturb(self, result: Tensor, terms: int, *, is_long_sum: bool) -> None:
        if result.device not in self._generators:
            self._generators[result.device] = torch.Generator(result.device).manual_seed(self._seed)
        summed_in = torch.promote_types(result.dtype, torch.float32)
        reach = result.abs().mul_(max(_JITTER[result.dtype], terms * torch.finfo(summed_in).eps / 4))
        if is_long_sum and result.numel():
            reach += _JITTER[summed_in] * float(
                result.reshape(-1)[:: result.numel() // 2**14 | 1].abs().nanmedian()
            )
        noise = torch.empty_like(result).uniform_(-1, 1, generator=self._generators[result.device])
        noise = noise.add_(noise.sign()).div_(2)  # No value is moved by less than half of its reach.
        perturbed = noise.mul_(reach).mul_(self._sign).add_(result)
        # Whole numbers are masks, counts and positions, which rounding leaves exact.
        stays = result == result.round()
        if result.numel() and not is_long_sum:
            # The whole numbers around a result may be limits that later operators assert, as 0 and 1 are for
            # a probability, and the size of a table is for a position.
            stays |= (perturbed <= result.min().floor()) | (perturbed >= result.max().ceil())
        result.copy_(torch.where(stays, result, perturbed))


def _has_fractions(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
