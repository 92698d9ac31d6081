"""Says whether the two sides of a diff compute the same thing, so that a speed-up means something."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workbench.analysis.diff.side import Side
from workbench.record.run import is_compile_log
from workbench.record.schema import Finding

Summary = Mapping[str, Any]
"""A run's ``meta["output_summary"]``."""


def compared(a: Side, b: Side) -> Finding | None:
    """Gives None within one run, where each backend's own status says it.

    It also does for memory snapshots and compile logs, which have no time of a step to qualify.
    """
    runs = a.run, b.run
    if a.run.id == b.run.id or any(
        is_compile_log(r) or (r.totals["basis"] == "snapshot").any() for r in runs
    ):
        return None
    first, second = (None if side.is_imported else side.run.meta.get("output_summary") for side in (a, b))
    if not (first and second):
        fix = "Only runs of wb.profile that measure the whole step keep a summary of their outputs."
        return _not_compared("at least one run has no summary of them", fix)
    if not (first["outputs"] or first["gradients"] or second["outputs"] or second["gradients"]):
        return _not_compared("the step returns no tensor", "Return the loss from the step.")
    if (difference := next(_differences(first, second), None)) is None:
        whose = "the baseline's" if a.lacks_graphs or b.lacks_graphs else "eager's"
        message = f"The outputs of the two runs agree, judged by a summary of {whose} results in each."
        return Finding("outputs-agree", "info", message)
    if first["inputs"] != second["inputs"]:
        fix = "Build both models from the same seed, and pass the same inputs."
        return _not_compared(f"the runs read different inputs or weights, and {difference}", fix)
    if first["is_random"] or second["is_random"]:
        fix = "Set dropout to 0, or call torch.manual_seed before each run."
        return _not_compared(f"the step draws random numbers, and {difference}", fix)
    message = f"The two runs compute different results from the same inputs: {difference}."
    return Finding("outputs-differ", "error", message, "A change in time means nothing until they agree.")


def caveat(finding: Finding | None) -> str:
    """A sentence to go with any change in time."""
    texts = {
        "outputs-differ": " The outputs differ, so this isn't the same work.",
        "outputs-not-compared": " The outputs weren't compared.",
    }
    return texts.get(finding.code, "") if finding else ""


def _not_compared(why: str, fix: str) -> Finding:
    message = f"The outputs weren't compared, so the two runs may compute different things: {why}."
    return Finding("outputs-not-compared", "warning", message, fix)


def _differences(first: Summary, second: Summary) -> Iterator[str]:
    tolerance = max(first["tolerance"], second["tolerance"])
    if len(first["outputs"]) != len(second["outputs"]):
        yield f"one has {len(first['outputs'])} outputs and the other {len(second['outputs'])}"
    for old, new in zip(first["outputs"], second["outputs"], strict=False):
        if old["shape"] != new["shape"]:
            yield f"{new['name']} has shape {new['shape']}, not {old['shape']}"
        elif (distance := _distance(old["sketch"], new["sketch"])) > tolerance:
            yield f"{new['name']} differs by about {distance:.2g} of its size"
    old, new = first["gradients"], second["gradients"]
    # Rounding can move a value across zero before a ReLU, which changes gradients far more than outputs.
    if old and new and old["shapes"] == new["shapes"]:
        distance = _distance(old["sketch"], new["sketch"])
        if distance > max(2 * tolerance, 0.02):
            yield f"the gradients differ by about {distance:.2g} of their size"


def _distance(old: Sequence[float], new: Sequence[float]) -> float:
    return math.dist(old, new) / (max(math.hypot(*old), math.hypot(*new)) or 1)
