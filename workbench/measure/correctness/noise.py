"""Tests for two harmless reasons why a backend may differ from eager: other random numbers, and rounding."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import OperatorObserver, operator_name, plain_parts, storages_in
from workbench.distributed import lockstep
from workbench.measure.correctness.reference import Key, Reference, each_result, sample_of
from workbench.measure.workload import Runner

# Each stage has its seeds, and the t statistic above which it rejects. Hundreds of tensors are tested, so a
# rejection counts only if the second stage agrees.
_STAGES = ((range(1, 9), 6.0), (range(9, 25), 5.0))
# The relative perturbation for each dtype is at least one rounding step. Float32 gets about a hundred, so
# that rare large effects of rounding are likelier in the probe than in a backend. For example, rounding can
# move a value across zero before a ReLU.
_JITTER = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# The error of a long sum scales with its terms, not its result, so a result near zero can change sign.
_LONG_SUMS = frozenset(("mm", "addmm", "bmm", "mv", "addmv", "convolution"))
_NOISE_MARGIN = 4
# Each probe is a seed and a sign. A value just beside zero crosses it in only one direction, so each
# perturbation is also tried with the opposite sign.
PROBES = ((0, 1), (0, -1), (1, 1), (1, -1))


def equal_in_distribution(
    reference: Reference, eager: Runner, run: Runner, keys: Collection[Key]
) -> set[Key]:
    """Returns the `keys` that depend on random numbers, and whose statistics over many seeds match eager's.

    Both sides run with the same seeds, and the test is on their differences. A backend that draws the same
    numbers as eager is therefore held to the usual tolerance.
    """
    suspects, cleared = set(keys), set()
    for seeds, threshold in _STAGES:
        theirs = _statistics(reference, eager, suspects, seeds)
        ours = _statistics(reference, run, suspects, seeds)
        for key in list(suspects):
            if key not in theirs or key not in ours:
                suspects.remove(key)
                continue
            floor = reference.tolerance.rtol * theirs[key][:, 1].mean() + (reference.tolerance.atol or 0)
            varies = any(bool((side[key].std(0) > floor).any()) for side in (theirs, ours))
            gap = ours[key] - theirs[key]
            allowed = floor + threshold * gap.std(0) / math.sqrt(len(seeds))
            if not varies:
                suspects.remove(key)
            elif bool((gap.mean(0).abs() <= allowed).all()):
                suspects.remove(key)
                cleared.add(key)
        if not lockstep.anyone("more seeds", suspects):
            break
    return cleared


def _statistics(reference: Reference, run: Runner, keys: Collection[Key], seeds: range) -> dict[Key, Tensor]:
    """Summarises each result that every seed yields, with one row for each seed.

    A row holds the mean, the RMS, the projection onto eager's result, whether any value is NaN or infinite,
    and the number of elements.
    """
    rows: dict[Key, list[Tensor]] = {key: [] for key in keys}

    def summarise(key: Key, tensor: Tensor) -> None:
        expected = reference.expected.get(key)
        if key in rows and expected is not None and tensor.dtype == expected.dtype:
            sample, direction = sample_of(tensor), expected.sample
            count = max(sample.numel(), 1)
            rms = sample.norm() / math.sqrt(count)
            comparable = tuple(tensor.shape) == expected.shape and bool(direction.any())
            likeness = sample @ direction / direction.norm() / math.sqrt(count) if comparable else 0.0
            not_finite = float((~tensor.isfinite()).any()) if tensor.is_floating_point() else 0.0
            row = [sample.sum() / count, rms, likeness, not_finite, tensor.numel()]
            rows[key].append(torch.tensor([float(value) for value in row], dtype=torch.float64, device="cpu"))

    for seed in seeds:
        each_result(run, summarise, seed=seed)
    return {key: torch.stack(found) for key, found in rows.items() if len(found) == len(seeds)}


def rounding_noise(reference: Reference, eager: Runner, seed: int, sign: int) -> dict[Key, float]:
    """Estimates how much RMS error rounding alone can cause in each result, using one of `PROBES`.

    Some results are ill-conditioned. For example, the gradient of a bias before a norm is zero except for
    rounding. Eager runs again with the last digits of each operator's result perturbed, which shows how far
    each result moves.
    """
    jitter = _Jitter(seed, sign)
    moved = reference.differences(eager, around=lambda phase: jitter)
    finite = (key for key in reference.expected if key in moved and math.isfinite(moved[key].rms))
    return {key: _NOISE_MARGIN * moved[key].rms for key in finite}


class _Jitter(OperatorObserver):
    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._seed, self._sign = seed, sign
        self._generators: dict[torch.device, torch.Generator] = {}

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        if "c10d" in func.namespace:  # A collective's result hasn't arrived yet.
            return
        inputs = set(map(id, storages_in(read)))
        for result in (part for tensor in results if not tensor.is_sparse for part in plain_parts(tensor)):
            if result.dtype in _JITTER and id(result.untyped_storage()) not in inputs:
                self._perturb(result, is_long_sum=operator_name(func) in _LONG_SUMS)

    def _perturb(self, result: Tensor, *, is_long_sum: bool) -> None:
        if result.device not in self._generators:
            self._generators[result.device] = torch.Generator(result.device).manual_seed(self._seed)
        reach = result.abs().mul_(_JITTER[result.dtype])
        if is_long_sum and result.numel():
            summed_in = torch.promote_types(result.dtype, torch.float32)
            reach += _JITTER[summed_in] * float(sample_of(result).abs().median())
        noise = torch.empty_like(result).uniform_(-1, 1, generator=self._generators[result.device])
        perturbed = noise.mul_(reach).mul_(self._sign).add_(result)
        # Whole numbers are masks, counts and positions, which rounding leaves exact.
        result.copy_(torch.where(result == result.round(), result, perturbed))
