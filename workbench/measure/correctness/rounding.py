"""Decides whether a result that differs from eager's differs by no more than rounding explains.

It passes if it is about as near to a precise reference as eager's own result is.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.distributed import lockstep
from workbench.errors import RankLostError, describe
from workbench.measure.correctness import precise
from workbench.measure.correctness.distance import OVERALL, Distance, Read
from workbench.measure.correctness.perturbation import PROBES, Perturbation
from workbench.measure.correctness.reference import Reference
from workbench.measure.correctness.results import Key, StoredResult
from workbench.measure.correctness.tolerances import floor_of
from workbench.measure.workload import Runner
from workbench.state.tensor_store import TensorStore

# A backend may be this many times as far from the precise result as eager is: overall, in the worst slice and
# at the worst element. benchmarks/faults.py shows how much room honest backends need.
_MARGINS = np.array([2.0, 3.0, 4.0])
_PROBE_MARGIN, _STRICT_PROBE_MARGIN = 2.0, 1.1
_FEW_ELEMENTS = 256
"""With fewer, eager's own error may be small by luck."""
_NOISE = 0.25
"""If eager is this far from the precise result, its result is mostly rounding error."""
_MOST_FOR_A_GRADIENT = 0.9
_FAR_IN_FLOORS, _LEAST_FAR = 8, 1e-3


@dataclass(frozen=True)
class Excuse:
    method: str
    is_noise: bool = False
    """Whether eager's own result is mostly rounding error, so that a relative error says nothing."""
    remark: str | None = None


class Rounding:
    def __init__(
        self,
        eager: Runner,
        reference: Reference,
        least_precise: torch.dtype,
        tensor_store: TensorStore,
        log: Callable[[str], None],
    ) -> None:
        self._eager, self._reference, self._tensor_store, self._log = eager, reference, tensor_store, log
        self._least_floor = floor_of(least_precise)
        self._own: dict[Key, Distance] = {}

    def floors(self, expected: StoredResult, *, is_lenient: bool = False) -> NDArray[np.float64]:
        """For each tier, the distance that needs no explanation."""
        if not expected.dtype.is_floating_point:
            return np.zeros_like(expected.scale.counts)
        own = max(floor_of(expected.dtype), min(self._least_floor, floor_of(torch.float32)))
        has_few = (expected.scale.counts < _FEW_ELEMENTS) | is_lenient
        return np.where(expected.scale.is_nonzero, np.where(has_few, max(own, self._least_floor), own), 0)

    def excuses(self, run: Runner, from_eager: Mapping[Key, Distance]) -> dict[Key, Excuse]:
        """Gives the results that rounding explains. All ranks must call this together."""
        targets = self._targets(from_eager)
        from_precise = {}
        if lockstep.anyone("a precise reference", targets):
            from_precise = self._reference.distances(run, targets, targets)
        distances = {**from_eager, **from_precise}
        allowed = {key: self._allowed(key, key in from_precise) for key in distances}
        margins = {key: self._probe_margin(key, distances[key], key in from_precise) for key in distances}
        suspects = {key for key, margin in margins.items() if margin}
        excused = {key for key in suspects if (distances[key].figures <= allowed[key]).all()}
        is_noise = {key for key in from_precise if self._own[key].relative >= _NOISE}
        for probe in PROBES:
            if not lockstep.anyone("a rounding probe", suspects - excused):
                break
            for key, moved in self._moved(probe, suspects - excused).items():
                room = margins[key] * np.nan_to_num(moved.figures, posinf=0)
                if (distances[key].figures <= allowed[key] + room).all():
                    excused.add(key)
                    is_noise |= {key} if key not in from_precise and moved.relative >= _NOISE else set()
        return {
            key: Excuse("rounding" if key in from_precise else "eager-only", key in is_noise)
            if (remark := self._remark(key, from_eager[key], from_precise.get(key), key in is_noise)) is None
            else Excuse("far-from-eager", remark=remark)
            for key in excused
        }

    def describe(self, key: Key, is_eager: bool) -> str:
        """Says what a wrong result was judged by."""
        if (own := self._own.get(key)) is None:
            return ""
        whose = "eager's" if is_eager else "the baseline's"
        return f" ({whose} own error against {self._dtype_name} is {own.relative:.2g})"

    @property
    def _dtype_name(self) -> str:
        return str(precise.precise_dtype(self._eager)).removeprefix("torch.")

    @functools.cached_property
    def _precise(self) -> dict[Key, StoredResult]:
        try:
            with lockstep.attempt("the precise run"):
                return precise.precise_results(self._eager, self._tensor_store)
        except RankLostError:
            raise
        except Exception as error:
            self._log(f"{self._eager.workload.title} has no precise reference: {describe(error)}")
            return {}

    def _targets(self, keys: Mapping[Key, Distance]) -> dict[Key, Read]:
        results, targets = self._precise, {}
        for key in keys:
            expected = self._reference.expected[key]
            if key in results and results[key].shape == expected.shape:
                target = precise.with_eagers_masks(results[key], expected)
                if key not in self._own:
                    self._own[key] = expected.scale.distance(expected.read, target)
                targets[key] = target
        return targets

    def _allowed(self, key: Key, has_precise: bool) -> NDArray[np.float64]:
        floors = self.floors(self._reference.expected[key], is_lenient=not has_precise)
        return floors + _MARGINS * np.nan_to_num(self._own[key].figures, posinf=0) if has_precise else floors

    def _probe_margin(self, key: Key, distance: Distance, has_precise: bool) -> float:
        """How many times as far as a probe has moved it a result may be, or 0 if it can't be rounding.

        An output can't be wholly wrong where eager's is nearly right. A gradient can, when one value of a
        small batch crosses zero before a ReLU, but then a probe must move it just as far.
        """
        expected = self._reference.expected[key]
        relative = float((distance.figures[:, OVERALL] * expected.scale.is_nonzero[:, 0]).max())
        if not np.isfinite(distance.largest):
            return 0
        is_noise = self._own[key].relative >= _NOISE / 2 if has_precise else not key.is_output
        if is_noise or relative < (_MOST_FOR_A_GRADIENT if key.is_gradient else _NOISE):
            return _PROBE_MARGIN
        return _STRICT_PROBE_MARGIN if key.is_gradient else 0

    def _moved(self, probe: tuple[int, int], keys: set[Key]) -> dict[Key, Distance]:
        perturbation = Perturbation(*probe)
        # Perturbed values can fail an operator's own checks. In that case no difference is excused.
        with contextlib.suppress(Exception), lockstep.attempt("a perturbed run"):
            return self._reference.distances(self._eager, keys, around=lambda phase: perturbation)
        return {}

    def _remark(
        self, key: Key, from_eager: Distance, from_precise: Distance | None, is_noise: bool
    ) -> str | None:
        """A gradient that is zero except for rounding, as before a norm, differs under every backend."""
        is_far = from_eager.relative > max(_FAR_IN_FLOORS * self._least_floor, _LEAST_FAR)
        if from_precise is None or not is_far or (is_noise and not key.is_output):
            return None
        how_far = f"{key.name} differs from eager's by {from_eager.relative:.2g} of its size"
        if from_precise.relative < self._own[key].relative / 2 or not np.isfinite(from_eager.relative):
            return f"{how_far}, but is nearer to the result in {self._dtype_name} than eager's is"
        if from_eager.relative >= _NOISE and key.is_output:
            return f"{how_far}, but eager's is about as far from the result in {self._dtype_name}"
        return None
