"""Keeps eager's results for one workload, and measures how far another run's results are from them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from workbench.measure.correctness.distance import Distance, Read, reader
from workbench.measure.correctness.results import Key, StoredResult, each_result, stored_results
from workbench.measure.variant import CheckRule
from workbench.measure.workload import Runner
from workbench.state.tensor_store import TensorStore


@dataclass(frozen=True)
class Difference:
    passes: bool
    distance: Distance | None = None
    """It is None if the two are equal, or if there is a `problem`."""
    problem: str | None = None
    """Says why the two can't be compared element by element."""
    lone_shape: tuple[int, ...] | None = None
    """The shape of a result that only one side has."""


Rule = Callable[[Tensor, StoredResult, Distance], bool]
"""Says whether a result is near enough to eager's, given the distance between them."""


class Reference:
    def __init__(self, eager: Runner, tensor_store: TensorStore, check: CheckRule) -> None:
        self._check = check
        self.expected = stored_results(eager, tensor_store)

    def differences(self, run: Runner, rule: Rule) -> dict[Key, Difference]:
        """Runs once, and compares every result that either side has."""
        found: dict[Key, Difference] = {}
        each_result(run, lambda key, tensor: found.update({key: self._compare(key, tensor, rule)}))
        for key, expected in self.expected.items():
            is_due = key.name not in run.workload.lacking_results and (
                run.with_backward or key.phase != "backward"
            )
            if key not in found and is_due:
                found[key] = _absent(key, expected.is_zero(), "is missing", expected.shape)
        return found

    def takes_dtype(self, tensor: Tensor, expected: StoredResult) -> bool:
        are_floats = tensor.is_floating_point() and expected.dtype.is_floating_point
        return tensor.dtype == expected.dtype or (self._check.allows_casts and are_floats)

    def distances(
        self, run: Runner, keys: Collection[Key], targets: Mapping[Key, Read] | None = None, **options: Any
    ) -> dict[Key, Distance]:
        """Runs once, and measures how far some results are from `targets`, which by default are eager's."""
        found: dict[Key, Distance] = {}

        def measure(key: Key, tensor: Tensor) -> None:
            if key in keys and tuple(tensor.shape) == (expected := self.expected[key]).shape:
                found[key] = expected.scale.distance(
                    reader(tensor), targets[key] if targets else expected.read
                )

        each_result(run, measure, **options)
        return found

    def _compare(self, key: Key, tensor: Tensor, rule: Rule) -> Difference:
        expected = self.expected.get(key)
        if expected is None:
            return _absent(
                key, not tensor.any(), f"has no counterpart in {self._check.against}", tensor.shape
            )
        if not self.takes_dtype(tensor, expected):
            return Difference(False, problem=f"is {tensor.dtype}, not {expected.dtype}")
        if tuple(tensor.shape) != expected.shape:
            return Difference(False, problem=f"has shape {list(tensor.shape)}, not {list(expected.shape)}")
        with expected.loaded():
            if expected.equals(tensor := tensor.contiguous()):  # This promotes dtypes.
                return Difference(True)
            distance = expected.scale.distance(reader(tensor), expected.read)
            return Difference(tensor.is_floating_point() and rule(tensor, expected, distance), distance)


def _absent(key: Key, is_zero: bool, problem: str, shape: Sequence[int]) -> Difference:
    # Autograd gives no gradient where a compiled backward gives zeros.
    return Difference(True) if key.is_gradient and is_zero else Difference(False, None, problem, tuple(shape))
