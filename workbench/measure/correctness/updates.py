"""Checks an optimizer's update as a whole. It is so small that the weights' own check can miss it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from workbench.measure.correctness.distance import in_float64, spans
from workbench.measure.correctness.reference import Difference, Reference
from workbench.measure.correctness.results import Key
from workbench.measure.workload import Workload

# No update is 1 away from the right one, and its opposite 2. Adam turns the sign of a gradient that is nearly
# zero into a full step, so a lower precision needs much of the room below that.
_MOST_RELATIVE_ERROR = 0.7


def describe_wrong_update(
    baseline: Workload, reference: Reference, differences: Mapping[Key, Difference]
) -> str | None:
    """The baseline must be at its start, so that its weights have their values from before the update."""
    errors = updates = rounding = 0.0
    for name, weight in baseline.changed_tensors():
        key = Key("step", name, 0)
        after, distance = (
            reference.expected.get(key),
            differences[key].distance if key in differences else None,
        )
        if after is None or not weight.requires_grad or after.shape != weight.shape or not after.count:
            continue
        before = weight.detach().reshape(-1)
        for start, stop in spans(after.count) if after.dtype == weight.dtype else ():
            updates += float(
                (in_float64(after.read(start, stop)) - in_float64(before[start:stop])).square().sum()
            )
        if distance is not None:
            errors += after.scale.sum_of_squares(distance)
            rounding += torch.finfo(after.dtype).eps ** 2 * after.scale.sum_of_squares()
    if not updates or math.sqrt(errors) <= _MOST_RELATIVE_ERROR * math.sqrt(updates) + math.sqrt(rounding):
        return None
    return f"its update of the weights is wrong, with a relative error of {math.sqrt(errors / updates):.2g}."
