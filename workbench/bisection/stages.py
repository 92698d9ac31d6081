"""Finds the stage of Inductor's pipeline at which a fault starts, by running less and less of the pipeline.

The order of the backends, and the switches inside each, are those of torch's compiler bisector.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal

from workbench.backends.backend import Backend
from workbench.bisection.narrowing import narrow
from workbench.compat.dynamo.tracing import Compiler
from workbench.compat.inductor import bisector, compilers

Verdict = Literal["right", "wrong", "unknown"]
"""`wrong` means the fault that is searched for, and `unknown` any other problem."""
Judge = Callable[[Compiler], Verdict]
Answers = Iterator[tuple[str, str | None]]
"""The stage, with the steps of it that are at fault. Each answer says more than the one before."""


def of_step(backend: Backend, judge: Judge) -> Answers:
    """Dynamo comes before every backend. Only a whole step shows its faults, as graphs are its result."""
    verdict = judge(compilers.registered("eager"))
    if verdict == "wrong":
        yield "dynamo", None
    elif verdict == "right" and backend.compile and bisector.is_inductor(backend.compile):
        yield "unknown", None
        if judge(backend.compile) == "wrong":
            yield from of_nodes(backend, judge)


def of_nodes(backend: Backend, judge: Judge) -> Answers:
    if backend.compile is None or not bisector.is_inductor(backend.compile):
        return
    yield "unknown", None
    if (verdict := judge(compilers.registered("aot_eager"))) == "wrong":
        yield "aot-autograd", None
    elif verdict == "right":
        decomposing = compilers.registered("aot_eager_decomp_partition")
        if (verdict := judge(decomposing)) == "wrong":
            # This backend also has Inductor's partitioner, which is a part of AOTAutograd.
            yield from _within(
                decomposing, {"decompositions": bisector.DECOMPOSITIONS}, "aot-autograd", judge
            )
        elif verdict == "right":
            candidates: dict[str, tuple[str, ...]] = {}
            if backend.cuda_graphs:
                candidates["cuda-graphs"] = bisector.CUDA_GRAPHS
            candidates |= {"graph-passes": bisector.GRAPH_PASSES, "code-generation": bisector.LOWERINGS}
            yield from _within(backend.compile, candidates, "code-generation", judge)


def _within(compiler: Compiler, stages: dict[str, tuple[str, ...]], otherwise: str, judge: Judge) -> Answers:
    """Switches off each stage's subsystems in turn. If the fault survives all that, it is in `otherwise`."""

    def without(subsystems: Collection[str], is_off: Callable[[str], bool]) -> tuple[Verdict, list[str]]:
        with bisector.switched_off(subsystems, is_off) as steps:
            return judge(compiler), list(steps)

    is_certain = True
    for stage, subsystems in stages.items():
        if stage == otherwise and is_certain:
            yield stage, None
        verdict, steps = without(subsystems, lambda step: True)
        if verdict == "right":
            break
        is_certain &= verdict == "wrong"
    else:
        if is_certain:
            yield otherwise, None
        return
    # The switches also bypass the caches, and the fault might have been in stale code from there.
    if without((), lambda step: False)[0] != "wrong":
        return
    yield stage, None

    def is_cured(positions: Sequence[int]) -> bool:
        return without(subsystems, {steps[position] for position in positions}.__contains__)[0] == "right"

    yield stage, ", ".join(steps[position] for position in narrow(range(len(steps)), is_cured)) or None
