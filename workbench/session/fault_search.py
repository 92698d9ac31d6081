"""Searches for the nodes behind each backend's first mismatch and first failure, within `search_s`."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Iterator

from workbench.backends.backend import Backend
from workbench.bisection.fault import Fault, Problem
from workbench.bisection.search import Search
from workbench.compat.distributed import collectives
from workbench.compat.dynamo import tracing
from workbench.measure.compile_cache import CompileCache
from workbench.measure.non_finite.of_backend import describe_non_finite
from workbench.measure.outcome import Outcome, Outcomes
from workbench.measure.replay import SubgraphWorkload
from workbench.measure.whole_step import StepWorkload
from workbench.measure.workload import Workload
from workbench.record.schema import DYNAMIC_SIZES_ERROR
from workbench.session.results import Results
from workbench.session.session import Session
from workbench.split.subgraphs import Replay
from workbench.state.tensor_store import TensorStore

_LEAST_DEFAULT_S = 60
# Other failures are eager's own, or say that Dynamo ran something else than the backend's code.
_BACKENDS_ERROR = re.compile(rf"\w+(: |$)|{re.escape(DYNAMIC_SIZES_ERROR)}")


class FaultSearch:
    """`keep` gets each fault when its search has ended, in whatever way."""

    def __init__(self, session: Session, results: Results, keep: Callable[[Fault], None]) -> None:
        self._session, self._results, self._keep = session, results, keep
        self._start_s, self._spent_s = time.perf_counter(), 0.0

    def search_all(self) -> None:
        for label, backend in self._session.backends.items():
            if backend.compile is None or backend.settings.why_not_on_subgraphs():
                continue
            firsts: dict[str, tuple[Problem, Replay | None]] = {}
            for replay, outcomes in self._checked():
                for problem in Problem.all_in(outcomes[label]) if label in outcomes else ():
                    firsts.setdefault(problem.measurement.status, (problem, replay))
            for problem, replay in firsts.values():
                self.search(label, backend, problem, replay)

    def search(self, label: str, backend: Backend, problem: Problem, replay: Replay | None) -> Fault | None:
        """`replay` is what went wrong, or None for the whole step. Gives None if no search applies."""
        if self._session.options.search_s == 0 or collectives.world() or not _is_the_backends(problem):
            return None
        fault, start_s = Fault(label, backend, problem), time.perf_counter()
        deadline_s = min(start_s + self._time_left_s(), self._session.settings.deadline_s)
        search = Search(fault, lambda replay, backend: self._check(replay, label, backend), deadline_s)
        where = replay.subgraph.title if replay else "the whole step"
        self._session.settings.announce(f"searching {where} for the nodes at which {label} goes wrong")
        with tracing.counters_kept():
            if replay is None:
                search.in_step(self._unchecked_graphs(label))
            else:
                search.in_graph(replay)
            _add_non_finite_values(fault)
        fault.search_s = time.perf_counter() - start_s
        self._spent_s += fault.search_s
        self._keep(fault)
        return fault

    def _time_left_s(self) -> float:
        allowed_s = self._session.options.search_s
        if allowed_s is None:
            allowed_s = max(time.perf_counter() - self._start_s - self._spent_s, _LEAST_DEFAULT_S)
        return allowed_s - self._spent_s

    def _checked(self) -> Iterator[tuple[Replay | None, Outcomes]]:
        """In the order in which the findings name them: subgraphs, unsplit graphs, the whole step."""
        partition, checked = self._results.partition, self._results.checked
        for subgraph in (*partition.subgraphs, *(replay.subgraph for replay in partition.unsplit)):
            if subgraph in checked:
                yield partition.with_inputs[subgraph.fingerprint][subgraph], checked[subgraph]
        yield None, self._results.step or {}

    def _unchecked_graphs(self, label: str) -> list[Replay]:
        """A graph that wasn't split has been checked as a subgraph."""
        checked = self._results.checked
        return [r for r in self._results.partition.unsplit if label not in checked.get(r.subgraph, {})]

    def _check(self, replay: Replay | None, label: str, backend: Backend) -> Outcome:
        session = self._session
        with contextlib.closing(TensorStore()) as tensor_store, contextlib.closing(CompileCache()) as cache:
            workload: Workload
            if replay is None:
                assert session.step is not None
                workload = StepWorkload(session.step, cache)
            else:
                workload = SubgraphWorkload(replay, tensor_store, cache)
            return session.compare_backends(
                workload,
                {label: backend},
                is_timed=False,
                measures_peak=False,
                may_profile=False,
                deadline_s=float("inf"),
                announce=lambda activity: None,
                log=lambda text: None,
            )[label]


def _is_the_backends(problem: Problem) -> bool:
    status, error = problem.measurement.status, problem.measurement.error or ""
    return status == "mismatch" or (status == "failed" and _BACKENDS_ERROR.match(error) is not None)


def _add_non_finite_values(fault: Fault) -> None:
    """Replaces a bare "has NaN or infinity" with the values, and with the inputs that they come from."""
    measurement = fault.problem.measurement
    if fault.result != "found" or fault.excerpt is None or measurement.max_error != float("inf"):
        return
    with (
        contextlib.closing(TensorStore()) as tensor_store,
        contextlib.closing(CompileCache()) as cache,
        contextlib.suppress(Exception),  # The fault is reported without them.
    ):
        workload = SubgraphWorkload(fault.excerpt, tensor_store, cache)
        if error := describe_non_finite(workload, fault.backend):
            fault.problem = Problem(fault.problem.phase, dataclasses.replace(measurement, error=error))
