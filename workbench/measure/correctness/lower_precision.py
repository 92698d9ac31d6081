"""Checks a variant that lowers the precision on purpose, against a baseline that doesn't.

How far a lower precision moves a result depends on the model. So a result that is beyond a small distance is
compared with how far autocast moves the baseline's own.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.distributed import lockstep
from workbench.measure.correctness.distance import Distance
from workbench.measure.correctness.reference import Reference
from workbench.measure.correctness.results import Key
from workbench.measure.correctness.rounding import Excuse
from workbench.measure.precision import RESOLUTIONS
from workbench.measure.workload import Runner

# The multiples of the precision's resolution that need no explanation: overall, in the worst slice, and at
# the worst element.
_FLOORS = np.array([1.0, 2.0, 4.0])
_MARGIN = 3.0
_NOISE = 0.25
"""If autocast alone moves a result this far, the result is mostly rounding error."""
_MOST_FOR_AN_OUTPUT = 0.5


class LowerPrecision:
    def __init__(self, eager: Runner, reference: Reference, precision: str) -> None:
        self._eager, self._reference = eager, reference
        self.resolution = RESOLUTIONS[precision]
        self._autocast = "float16" if precision in ("float16", "TF32") else "bfloat16"
        self.floors: NDArray[np.float64] = self.resolution * _FLOORS

    def excuses(self, distances: Mapping[Key, Distance]) -> dict[Key, Excuse]:
        """Gives the results that the lower precision explains. All ranks must call this together."""
        found, scale = {}, self.resolution / RESOLUTIONS[self._autocast]
        for key in self._moved.keys() & distances.keys():
            distance, moved = distances[key], self._moved[key]
            if not math.isfinite(distance.largest):
                continue
            is_noise = not key.is_output and scale * moved.relative >= _NOISE
            allowed = self.floors + _MARGIN * scale * np.nan_to_num(moved.figures, posinf=0)
            is_lost = key.is_output and distance.relative > _MOST_FOR_AN_OUTPUT
            if is_noise or ((distance.figures <= allowed).all() and not is_lost):
                found[key] = Excuse("rounding", is_noise)
        return found

    def relative_error(self, distances: Mapping[Key, Distance | None]) -> float | None:
        """The largest error of an output, of all gradients as one vector, or of all changed tensors as one.

        Taken alone, a gradient that is nearly zero would decide the figure.
        """
        groups: dict[object, list[Key]] = {}
        for key in distances:
            groups.setdefault(key if key.is_output else key.is_gradient, []).append(key)
        return max((self._joint_error(keys, distances) for keys in groups.values()), default=None)

    def _joint_error(self, keys: Iterable[Key], distances: Mapping[Key, Distance | None]) -> float:
        errors = values = 0.0
        for key in keys:
            distance, expected = distances[key], self._reference.expected.get(key)
            if distance is not None and key.is_output:
                return distance.relative
            if expected is not None and expected.count and expected.dtype.is_floating_point:
                values += expected.scale.sum_of_squares()
                errors += expected.scale.sum_of_squares(distance) if distance else 0
        return math.sqrt(errors / (values or 1))

    @functools.cached_property
    def _moved(self) -> dict[Key, Distance]:
        device, dtype = self._eager.workload.mutations.device(), getattr(torch, self._autocast)
        run = Runner(self._eager.workload, self._eager.compiled, lambda: torch.autocast(device.type, dtype))
        keys = [key for key, expected in self._reference.expected.items() if expected.count]
        # If the baseline fails under autocast, no difference is excused.
        with contextlib.suppress(Exception), lockstep.attempt("a run under autocast"):
            return self._reference.distances(run, keys)
        return {}
