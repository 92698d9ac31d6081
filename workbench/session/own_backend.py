"""Checks the backend that the user's code passes to ``torch.compile``, unless it is among those compared."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

from workbench.analysis.faults import with_fault
from workbench.backends import registry
from workbench.backends.backend import Backend
from workbench.bisection.fault import Problem
from workbench.compat.dynamo import cache_entries, tracing
from workbench.dynamo.captured import CapturedGraph
from workbench.measure.variant import Variant
from workbench.record.schema import Finding
from workbench.session.fault_search import FaultSearch
from workbench.session.session import Session
from workbench.session.tables.faults import fault_rows
from workbench.split.subgraphs import Replay
from workbench.state.reachable import ReachableState


class OwnBackendCheck:
    """Gives at most one finding of each code for a backend."""

    def __init__(self, session: Session, faults: FaultSearch) -> None:
        self._session, self._faults = session, faults
        self._backends: dict[int, Backend] = {}
        self._reported: set[tuple[str, str]] = set()

    def wanted(self) -> Iterator[tuple[str, Callable[[], list[Finding]]]]:
        """The checks that this run calls for, each with a name that is the same on all ranks."""
        assert self._session.captured is not None
        partition, graphs = self._session.split(), {g.id: g for g in self._session.captured.capture.graphs}
        for whole in partition.unsplit:
            graph = graphs[whole.subgraph.graph]
            if graph.own_backend is not None and not self._is_compared(graph.own_backend):
                yield f"own {partition.keys[whole.subgraph]}", functools.partial(self._check, whole, graph)

    def _is_compared(self, compiler: tracing.Compiler) -> bool:
        name, function = cache_entries.registered_name_of(compiler), cache_entries.function_of(compiler)
        compared = self._session.backends.values()
        return name == "eager" or any(b.compile is function or (name and b.name == name) for b in compared)

    def _check(self, whole: Replay, graph: CapturedGraph) -> list[Finding]:
        assert graph.own_backend is not None
        session, name = self._session, cache_entries.name_of_backend(graph.own_backend)
        backend = self._backends.setdefault(
            id(graph.own_backend), registry.of_users_compile(graph.own_backend)
        )
        with _state_kept(graph.own_backend), tracing.counters_kept(), session.replaying(whole) as workload:
            variant = Variant(f"your backend {name}", workload, backend, check=session.check)
            outcome = session.compare([variant], is_timed=False, measures_peak=False)[variant.label]
        whose, where = (
            f"The backend that your code compiles with, {name},",
            (graph.source.file, graph.source.line),
        )
        problem = next(iter(Problem.all_in(outcome)), None)
        if problem is not None and problem.measurement.status == "mismatch":
            message = f"{whose} gives wrong values on {graph.id}"
            found = Finding("backend-mismatch", "error", message, None, *where)
        elif problem is not None:
            message = f"{whose} couldn't be checked on {graph.id}"
            found = Finding("own-backend-unchecked", "warning", message, None, *where)
        elif outcome.remark is not None:
            found = Finding(
                "far-from-eager",
                "warning",
                f"{whose} passes on {graph.id}, where {outcome.remark}.",
                None,
                *where,
            )
        else:
            return []
        if (name, found.code) in self._reported:
            return []
        self._reported.add((name, found.code))
        if problem is None:
            return [found]
        with _state_kept(graph.own_backend):
            fault = self._faults.search(variant.label, backend, problem, whole)
        if fault is None and found.code == "backend-mismatch":
            fix = "Add it to `backends`, to find the subgraph in which it goes wrong."
            found = dataclasses.replace(found, fix=fix)
        return [with_fault(found, str(problem.measurement.error), fault_rows(fault) if fault else [])]


@contextlib.contextmanager
def _state_kept(compiler: tracing.Compiler) -> Iterator[None]:
    """The backend is the user's too, and may keep a count or a list of its graphs."""
    state = ReachableState()
    state.include(cache_entries.function_of(compiler))
    try:
        yield
    finally:
        state.note_changes()
        state.restore()
