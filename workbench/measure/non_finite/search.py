"""Runs code under the tracer, to find its first NaN or infinity."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from workbench.measure.non_finite.origins import FirstNonFinite
from workbench.measure.non_finite.tracer import Named, NonFiniteTracer

TracedRun = Callable[[Callable[[Named], NonFiniteTracer]], FirstNonFinite | None]
"""Runs the code, always from the same state, under a tracer that it makes from the names of its tensors."""


def search(run: TracedRun) -> FirstNonFinite | None:
    """If a backward pass is at fault, a second run gets the inputs of its forward operator."""
    if (first := run(NonFiniteTracer)) is None or (forward := first.origin.call.forward) is None:
        return first
    tracers: list[NonFiniteTracer] = []

    def keeping(names: Named) -> NonFiniteTracer:
        tracers.append(NonFiniteTracer(names, keeps=forward.number))
        return tracers[-1]

    again = run(keeping)
    if again is None or again.origin.call.forward != forward:  # The code doesn't repeat itself.
        return first
    return dataclasses.replace(again, forward_inputs=tracers[-1].kept_inputs(again.origin))
