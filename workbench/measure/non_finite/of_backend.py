"""Describes a NaN or an infinity that only a backend produces, on the nodes that a search has found."""

from __future__ import annotations

import math

from torch import Tensor

from workbench import units
from workbench.backends.backend import EAGER, Backend
from workbench.compat.fx import graph_meta
from workbench.compat.runtime.dispatch import has_strided_data
from workbench.measure.correctness.results import Key, each_result
from workbench.measure.non_finite.operands import describe_range, describe_type
from workbench.measure.replay import SubgraphWorkload
from workbench.measure.workload import Runner
from workbench.state.finite import first_index

_MOST_INPUTS = 4


def describe_non_finite(workload: SubgraphWorkload, backend: Backend) -> str | None:
    """Runs eager and the backend once each. Gives None unless the backend has one where eager is finite."""
    expected: dict[Key, Tensor] = {}
    found: list[tuple[str, tuple[int, ...], tuple[int, ...]]] = []

    def compare(key: Key, actual: Tensor) -> None:
        if found or key not in expected or expected[key].shape != actual.shape:
            return
        if (positions := ~actual.isfinite() & expected[key].isfinite()).any():
            index = first_index(positions)
            value = f"{actual[index].item():.4g}".replace("nan", "NaN")
            text = (
                f"{key.name} has NaN or infinity in {int(positions.sum()):,} of {math.prod(actual.shape):,} "
                f"values where eager doesn't. The first, at {list(index)}, is {value} in place of "
                f"{expected[key][index].item():.4g}."
            )
            found.append((text, index, tuple(actual.shape)))

    workload.dry_run()
    each_result(Runner(workload, workload.compile(EAGER)), lambda key, t: expected.update({key: t.clone()}))
    each_result(Runner(workload, workload.compile(backend)), compare)
    if not found:
        return None
    ((text, index, shape),) = found
    inputs = []
    for node, value in zip(workload.subgraph.fx.inputs, workload.fresh_inputs(), strict=True):
        if isinstance(value, Tensor) and has_strided_data(value):
            there = f", and {value[index].item():.4g} at that index" if value.shape == shape else ""
            name = graph_meta.input_name(node)
            inputs.append(f"`{name}` ({describe_type(value)}, {describe_range(value.detach())}{there})")
    verb = "input is" if len(inputs) == 1 else "inputs are"
    shown = [*inputs[:_MOST_INPUTS], *(["others"] if inputs[_MOST_INPUTS:] else [])]
    return f"{text} The {verb} {units.joined(shown)}." if inputs else text
