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
from workbench.bisection.excerpts import Excerpts, computing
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
        self._first, self._backward = fault.problem, False

    def in_graph(self, replay: Replay) -> None:
        """The backend is known to go wrong on `replay`."""
        with contextlib.suppress(_OutOfTimeError):
            self._search(replay)

    def in_step(self, graphs: Sequence[Replay]) -> None:
        """The backend goes wrong on the whole step, which consists of `graphs` and perhaps of others."""
        with contextlib.suppress(_OutOfTimeError):
            if replay := next((graph for graph in graphs if self._suspect(graph) == "wrong"), None):
                self._search(replay)
            else:
                self._fault.result = "outside-graphs"
                self._find_stage(stages.of_step, None)

    def _search(self, replay: Replay) -> None:
        fault = self._fault
        fault.subgraph, self._backward = replay.subgraph, fault.problem.phase == "backward"
        is_smallest = self._narrow(replay, replay.subgraph.fx.module)
        if (excerpt := fault.excerpt) is None:
            fault.result = "not-repeated"
            return
        if checkpoints.regions_of(module := excerpt.subgraph.fx.module):
            # If the inlined nodes are right, the fault needs the checkpoint, and the region is named.
            is_inner_smallest = self._narrow(excerpt, without_checkpoints(module))
            if fault.excerpt is not None and fault.excerpt is not excerpt:
                excerpt, is_smallest = fault.excerpt, is_inner_smallest
        control = self._excerpts(excerpt, excerpt.subgraph.fx.module).without_operators()
        if control is not None and self._judge(control, fault.backend)[0] == "wrong":
            fault.result, fault.excerpt, fault.problem = "any-graph", None, self._first
            return
        fault.result = "found" if is_smallest else "not-separable"
        self._find_stage(stages.of_nodes, excerpt)

    def _excerpts(self, replay: Replay, module: GraphModule) -> Excerpts:
        return Excerpts(replay, module, backward=self._backward)

    def _narrow(self, replay: Replay, module: GraphModule) -> bool:
        """Returns whether it is certain that the fault needs all the nodes that are left."""
        excerpts, verdicts = self._excerpts(replay, module), dict[Items, stages.Verdict]()

        def fails(parts: Items) -> bool:
            self._require_time()
            verdicts[parts] = self._suspect(excerpts.of(parts))
            return verdicts[parts] == "wrong"

        left = narrow(range(len(excerpts.parts)), fails)
        if left and left not in verdicts:
            fails(left)
        is_in_doubt = any(
            verdict == "unknown" and set(parts) < set(left) for parts, verdict in verdicts.items()
        )
        return not is_in_doubt and all(len(computing(excerpts.parts[part])) <= 1 for part in left)

    def _find_stage(
        self, find: Callable[[Backend, stages.Judge], stages.Answers], replay: Replay | None
    ) -> None:
        fault = self._fault

        def judge(compiler: Compiler) -> stages.Verdict:
            return self._judge(replay, dataclasses.replace(fault.backend, compile=compiler))[0]

        for answer in find(fault.backend, judge):
            fault.stage, fault.stage_detail = answer

    def _suspect(self, replay: Replay) -> stages.Verdict:
        """Keeps the nodes if they go wrong. Each time that happens, they are fewer."""
        verdict, problem = self._judge(replay, self._fault.backend)
        if problem is not None:
            self._fault.excerpt, self._fault.problem = replay, problem
        return verdict

    def _judge(self, replay: Replay | None, backend: Backend) -> tuple[stages.Verdict, Problem | None]:
        self._require_time()
        self._fault.compiles += 1
        problems = Problem.all_in(self._check(replay, backend))
        same = next(filter(self._is_the_same, problems), None)
        return "wrong" if same else "unknown" if problems else "right", same

    def _require_time(self) -> None:
        if time.perf_counter() >= self._deadline_s:
            raise _OutOfTimeError

    def _is_the_same(self, problem: Problem) -> bool:
        """A backend may fail on an excerpt for a reason that the user's graph never gave it."""
        first, other = self._first.measurement, problem.measurement
        if other.status != first.status:
            return False
        return first.status == "mismatch" or _are_alike(first.error or "", other.error or "")


def _are_alike(error: str, other: str) -> bool:
    """The texts may differ in sizes, names and temporary files, but not in the type of the exception."""
    (kind, _, text), (other_kind, _, other_text) = (
        re.sub(r"\d+", "", each).partition(": ") for each in (error, other)
    )
    likeness = difflib.SequenceMatcher(None, text[:80], other_text[:80]).ratio()
    return kind == other_kind and likeness >= _LEAST_LIKENESS
