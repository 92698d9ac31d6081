"""Reduces eager's results to a few numbers, by which a diff can tell whether two runs compute the same.

Each result becomes 16 random projections of up to 32,768 of its elements. The distance between two such
sketches is close to the distance between the results, and a run stores no tensor.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import plain_parts
from workbench.dynamo.gradients import UNUSUAL_SEED
from workbench.measure.correctness.checker import Checker
from workbench.measure.correctness.digests import digest, digest_of_values
from workbench.measure.correctness.results import StoredResult
from workbench.measure.correctness.tolerances import default_rtol
from workbench.measure.workload import Workload

_PROJECTIONS = 16
_MOST_OUTPUTS = 64


def summarize(checker: Checker, workload: Workload) -> dict[str, Any]:
    results, mutations = checker.reference.expected, workload.mutations
    generator = torch.Generator().manual_seed(UNUSUAL_SEED - 1)
    directions = torch.randn(2**15, _PROJECTIONS, generator=generator, dtype=torch.float32, device="cpu")

    def sketch(result: StoredResult) -> Tensor:
        sample = result.sample()
        return sample @ directions[: len(sample)].double() * math.sqrt(result.count / max(len(sample), 1))

    outputs = [(key.name, result) for key, result in results.items() if key.is_output][:_MOST_OUTPUTS]
    described = [
        {"name": name, "shape": str(list(result.shape)), "sketch": sketch(result).tolist()}
        for name, result in outputs
    ]
    # The gradients are added up, since a rewrite may name them differently, and some are mere rounding error.
    if gradients := [result for key, result in results.items() if key.is_gradient]:
        shapes = digest(sorted(result.shape for result in gradients))
        total = sum(map(sketch, gradients), torch.zeros(_PROJECTIONS, dtype=torch.float64, device="cpu"))
        gradient = {"shapes": shapes, "sketch": total.tolist()}
    parts = (part for tensor in mutations.existing_tensors() for part in plain_parts(tensor))
    return {
        "outputs": described,
        "gradients": gradient if gradients else None,
        "inputs": digest(sorted({digest_of_values(part) for part in parts})),
        "is_random": mutations.is_random,
        "tolerance": 2 * default_rtol(checker.dtype),
    }
