"""Collects the time that a part of the work took in each traced execution of one side.

The executions of an imported trace or a variant are its steps. Those of a profiled run are the equal
subgraphs, which all ran the same code on the same inputs, and their repeats.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from workbench.analysis.diff.by_node import Share, work_of
from workbench.analysis.diff.names import canonical
from workbench.analysis.diff.side import Side
from workbench.analysis.diff.spread import Sample, Timed
from workbench.analysis.operators import on_gpu
from workbench.record.schema import records

_ENGINE = "autograd::engine::evaluate_function"
_Code = tuple[str | None, str | None]
"""The first of some equal subgraphs, and a phase."""
_Slot = tuple[_Code, Hashable]
"""A part of that code's work."""


class _Replays:
    """The executions of a profiled run's subgraphs. Subclasses say how the work is divided into parts."""

    def __init__(self, side: Side, work: Iterable[pd.DataFrame], by: list[str], *, of_gpu: bool) -> None:
        """`work` is that of `events` and that of `repeats`."""
        subgraphs = side.run.subgraphs
        self._first: dict[Any, str] = dict(zip(subgraphs["subgraph"], subgraphs["measured_as"], strict=True))
        self._calls: dict[tuple[str | None, str | None], int] = {}
        executions: defaultdict[_Code, dict[Hashable, int]] = defaultdict(dict)
        for table in (side.events, side.repeats):
            ran = table[["subgraph", "phase", "step", "calls"]].drop_duplicates(["subgraph", "phase", "step"])
            for row in records(ran.dropna(subset="subgraph")):
                self._calls.setdefault((row["subgraph"], row["phase"]), row["calls"])
                numbers = executions[self._code(row["subgraph"], row["phase"])]
                numbers[row["subgraph"], row["step"]] = len(numbers)
        self._times_us: dict[_Slot, Any] = {}
        for table in work:
            groups = table.dropna(subset="subgraph").groupby(["subgraph", "phase", "step", *by], dropna=False)
            for row in records(groups["self_us"].sum().reset_index()):
                numbers = executions[code := self._code(row["subgraph"], row["phase"])]
                if (slot := (code, self._part(row))) not in self._times_us:
                    self._times_us[slot] = np.zeros(len(numbers))
                self._times_us[slot][numbers[row["subgraph"], row["step"]]] += row["self_us"]
        self._timed = dict(_timed_rounds(side, of_gpu=of_gpu))

    def _part(self, row: dict[str, Any]) -> Hashable:
        raise NotImplementedError

    def _all_parts(self) -> Iterator[tuple[str | None, str | None, Any]]:
        """Yields each part with its subgraph and phase."""
        places = defaultdict(list)
        for subgraph, phase in self._calls:
            places[self._code(subgraph, phase)].append((subgraph, phase))
        return ((*place, part) for code, part in self._times_us for place in places[code])

    def _code(self, subgraph: str | None, phase: str | None) -> _Code:
        return self._first.get(subgraph, subgraph), phase

    def _samples(self, parts: Iterable[tuple[str | None, str | None, Hashable]]) -> list[Sample]:
        """Adds up parts, each given by its subgraph and phase, as often as a step calls them."""
        sums: dict[_Code, Any] = {}
        calls: defaultdict[_Code, dict[str | None, int]] = defaultdict(dict)
        for subgraph, phase, part in parts:
            code = self._code(subgraph, phase)
            if (times_us := self._times_us.get((code, part))) is not None:
                calls[code][subgraph] = self._calls[subgraph, phase]
                sums[code] = sums.get(code, 0) + calls[code][subgraph] * times_us
        return [
            Sample(times_us.tolist(), timed=self._timed.get(code), calls=sum(calls[code].values()))
            for code, times_us in sums.items()
        ]


def _timed_rounds(side: Side, *, of_gpu: bool) -> Iterator[tuple[_Code, Timed]]:
    events, first = side.events, side.run.subgraphs.set_index("subgraph")["measured_as"]
    work = events[on_gpu(events) if of_gpu else events["kind"].isin(["op", "kernel"]) & ~on_gpu(events)]
    traced_us = work.groupby(["subgraph", "phase"])["self_us"].sum().to_dict()
    for row in records(side.timings.dropna(subset="spread_us")):
        code, timed_us = (row["subgraph"], row["phase"]), row["kernel_us" if of_gpu else "median_us"]
        if timed_us is not None and code in traced_us and first.get(row["subgraph"]) == row["subgraph"]:
            yield code, Timed(row["spread_us"], row["rounds"] or 0, abs(traced_us[code] - timed_us))


