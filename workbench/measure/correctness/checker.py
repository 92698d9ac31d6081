"""Decides whether a backend computes the same results as eager."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from workbench import units
from workbench.distributed import lockstep
from workbench.measure.correctness import tolerances
from workbench.measure.correctness.distance import Distance
from workbench.measure.correctness.lower_precision import LowerPrecision
from workbench.measure.correctness.randomness import equal_in_distribution
from workbench.measure.correctness.reference import Difference, Reference
from workbench.measure.correctness.results import Key, StoredResult
from workbench.measure.correctness.rounding import Excuse, Rounding
from workbench.measure.correctness.updates import describe_wrong_update
from workbench.measure.variant import CheckRule
from workbench.measure.workload import Runner, phases_of
from workbench.record.schema import CHECKS
from workbench.state.tensor_store import TensorStore


@dataclass(frozen=True)
class CheckResult:
    method: str
    """The weakest of `schema.CHECKS` that a result needed."""
    max_error: float | None = None
    relative_error: float | None = None
    error: str | None = None
    remark: str | None = None
    """Describes a result that passes although it is far from eager's."""
    lacks_counterparts: bool = False
    """Whether some of the reference's results couldn't be checked, as the variant has other weights."""


class Checker:
    """Compares runs with eager's results for one workload. The user's tolerances are applied exactly."""

    def __init__(
        self, eager: Runner, tensor_store: TensorStore, rule: CheckRule, log: Callable[[str], None]
    ) -> None:
        self._eager, self._rule, mutations = eager, rule, eager.workload.mutations
        self._is_explicit = rule.rtol is not None or rule.atol is not None
        self.dtype = tolerances.least_precise(
            mutations.dtypes, eager.workload.ambient, with_cudnn=mutations.uses_cudnn
        )
        self._rtol = tolerances.default_rtol(self.dtype) if rule.rtol is None else rule.rtol
        self.reference = Reference(eager, tensor_store, rule)
        self._lower = LowerPrecision(eager, self.reference, rule.precision) if rule.precision else None
        self._rounding = Rounding(eager, self.reference, self.dtype, tensor_store, log)

    def check(self, run: Runner) -> dict[str, CheckResult]:
        differences = self.reference.differences(run, self._is_near)
        excused: dict[Key, Excuse] = {}
        if (error := self._other_structure(differences)) is not None:
            return dict.fromkeys(phases_of(run.workload), CheckResult("elementwise", error=error))
        # Under a lower precision, the error must be shown wherever it can be measured.
        closer = (self._lowered, self._random) if self._lower else (self._random, self._rounded)
        for find_excuses in (self._unrepeatable, *closer):
            failing = {key: d for key, d in differences.items() if not d.passes and key not in excused}
            if lockstep.anyone("a closer check", failing):
                excused |= find_excuses(run, failing)
        results = {
            phase: self._verdict({key: d for key, d in differences.items() if key.phase == phase}, excused)
            for phase in phases_of(run.workload)
        }
        if run.workload.is_whole_step and not differences:
            return {"step": CheckResult("unchecked")}
        if "step" in results and results["step"].error is None and not self._is_explicit:
            is_comparable = not any(each.method in ("partial", "statistical") for each in excused.values())
            if (
                is_comparable
                and not self._eager.workload.mutations.is_random
                and (error := describe_wrong_update(self._eager.workload, self.reference, differences))
            ):
                return {"step": dataclasses.replace(results["step"], error=error)}
        if any(key.name in run.workload.lacking_results for key in self.reference.expected):
            return {"step": dataclasses.replace(results["step"], method="partial", lacks_counterparts=True)}
        return results

    def _other_structure(self, differences: dict[Key, Difference]) -> str | None:
        """Only a variant of a whole step can be another function, and so return something else."""
        lone = {
            key: d.lone_shape for key, d in differences.items() if key.is_output and d.lone_shape is not None
        }
        if not lone or not self._eager.workload.is_whole_step or lockstep.team() is not None:
            return None
        expected = {key: result.shape for key, result in self.reference.expected.items() if key.is_output}
        actual = {
            key: shape for key, shape in (expected | lone).items() if (key in expected) != (key in lone)
        }

        def listed(shapes: dict[Key, tuple[int, ...]]) -> str:
            named = [f"{key.name} of shape {list(shape)}" for key, shape in shapes.items()]
            return units.counted(len(named), "value") + (f" ({units.listed(named, 200)})" if named else "")

        return (
            f"its outputs differ in structure. It returns {listed(actual)}, and {self._rule.against} returns "
            f"{listed(expected)}."
        )

    def _is_near(self, actual: Tensor, expected: StoredResult, distance: Distance) -> bool:
        if self._is_explicit:
            return tolerances.is_close(actual, expected, self._rtol, self._rule.atol)
        floors = self._lower.floors if self._lower else self._rounding.floors(expected)
        return bool((distance.figures <= floors).all())

    def _unrepeatable(self, run: Runner, failing: dict[Key, Difference]) -> dict[Key, Excuse]:
        return dict.fromkeys(self._differing_in_eager & failing.keys(), Excuse("partial"))

    @functools.cached_property
    def _differing_in_eager(self) -> set[Key]:
        """The results that differ between two eager runs, as when the function reads a new batch."""

        def is_repeated(actual: Tensor, expected: StoredResult, distance: Distance) -> bool:
            # A GPU's atomic additions round differently in every run.
            return self._is_near(actual, expected, distance) or distance.relative <= self._rtol

        again = self.reference.differences(self._eager, is_repeated)
        return {key for key, difference in again.items() if not difference.passes}

    def _random(self, run: Runner, failing: dict[Key, Difference]) -> dict[Key, Excuse]:
        if not lockstep.anyone("a check in distribution", run.workload.mutations.is_random):
            return {}
        rtol = self._rtol if self._is_explicit else tolerances.floor_of(self.dtype)
        if self._lower and not self._is_explicit:
            rtol = self._lower.resolution
        keys = equal_in_distribution(self.reference, self._eager, run, failing, rtol, self._rule.atol or 0)
        return dict.fromkeys(keys, Excuse("statistical"))

    def _rounded(self, run: Runner, failing: dict[Key, Difference]) -> dict[Key, Excuse]:
        if self._is_explicit:
            return {}
        return self._rounding.excuses(run, {key: d.distance for key, d in failing.items() if d.distance})

    def _lowered(self, run: Runner, failing: dict[Key, Difference]) -> dict[Key, Excuse]:
        if self._is_explicit or self._lower is None:
            return {}
        return self._lower.excuses({key: d.distance for key, d in failing.items() if d.distance})

    def _verdict(self, differences: dict[Key, Difference], excused: dict[Key, Excuse]) -> CheckResult:
        excuses = {key: excused.get(key, Excuse("elementwise")) for key in differences}
        method = min((excuse.method for excuse in excuses.values()), key=CHECKS.index, default="elementwise")
        compared = {
            key: d.distance
            for key, d in differences.items()
            if d.problem is None and excuses[key].method not in ("partial", "statistical")
        }
        meaningful = [d for key, d in compared.items() if key.is_output or not excuses[key].is_noise]
        wrong = [key for key, d in differences.items() if not d.passes and key not in excused]
        error = None
        if wrong:
            others = f" In all, {len(wrong)} of {len(differences)} results differ." if wrong[1:] else ""
            error = f"{wrong[0].name} {self._describe(wrong[0], differences[wrong[0]])}.{others}"
        relative_error = max((d.relative if d else 0.0 for d in meaningful), default=None)
        if self._lower is not None:
            is_complete = all(excuse.method != "statistical" for excuse in excuses.values())
            relative_error = self._lower.relative_error(compared) if is_complete else None
        return CheckResult(
            method,
            max((d.largest if d else 0.0 for d in compared.values()), default=None),
            relative_error,
            error,
            next((excuse.remark for excuse in excuses.values() if excuse.remark), None),
        )

    def _describe(self, key: Key, difference: Difference) -> str:
        if (distance := difference.distance) is None:
            return str(difference.problem)
        if distance.largest == math.inf:
            return f"has NaN or infinity where {self._rule.against} doesn't, or the reverse"
        magnitude = self.reference.expected[key].scale.largest_unmasked
        return (
            f"differs from {self._rule.against} by up to {distance.largest:.3g}, on values of up to "
            f"{magnitude:.3g}, with a relative error of {distance.relative:.2g}"
            f"{self._rounding.describe(key, self._rule.against == 'eager')}"
        )
