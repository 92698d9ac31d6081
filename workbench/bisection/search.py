"""Searches for a backend's fault: in which graph it is, at which nodes, and at which stage it starts."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import re
import time
from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from workbench.backends.backend import Backend
from workbench.bisection import stages
from workbench.bisection.excerpts import Excerpts
from workbench.bisection.fault import Fault, Problem
from workbench.bisection.narrowing import Items, narrow
from workbench.compat.dynamo.tracing import Compiler
from workbench.compat.fx import checkpoints
from workbench.measure.outcome import Outcome
from workbench.split.subgraphs import Replay
from workbench.transforms.checkpoints import without_checkpoints

Check = Callable[[Replay | None, Backend], Outcome]
"""Compiles a graph anew, or with None the whole step, and compares its results with eager's."""
_LEAST_LIKENESS = 0.6


class _OutOfTimeError(Exception):
    pass


class Search:
    """Fills in `fault`. No compile starts after `deadline_s`, which is a time of ``perf_counter``."""

    def __init__(self, fault: Fault, check: Check, deadline_s: float) -> None:
        self._fault, self._check, self._deadline_s = fault, check, deadline_s
        self._first = fault.problem

    def in_graph(self, replay: Replay) -> None:
        """The backend is known to go wrong on `replay`."""
        with contextlib.suppress(_OutOfTimeError):
            self._search(replay)

    def in_step(self, graphs: Sequence[Replay]) -> None:
        """The backend goes wrong on the whole step, which consists of `graphs` and perhaps of others."""
        fault = self._fault
        with contextlib.suppress(_OutOfTimeError):
            for replay in graphs:
                if self._shows_in(replay):
                    self._search(replay)
                    return
            fault.result = "outside-graphs"
            fault.stage = stages.of_step(fault.backend, lambda compiler: self._under(compiler, None))

    def _search(self, replay: Replay) -> None:
        fault = self._fault
        fault.subgraph = replay.subgraph
        backward = fault.problem.phase == "backward"
        self._narrow(replay, replay.subgraph.fx.module, backward)
        if fault.excerpt is None:
            fault.result = "not-repeated"
            return
        while checkpoints.regions_of(module := (outer := fault.excerpt).subgraph.fx.module):
            self._narrow(outer, without_checkpoints(module), backward)
            if fault.excerpt is outer:  # It takes the checkpoint to go wrong.
                break
        excerpt = fault.excerpt
        control = Excerpts(excerpt, excerpt.subgraph.fx.module, backward=backward).without_operators()
        if control is not None and self._is_the_same(self._problem(control, fault.backend)):
            fault.result, fault.excerpt, fault.problem = "any-graph", None, self._first
            return
        fault.result = "found"
        fault.stage = stages.of_nodes(fault.backend, lambda compiler: self._under(compiler, excerpt))
        if fault.stage is not None:
            fault.stage, fault.stage_detail = stages.refined(
                fault.stage, fault.backend, lambda compiler: self._under(compiler, excerpt)
            )

    def _narrow(self, replay: Replay, module: GraphModule, backward: bool) -> None:
        excerpts, before = Excerpts(replay, module, backward=backward), self._fault.excerpt

        def fails(parts: Items) -> bool:
            self._require_time()
            return self._shows_in(excerpts.of(parts))

        parts = narrow(range(len(excerpts.parts)), fails)
        if parts and self._fault.excerpt is before:
            fails(parts)

    def _shows_in(self, replay: Replay) -> bool:
        problem = self._problem(replay, self._fault.backend)
        if problem is None or not self._is_the_same(problem):
            return False
        self._fault.excerpt, self._fault.problem = replay, problem
        return True

    def _under(self, compiler: Compiler, replay: Replay | None) -> stages.Verdict:
        problem = self._problem(replay, dataclasses.replace(self._fault.backend, compile=compiler))
        return "right" if problem is None else "wrong" if self._is_the_same(problem) else "unknown"

    def _problem(self, replay: Replay | None, backend: Backend) -> Problem | None:
        self._require_time()
        self._fault.compiles += 1
        return Problem.of(self._check(replay, backend))

    def _require_time(self) -> None:
        if time.perf_counter() >= self._deadline_s:
            raise _OutOfTimeError

    def _is_the_same(self, problem: Problem | None) -> bool:
        """A backend may fail on an excerpt for a reason that the user's graph never gave it."""
        first = self._first.measurement
        if problem is None or problem.measurement.status != first.status:
            return False
        return first.status == "mismatch" or _are_alike(first.error or "", problem.measurement.error or "")


def _are_alike(error: str, other: str) -> bool:
    """The texts may differ in sizes, names and temporary files, but not in the type of the exception."""
    (kind, _, text), (other_kind, _, other_text) = (
        re.sub(r"\d+", "", each).partition(": ") for each in (error, other)
    )
    likeness = difflib.SequenceMatcher(None, text[:80], other_text[:80]).ratio()
    return kind == other_kind and likeness >= _LEAST_LIKENESS
