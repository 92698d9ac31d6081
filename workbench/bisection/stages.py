"""Finds the stage of Inductor's pipeline at which a fault starts, by running less and less of the pipeline.

The order of the backends, and the switches inside each, are those of torch's compiler bisector.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Literal

from workbench.backends.backend import Backend
from workbench.bisection.narrowing import narrow
from workbench.compat.dynamo.tracing import Compiler
from workbench.compat.inductor import bisector, compilers

Verdict = Literal["right", "wrong", "unknown"]
"""`wrong` means the fault that is searched for, and `unknown` any other problem."""
Judge = Callable[[Compiler], Verdict]

_DECOMPOSED = "aot_eager_decomp_partition"
_EARLIER_BACKENDS = {"aot_eager": "aot-autograd", _DECOMPOSED: "decompositions"}


def of_step(backend: Backend, judge: Judge) -> str | None:
    """Dynamo comes before every backend. Only a whole step shows its faults, as graphs are its result."""
    verdict = judge(compilers.registered("eager"))
    return "dynamo" if verdict == "wrong" else of_nodes(backend, judge) if verdict == "right" else None


def of_nodes(backend: Backend, judge: Judge) -> str | None:
    """Gives None if the backend isn't Inductor, or if an earlier stage can't be judged."""
    if not bisector.is_inductor(backend.compile):
        return None
    for name, stage in _EARLIER_BACKENDS.items():
        if (verdict := judge(compilers.registered(name))) != "right":
            return stage if verdict == "wrong" else None
    return "code-generation"


def refined(stage: str, backend: Backend, judge: Judge) -> tuple[str, str | None]:
    """Gives the stage, with the decompositions, passes or lowerings without which the nodes are right."""
    assert backend.compile is not None
    if stage == "decompositions":
        compiler = compilers.registered(_DECOMPOSED)
        verdict, detail = _switched_off(compiler, bisector.DECOMPOSITIONS, judge)
        # This backend also has Inductor's partitioner, which is a part of AOTAutograd.
        return "aot-autograd" if verdict == "wrong" else stage, detail
    if stage == "code-generation":
        verdict, detail = _switched_off(backend.compile, bisector.GRAPH_PASSES, judge)
        if verdict == "right":
            return "graph-passes", detail
        return stage, _switched_off(backend.compile, bisector.LOWERINGS, judge)[1]
    return stage, None


def _switched_off(
    compiler: Compiler, subsystems: Collection[str], judge: Judge
) -> tuple[Verdict, str | None]:
    """Gives the verdict without the subsystems. If that is right, it names the steps that must be off."""
    with bisector.switched_off(subsystems, lambda step: True) as found:
        verdict = judge(compiler)
    if verdict != "right" or not (steps := list(found)):
        return verdict, None

    def is_cured(positions: Sequence[int]) -> bool:
        chosen = {steps[position] for position in positions}
        with bisector.switched_off(subsystems, chosen.__contains__):
            return judge(compiler) == "right"

    return verdict, ", ".join(steps[position] for position in narrow(range(len(steps)), is_cured))
