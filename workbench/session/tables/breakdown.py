"""Builds the table `breakdown`, which divides each backend's traced time into parts that add up."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from workbench.analysis.speedup import attribution
from workbench.analysis.speedup.attribution import PARTS, Times
from workbench.record.schema import OBSERVED, make_table
from workbench.session.results import Results


def breakdown_table(
    results: Results, tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any], real: Times | None
) -> pd.DataFrame:
    """`real` is the time of a watched job's own step. `tables` has `breaks` and `recompiles`."""
    has_breaks = not tables["breaks"].empty or bool(tables["recompiles"]["limit_hit"].any())
    if results.replays_graphs:
        basis, found = "graphs", {backend: _of_graphs(results, backend) for backend in results.backends}
    else:
        basis, found = "step", _of_steps(results, meta["backend_names"], has_breaks=has_breaks)
    rows = []
    for backend, times in (found | ({OBSERVED: real} if real else {})).items():
        if not has_breaks:
            times = _moved(times, attribution.AROUND_GRAPHS, attribution.WRAPPERS)
        total_us = sum(times.values())
        keys = {"backend": backend, "basis": OBSERVED if real and backend == OBSERVED else basis}
        rows += [
            {**keys, **label._asdict(), "time_us": time_us, "share": time_us / total_us}
            for label, time_us in sorted(
                times.items(), key=lambda pair: (PARTS.index(pair[0].part), -pair[1])
            )
            if time_us > 0
        ]
    return make_table("breakdown", rows)


def _added(weighted: Iterable[tuple[float, Times]]) -> Times:
    sums: Times = defaultdict(float)
    for weight, times in weighted:
        for label, time_us in times.items():
            sums[label] += weight * time_us
    return sums


def _moved(
    times: Times, source: attribution.Label, target: attribution.Label, most_us: float | None = None
) -> Times:
    moved_us = times.get(source, 0) if most_us is None else min(times.get(source, 0), most_us)
    return _added([(1, times), (moved_us, {source: -1, target: 1})])


def _of_graphs(results: Results, backend: str) -> Times:
    """It is empty if any graph is missing, because the shares of the others aren't those of the whole."""
    weighted = []
    for graph in (replay.subgraph for replay in results.partition.unsplit):
        outcome = results.by_fingerprint.get(graph.fingerprint, {}).get(backend)
        if outcome is None or not outcome.breakdown:
            return {}
        calls = {"forward": graph.calls, "backward": graph.backward_calls}
        weighted += [(calls[phase], times) for phase, times in outcome.breakdown.items()]
    return _added(weighted)


def _of_steps(results: Results, names: Mapping[str, str | None], *, has_breaks: bool) -> dict[str, Times]:
    """Eager has no graphs. The code outside them is the same when compiled, so that time is used."""
    found = {
        backend: _added((1, times) for times in outcome.breakdown.values())
        for backend, outcome in (results.step or {}).items()
        if outcome.breakdown
    }
    compiled = next((times for backend, times in found.items() if names[backend] != "eager"), None)
    if not results.partition.subgraphs:
        compiled = dict.fromkeys((attribution.OUTSIDE_OPERATORS, attribution.OUTSIDE_PYTHON), math.inf)
    if compiled is None:
        return {}
    for backend in (backend for backend in found if names[backend] == "eager"):
        for inside, outside in (
            (attribution.OPERATORS, attribution.OUTSIDE_OPERATORS),
            (attribution.BETWEEN_OPERATORS, attribution.OUTSIDE_PYTHON),
            *([(attribution.BETWEEN_OPERATORS, attribution.AROUND_GRAPHS)] if has_breaks else []),
        ):
            found[backend] = _moved(found[backend], inside, outside, compiled.get(outside, 0))
    return found
