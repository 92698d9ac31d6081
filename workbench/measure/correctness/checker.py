"""Decides whether a backend computes the same results as eager."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from workbench.distributed import lockstep
from workbench.measure.correctness import noise
from workbench.measure.correctness.reference import Difference, Key, Reference, Tolerance
from workbench.measure.workload import Runner, phases_of
from workbench.state.ambient import Ambient
from workbench.state.tensor_store import TensorStore

_TF32_RTOL = 4e-3
_RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: _TF32_RTOL, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class CheckResult:
    method: str
    """`elementwise`, or the weakest test that a result needed: `rounding`, `statistical` or `partial`."""
    max_error: float | None
    error: str | None = None


def default_rtol(dtypes: Collection[torch.dtype], ambient: Ambient, device: torch.device) -> float:
    """Picks the tolerance for the least precise dtype used, which under autocast isn't the results'."""
    rtols = [_RTOL[dtype] for dtype in dtypes if dtype in _RTOL]
    if torch.float32 in dtypes and ambient.uses_tf32(device):
        rtols.append(_TF32_RTOL)
    return max(rtols, default=_RTOL[torch.float32])


class Checker:
    """Compares runs with eager's results for one workload. The user's tolerances are applied exactly."""

    def __init__(
        self, eager: Runner, tensor_store: TensorStore, rtol: float | None, atol: float | None
    ) -> None:
        self._eager = eager
        self._excuses_rounding = rtol is None and atol is None
        if rtol is None:
            mutations = eager.workload.mutations
            rtol = default_rtol(mutations.dtypes, eager.workload.ambient, mutations.device())
        self._reference = Reference(eager, tensor_store, Tolerance(rtol, atol))
        self._noises: dict[tuple[int, int], dict[Key, float]] = {}

    def check(self, run: Runner) -> dict[str, CheckResult]:
        differences = self._reference.differences(run)
        failing = {key for key, difference in differences.items() if not difference.passes}
        excused: dict[Key, str] = {}
        for method, excuse in (
            ("partial", self._unrepeatable),
            ("statistical", self._random),
            ("rounding", self._rounding),
        ):
            remaining = {key: differences[key] for key in failing if key not in excused}
            if lockstep.anyone("a closer check", remaining):
                excused.update(dict.fromkeys(excuse(run, remaining), method))
        return {
            phase: self._verdict({k: d for k, d in differences.items() if k[0] == phase}, excused)
            for phase in phases_of(run.workload)
        }

    def _unrepeatable(self, run: Runner, failing: dict[Key, Difference]) -> set[Key]:
        return self._differing_in_eager & failing.keys()

    @functools.cached_property
    def _differing_in_eager(self) -> set[Key]:
        """The results that differ between two eager runs, as when the function reads a new batch."""
        return {key for key, again in self._reference.differences(self._eager).items() if not again.passes}

    def _random(self, run: Runner, failing: dict[Key, Difference]) -> set[Key]:
        if not lockstep.anyone("a check in distribution", run.workload.mutations.is_random):
            return set()
        return noise.equal_in_distribution(self._reference, self._eager, run, failing)

    def _rounding(self, run: Runner, failing: dict[Key, Difference]) -> set[Key]:
        if not self._excuses_rounding:
            return set()
        excused: set[Key] = set()
        for probe in noise.PROBES:
            explained = self._noise(probe)
            excused |= {
                key for key, difference in failing.items() if difference.rms <= explained.get(key, -1)
            }
            if not lockstep.anyone("another rounding probe", failing.keys() - excused):
                break
        return excused

    def _noise(self, probe: tuple[int, int]) -> dict[Key, float]:
        if probe not in self._noises:
            self._noises[probe] = {}
            # Perturbed values can fail an operator's own checks. In that case no difference is excused.
            with contextlib.suppress(Exception):
                self._noises[probe] = noise.rounding_noise(self._reference, self._eager, *probe)
        return self._noises[probe]

    def _verdict(self, differences: dict[Key, Difference], excused: dict[Key, str]) -> CheckResult:
        used = {excused[key] for key in differences if key in excused}
        method = next((m for m in ("partial", "statistical", "rounding") if m in used), "elementwise")
        compared = (d for key, d in differences.items() if excused.get(key) in (None, "rounding"))
        max_error = max((d.largest for d in compared if d.largest is not None), default=None)
        wrong = {key: d for key, d in differences.items() if not d.passes and key not in excused}
        if not wrong:
            return CheckResult(method, max_error)
        key = next(iter(wrong))
        others = f" {len(wrong) - 1} more of {len(differences)} results differ too." if len(wrong) > 1 else ""
        return CheckResult(method, max_error, f"{key[1]} {self._describe(key, wrong[key])}.{others}")

    def _describe(self, key: Key, difference: Difference) -> str:
        if difference.problem is not None:
            return difference.problem
        if difference.largest == math.inf:
            return "has NaN or infinity where eager doesn't, or the reverse"
        magnitude = self._reference.expected[key].magnitude
        return f"differs from eager by up to {difference.largest:.3g}, on values of up to {magnitude:.3g}"
