"""Adds up a run's time, FLOPs and memory by line of source.

A line's `own` amount is that of its own operations. Its `total` adds those of the functions that it calls.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from workbench.analysis import memory
from workbench.analysis.operators import on_gpu
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.steps import count_steps, whole_steps
from workbench.record.run import StoredRun, events_in_turn, has_imported_ranks, is_profiled
from workbench.record.schema import OBSERVED, records

Line = tuple[str, int]
Stack = tuple[Line, ...]
"""The lines that led to an operation, outermost first. The last is its own, and it is empty if unknown."""
_WORK = ["op", "kernel", "memcpy", "memset"]


@dataclass
class LineCosts:
    """One measure, such as the time under a backend, for every line."""

    own: defaultdict[Line, float] = field(default_factory=lambda: defaultdict(float))
    total: defaultdict[Line, float] = field(default_factory=lambda: defaultdict(float))
    divided: set[Line] = field(default_factory=set)
    """The lines whose total has only a part of some fused kernel."""
    incomplete: set[Line] = field(default_factory=set)
    """The lines of which some nodes weren't measured, so that their amounts are too low."""
    calls: defaultdict[Line, dict[Line, float]] = field(default_factory=lambda: defaultdict(dict))
    """For each line, how much of its total is spent on each line of the functions that it calls directly."""
    without_line: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """What no line accounts for, by the name of the operator or by the category of memory."""

    @property
    def overall(self) -> float:
        return sum(self.own.values()) + sum(self.without_line.values())

    def add(self, stack: Stack, amount: float, name: str) -> None:
        if not stack:
            self.without_line[name] += amount
            return
        self.own[stack[-1]] += amount
        # In a recursion, a line is on the stack several times. It counts once, at its innermost call.
        for line, called in dict(zip(stack, [*stack[1:], None], strict=True)).items():
            self.total[line] += amount
            if called is not None:
                self.calls[line][called] = self.calls[line].get(called, 0) + amount


def node_stacks(run: StoredRun) -> dict[tuple[str, str], Stack]:
    """Returns each node's stack by its subgraph and name. A run without `callers` has only the own lines."""
    callers: dict[tuple[str, str], list[Line]] = defaultdict(list)
    for row in records(run.callers.dropna(subset=["file", "line"]).sort_values("depth", kind="stable")):
        callers[row["graph"], row["node"]].append((row["file"], row["line"]))
    return {
        (row["subgraph"], row["node"]): (*callers[row["graph"], row["node"]], *_own_line(row))
        for row in records(run.nodes[["graph", "subgraph", "node", "file", "line"]])
    }


def _own_line(row: dict[str, Any]) -> Stack:
    return () if row["file"] is None or row["line"] is None else ((row["file"], row["line"]),)


def times_by_line(run: StoredRun) -> dict[str, LineCosts]:
    """Returns the traced time in µs for each backend, and that of the GPU if it has any.

    A fused kernel's time is divided among its nodes in proportion to their eager times, or else equally.
    """
    stacks = node_stacks(run)
    eager_us = {
        (row["subgraph"], row["node"], phase): row[column]
        for row in records(run.nodes[["subgraph", "node", "fwd_us", "bwd_us"]])
        for phase, column in (("forward", "fwd_us"), ("backward", "bwd_us"))
    }
    found: dict[str, LineCosts] = defaultdict(LineCosts)
    for row in (row for events in events_in_turn(run) for row in _work(run, events)):
        costs, name, subgraph = found[row["backend"]], row["name"] or "unnamed", row["subgraph"]
        nodes = [node for node in (row["nodes"] or "").split(",") if (subgraph, node) in stacks]
        if not nodes:
            costs.add(_own_line(row), row["time_us"], name)
            continue
        shares = _shares([eager_us.get((subgraph, node, row["phase"])) for node in nodes])
        parts = [(stacks[subgraph, node], share) for node, share in zip(nodes, shares, strict=True) if share]
        for stack, share in parts:
            costs.add(stack, share * row["time_us"], name)
        counts = Counter(line for node in nodes for line in set(stacks[subgraph, node]))
        costs.divided.update(line for line, count in counts.items() if count < len(nodes))
    for backend, costs in found.items():
        # A backend whose events name no nodes leaves every line unknown.
        traced = (
            set(run.events.loc[run.events["backend"] == backend, "subgraph"].dropna())
            if costs.own and stacks
            else ()
        )
        costs.incomplete = {
            line for (name, _), stack in stacks.items() if name not in traced for line in stack
        }
    return {
        backend: found[backend]
        for backend in dict.fromkeys([*run.meta["backends"], *found])
        if backend in found
    }


def _work(run: StoredRun, events: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Yields the time of each operator and kernel at each place, as a mean over the traced steps."""
    events = events[events["kind"].isin(_WORK) & (events["backend"] != OBSERVED)]
    for backend, work in events.groupby("backend", sort=False, observed=True):
        has_gpu = on_gpu(work).any() or (has_imported_ranks(run) and on_gpu(run.steps).any())
        rows = work[on_gpu(work)] if has_gpu else work
        step_count = count_steps(whole_steps(run.steps[run.steps["backend"] == backend]))
        if step_count and not is_profiled(run):
            rows = rows[rows["step"].notna()]
        rows = rows.assign(time_us=rows["self_us"] * rows["calls"].astype(float) / max(step_count, 1))
        keys = ["backend", "subgraph", "phase", "nodes", "name", "file", "line"]
        sums = rows.groupby(keys, dropna=False, sort=False, observed=True)["time_us"].sum()
        yield from records(sums.reset_index())


def _shares(weights: list[float | None]) -> list[float]:
    known = [weight for weight in weights if weight is not None]
    if len(known) < len(weights) or not sum(known):
        return [1 / len(weights)] * len(weights)
    return [weight / sum(known) for weight in known]


def flops_by_line(run: AnalyzedRun) -> LineCosts:
    costs, stacks = LineCosts(), node_stacks(run)
    for row in records(run.rollup("node")) if len(run.nodes) else ():
        stack = stacks[row["subgraph"], row["node"]]
        if row["counted_flops"]:
            costs.add(stack, row["counted_flops"], row["node"])
        if row["missing_flops"]:
            costs.incomplete.update(stack)
    return costs


def memory_by_line(run: StoredRun, timeline: pd.DataFrame) -> tuple[LineCosts, LineCosts]:
    """Returns the bytes that each line holds at the timeline's peak, and all the bytes that it allocates.

    An allocation has no stack. It gets the callers that all nodes of its line and module have in common.
    """
    stacks, candidates = node_stacks(run), defaultdict(list)
    for row in records(run.nodes[["subgraph", "node", "module", "file", "line"]]):
        for key in ((_own_line(row), row["module"]), _own_line(row)):
            candidates[key].append(stacks[row["subgraph"], row["node"]][:-1])

    def add_up(table: pd.DataFrame) -> LineCosts:
        costs = LineCosts()
        groups = table.groupby(["category", "module", "file", "line"], dropna=False, sort=False)
        for row in records(groups["size_bytes"].sum().reset_index()):
            if own := _own_line(row):
                own = (*_shared(candidates.get((own, row["module"])) or candidates.get(own, [()])), *own)
            costs.add(own, row["size_bytes"], row["category"] or "not recorded")
        return costs

    return add_up(memory.alive(timeline)), add_up(timeline[timeline["size_bytes"] > 0])


def _shared(stacks: Iterable[Stack]) -> Stack:
    first, *others = dict.fromkeys(stacks)
    return tuple(line for line in first if all(line in other for other in others))
