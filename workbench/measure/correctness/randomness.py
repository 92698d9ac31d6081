"""Tests whether a backend differs from eager only because it draws other random numbers."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch import Tensor

from workbench.distributed import lockstep
from workbench.measure.correctness.reference import Reference
from workbench.measure.correctness.results import Key, each_result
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
    the number of elements, and the RMS of the difference from eager's result.
    """
    rows: dict[Key, list[Tensor]] = {key: [] for key in keys}

    def summarise(key: Key, tensor: Tensor) -> None:
        expected = reference.expected.get(key)
        if key in rows and expected is not None and reference.takes_dtype(tensor, expected):
            sample, direction = expected.sample(tensor), expected.sample()
            count = max(sample.numel(), 1)
            rms = sample.norm() / math.sqrt(count)
            comparable = tuple(tensor.shape) == expected.shape and bool(direction.any())
            likeness = sample @ direction / direction.norm() / math.sqrt(count) if comparable else 0.0
            moved = (sample - direction).norm() / math.sqrt(count) if comparable else 0.0
            not_finite = float((~tensor.isfinite()).any()) if tensor.is_floating_point() else 0.0
            row = [sample.sum() / count, rms, likeness, not_finite, tensor.numel(), moved]
            rows[key].append(torch.tensor([float(value) for value in row], dtype=torch.float64, device="cpu"))

    for seed in seeds:
        each_result(run, summarise, seed=seed)
    return {key: torch.stack(found) for key, found in rows.items() if len(found) == len(seeds)}
