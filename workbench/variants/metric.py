"""Applies the user's own measure of quality to each variant's output."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from workbench.compat.runtime.dispatch import map_leaves
from workbench.errors import OptionError, describe
from workbench.measure.outcome import Outcomes
from workbench.measure.workload import Runner
from workbench.state import interrupts


@dataclass(frozen=True)
class Metric:
    function: Callable[..., Any]
    takes_baseline: bool

    @classmethod
    def of(cls, function: object) -> Metric | None:
        if function is None:
            return None
        expected = "metric must be a function of a variant's output, or of that and the first variant's"
        if not callable(function):
            raise OptionError(f"{expected}, not {function!r}.")
        if (count := _required_arguments(function)) not in (1, 2):
            raise OptionError(f"{expected}. This one needs {count} arguments.")
        return cls(function, count == 2)

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return "metric" if name == "<lambda>" else name

    def apply(self, baseline: str, runs: Mapping[str, Runner], outcomes: Outcomes) -> None:
        """A variant with wrong results gets its figure too."""
        if self.takes_baseline and baseline not in runs:
            return
        others = []
        for label, run in runs.items():
            try:
                output = _output_of(run)
                if self.takes_baseline and label == baseline:
                    others.append(output)
                with torch.no_grad():
                    value = float(self.function(output, *others))
                outcomes[label].metric = None if math.isnan(value) else value
            except Exception as error:
                interrupts.check()
                outcomes[label].metric_error = describe(error)


def _output_of(run: Runner) -> Any:
    """It is copied, because it may be part of the state that is put back, or of a CUDA graph's memory."""
    with run.compiled.execution() as execution, run.workload.ambient.applied(), run.context():
        execution.forward()
        return map_leaves(
            lambda v: v.detach().clone() if isinstance(v, torch.Tensor) else v, execution.returned()
        )


def _required_arguments(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # Those of torch's own functions that are written in C++ compare two tensors.
        return 2
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty for p in positional) or min(len(parameters), 1)
