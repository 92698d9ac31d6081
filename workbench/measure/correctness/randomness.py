"""Tests whether a backend differs from eager only because it draws other random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

import torch
from torch import Tensor

from workbench.distributed import lockstep
from workbench.measure.correctness.digests import strided_sample
from workbench.measure.correctness.reference import Reference
from workbench.measure.correctness.results import Key, StoredResult, each_result
from workbench.measure.workload import Runner

# Each stage has its seeds, and the t statistic above which it rejects. Hundreds of tensors are tested, so a
# rejection counts only if the second stage agrees.
_STAGES = ((range(1, 9), 6.0), (range(9, 25), 5.0))


def equal_in_distribution(
    reference: Reference, eager: Runner, run: Runner, keys: Collection[Key], rtol: float, atol: float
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
            floor = rtol * theirs[key][:, 1].mean() + atol
            varies = any(bool((side[key].std(0) > floor).any()) for side in (theirs, ours))
            # The statistics of a large result hardly vary, even if each of its elements does.
            varies |= bool(theirs[key][:, -1].mean() > floor)
            gap = (ours[key] - theirs[key])[:, :-1]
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
    the number of elements, and the RMS of the difference from eager's result. A gradient that a seed
    doesn't yield counts as zeros, because LayerDrop skips whole layers at random.
    """
    rows: dict[Key, dict[int, Tensor]] = {key: {} for key in keys}

    def summarise(seed: int, key: Key, tensor: Tensor) -> None:
        expected = reference.expected.get(key)
        if key in rows and (reference.takes_dtype(tensor, expected) if expected else key.is_gradient):
            rows[key][seed] = _row(tensor, expected)

    for seed in seeds:
        each_result(run, functools.partial(summarise, seed), seed=seed)
    for key, found in rows.items():
        if key.is_gradient and len(found) < len(seeds):
            found |= dict.fromkeys(set(seeds) - found.keys(), _row_of_zeros(reference.expected.get(key)))
    complete = {key: found for key, found in rows.items() if len(found) == len(seeds)}
    return {key: torch.stack([found[seed] for seed in seeds]) for key, found in complete.items()}


def _row(tensor: Tensor, expected: StoredResult | None) -> Tensor:
    sample = expected.sample(tensor) if expected else strided_sample(tensor.reshape(-1)).double()
    count = max(sample.numel(), 1)
    rms = sample.norm() / math.sqrt(count)
    likeness, moved = 0.0, 0.0 if expected else float(rms)
    if expected and tuple(tensor.shape) == expected.shape and (direction := expected.sample()).any():
        likeness = float(sample @ direction / direction.norm()) / math.sqrt(count)
        moved = float((sample - direction).norm()) / math.sqrt(count)
    not_finite = float((~tensor.isfinite()).any()) if tensor.is_floating_point() else 0.0
    row = [sample.sum() / count, rms, likeness, not_finite, tensor.numel() if expected else 0, moved]
    return torch.tensor([float(value) for value in row], dtype=torch.float64, device="cpu")


def _row_of_zeros(expected: StoredResult | None) -> Tensor:
    row = torch.zeros(6, dtype=torch.float64, device="cpu")
    if expected:
        direction = expected.sample()
        row[4], row[5] = (
            math.prod(expected.shape),
            float(direction.norm()) / math.sqrt(max(len(direction), 1)),
        )
    return row
