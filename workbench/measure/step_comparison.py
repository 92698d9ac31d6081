"""Compares whole steps that may be different functions, or one function under different settings.

>>> with contextlib.closing(StepComparison((x,), {}, options, settings)) as comparison:
...     comparison.add("plain", model, eager)
...     comparison.add("rewrite", rewrite, inductor)
...     comparison.measure(["plain", "rewrite"])["rewrite"]

A variant stays compiled until it is removed, so it can be measured again beside others.
"""

from __future__ import annotations

import dataclasses
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.backends.backend import Backend
from workbench.dynamo.step import Step
from workbench.errors import OptionError
from workbench.measure import precision
from workbench.measure.candidate import free_cuda_graph_pools
from workbench.measure.comparison import compare
from workbench.measure.failures import classify
from workbench.measure.outcome import Outcome, Outcomes
from workbench.measure.profiled_passes import profile_whole_steps
from workbench.measure.settings import HEADLINE_PATIENCE, Settings
from workbench.measure.variant import Variant
from workbench.measure.variant_steps import VariantSteps
from workbench.measure.whole_step import StepWorkload
from workbench.measure.workload import Runner
from workbench.options import Options


class StepComparison:
    """The first variant that is added is the baseline."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, settings: Settings
    ) -> None:
        self._steps, self._settings = VariantSteps(args, kwargs, options, settings.log), settings
        self.variants: dict[str, Variant] = {}
        self._failed: Outcomes = {}
        self._baseline: str | None = None

    def add(self, label: str, fn: Any, backend: Backend, *, may_fail: bool = True) -> None:
        """Runs the variant once. A failure becomes its outcome if it `may_fail`, or ran out of memory."""
        self._baseline = self._baseline or label
        self._settings.announce(f"running {label} once")
        try:
            self.variants[label] = self._steps.add(label, fn, backend)
        except Exception as error:
            status, text = classify(error)
            if not may_fail and status != "oom":
                raise
            self._settings.log(f"{label}:\n{''.join(traceback.format_exception(error))}")
            traceback.clear_frames(error.__traceback__)
            text = str(error) if isinstance(error, OptionError) else text
            self._failed[label] = Outcome.unmeasured(("step",), status, text)

    def step_of(self, label: str) -> Step:
        workload = self.variants[label].workload
        assert isinstance(workload, StepWorkload)
        return workload.step

    def lost_changes(self) -> list[str]:
        """What the variants change that can't be put back."""
        return self._steps.lost_changes()

    def remove(self, label: str) -> None:
        self._failed.pop(label, None)
        if (variant := self.variants.pop(label, None)) is not None:
            self._steps.remove(variant)

    def close(self) -> None:
        variants, self.variants = list(self.variants.values()), {}
        self._steps.close()
        free_cuda_graph_pools(variant.backend for variant in variants)

    def measure(
        self,
        labels: Sequence[str],
        *,
        checked: Sequence[str] | None = None,
        hopeless_us: float = math.inf,
        is_profiled: bool = False,
        with_traces: bool = True,
        with_runs: Callable[[Mapping[str, Runner], Outcomes], None] = lambda runs, outcomes: None,
        **changes: Any,
    ) -> Outcomes:
        """`labels` starts with the baseline. `changes` replace fields of the settings.

        By default all results are `checked`. `hopeless_us` applies to the last variant. The profiler runs
        after the timing, and only if `is_profiled`.
        """

        def afterwards(runs: Mapping[str, Runner], outcomes: Outcomes) -> None:
            with_runs(runs, outcomes)
            if is_profiled:
                profile_whole_steps(runs, outcomes, self._settings, with_traces=with_traces)

        has_baseline = self._baseline in self.variants
        wanted = (labels if checked is None else checked) if has_baseline else ()
        variants = [self.variants[label] for label in labels if label in self.variants]
        variants = [v if v.label in wanted else dataclasses.replace(v, check=None) for v in variants]
        if variants and variants[-1].label == labels[-1]:
            variants[-1] = dataclasses.replace(variants[-1], hopeless_us=hopeless_us)
        changes = {"patience": HEADLINE_PATIENCE, "counts_earlier_kernels": True, **changes}
        settings = dataclasses.replace(self._settings, may_profile=False, with_runs=afterwards, **changes)
        try:
            outcomes = compare(variants, settings) if variants else {}
        finally:
            free_cuda_graph_pools(variant.backend for variant in variants)
        for label, outcome in outcomes.items():
            if has_baseline:
                self._explain_a_cast(label, outcome)
            elif (step := outcome.phases["step"]).status == "ok":
                step.check, step.ratio = "unchecked", None
        return {label: outcomes.get(label) or self._failed[label] for label in labels}

    def _explain_a_cast(self, label: str, outcome: Outcome) -> None:
        assert self._baseline is not None
        step, own = outcome.phases["step"], precision.lowest_used(self.step_of(label))
        is_lower = precision.is_lower(own, precision.lowest_used(self.step_of(self._baseline)))
        if step.status == "mismatch" and is_lower and outcome.precision is None:
            step.error = (
                f"{step.error} It casts to {own}. If that is meant, say so with "
                "wb.variant(fn, autocast=...), or set rtol."
            )