class NodeExecutions(_Replays):
    """A part is the work for some nodes within one operator or kernel."""

    def __init__(self, side: Side, *, of_gpu: bool) -> None:
        # Equal subgraphs have other names for their nodes, in the same order.
        nodes = side.run.nodes
        names = zip(nodes["subgraph"], nodes["node"], strict=True)
        self._positions: dict[Any, int] = dict(zip(names, nodes.groupby("subgraph").cumcount(), strict=True))
        work = [work_of(table, of_gpu=of_gpu) for table in (side.events, side.repeats) if len(table)]
        # The engine frees buffers between nodes. Which node pays for giving memory back to the system depends
        # on the state of the heap, and is the same in all of one backend's executions.
        work = [rows.assign(nodes=rows["nodes"].mask(rows["name"].str.startswith(_ENGINE))) for rows in work]
        super().__init__(side, work, ["nodes", "within"], of_gpu=of_gpu)

    def _part(self, row: dict[str, Any]) -> Hashable:
        return self._placed(row["subgraph"], row["nodes"].split(",") if row["nodes"] else [], row["within"])

    def _placed(self, subgraph: str | None, nodes: list[str], within: str | None) -> Hashable:
        return tuple(self._positions.get((subgraph, node), node) for node in nodes), within

    def slot(self, share: Share) -> _Slot:
        """The slot is the same for the same work in equal subgraphs."""
        part = self._placed(share.subgraph, [node["node"] for node in share.nodes], share.name)
        return self._code(share.subgraph, share.phase), part

    def samples(self, shares: Iterable[Share]) -> list[Sample]:
        return self._samples((share.subgraph, share.phase, self.slot(share)[1]) for share in shares)

    def unattributed(self) -> list[Sample]:
        """The samples of all the work that belongs to no node."""
        return self._samples(place for place in self._all_parts() if not place[2][0])


class _OperatorReplays(_Replays):
    """A part is the self time of one operator or kernel."""

    def __init__(self, side: Side) -> None:
        super().__init__(side, (side.events, side.repeats), ["kind", "name"], of_gpu=side.has_gpu)

    def _part(self, row: dict[str, Any]) -> Hashable:
        return row["kind"], canonical(row["name"])

    def by_operator(self) -> dict[Hashable, list[Sample]]:
        parts = defaultdict(list)
        for place in self._all_parts():
            parts[place[2]].append(place)
        return {operator: self._samples(own) for operator, own in parts.items()}


def operator_samples(side: Side) -> dict[Hashable, list[Sample]]:
    """Maps the kind and canonical name of any operator or kernel to its self times."""
    if not side.lacks_graphs:
        return defaultdict(list, _OperatorReplays(side).by_operator())
    events = side.events[side.is_in_step & ~side.events["kind"].isin(["python", "annotation"])]
    groups = events.assign(time_us=events["self_us"] * events["calls"]).groupby(
        ["kind", "name", "rank_id", "step"], dropna=False
    )
    sums = groups[["time_us", "calls"]].sum().reset_index()
    steps = _numbered_steps(side)
    sums = sums.merge(steps, on=["rank_id", "step"]) if side.step_count else sums.assign(nth=0)
    # Ranks differ for other reasons than chance, so an execution is the mean of their nth steps.
    ranks = steps["nth"].value_counts().sort_index().to_numpy() if side.step_count else np.ones(1)
    which, operators = pd.MultiIndex.from_arrays([sums["kind"], sums["name"].map(canonical)]).factorize()
    times_us, calls = np.zeros((2, len(operators), len(ranks)))
    for matrix, column in ((times_us, "time_us"), (calls, "calls")):
        np.add.at(matrix, (which, sums["nth"].to_numpy(np.int64)), sums[column].to_numpy(np.float64))
        matrix /= ranks
    found = {
        operator: [Sample(own_us.tolist(), is_regular=bool(np.ptp(own_calls) == 0))]
        for operator, own_us, own_calls in zip(operators, times_us, calls, strict=True)
    }
    return defaultdict(lambda: [Sample([0.0] * len(ranks))], found)


def step_samples(side: Side, column: str) -> list[Sample] | None:
    """Returns a column of the `steps` table, or None if it wasn't measured."""
    if not side.lacks_graphs or side.steps[column].isna().all():
        return None
    steps = side.steps.merge(_numbered_steps(side), on=["rank_id", "step"])
    return [Sample(steps.groupby("nth")[column].mean().fillna(0.0).tolist(), is_regular=False)]


def _numbered_steps(side: Side) -> pd.DataFrame:
    steps = side.steps[["rank_id", "step"]].drop_duplicates()
    return steps.assign(nth=steps.groupby("rank_id").cumcount())
