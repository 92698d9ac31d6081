"""Builds a diff's `causes`: what happened to each node or operator, and whether chance can explain it."""

from __future__ import annotations

import itertools
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd

from workbench.analysis.diff import executions, rewrites
from workbench.analysis.diff.by_name import Operators
from workbench.analysis.diff.by_node import Share, calls_of, row_of
from workbench.analysis.diff.names import canonical
from workbench.analysis.diff.rewrites import Rewrite
from workbench.analysis.diff.side import Side
from workbench.analysis.diff.spread import Sample, estimate, margin_us, typical_spread
from workbench.analysis.steps import DATA_LOADING
from workbench.record.schema import records
from workbench.record.statistics import spread

_COLUMNS = {
    "rank": "Int64",
    **dict.fromkeys(("change", "description", "kind", "name", "subgraph", "phase", "nodes"), "object"),
    **dict.fromkeys(("module", "file"), "object"),
    **dict.fromkeys(("line", "places"), "Int64"),
    **dict.fromkeys(("time_us_a", "time_us_b", "delta_us", "margin_us"), "float64"),
    **dict.fromkeys(("executions_a", "executions_b"), "Int64"),
}
WAITS = {"data loading": "data_loading_us", "exposed communication": "exposed_communication_us"}
"""The kinds of the rows that come from the `steps` table, with their columns there."""
_ON_GPU = ("kernel", "cuda_graph", "memcpy")
_SMALLEST_OF_A_ROW, _SMALLEST_OF_A_STEP = 0.05, 0.002
"""A change that is a smaller share than either of these is never ranked."""
_FEWEST_FOR_A_SHIFT = 8
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Shift:
    """The factor by which most unchanged operators differ, between sides that weren't traced in turns."""

    factor: float
    scatter: float
    """The spread of the rows' own factors. Two recordings differ by more than two executions in one do."""
    rows: int
    is_of_gpu: bool


@dataclass(frozen=True)
class Causes:
    table: pd.DataFrame
    step_us: float = 0.0
    """The time of all the work on side a."""
    shifts: tuple[Shift, ...] = ()
    unattributed: dict[str, Any] | None = None
    """A row like the table's for the work that belongs to no node. It is never a cause."""


@dataclass(frozen=True)
class _Work:
    """Some work that is compared as one row."""

    a: list[Sample]
    b: list[Sample]
    rewrite: Rewrite | None
    calls: Counter[str]
    columns: dict[str, Any]
    is_of_gpu: bool = False

    @property
    def times_us(self) -> tuple[float, float]:
        return sum(sample.time_us for sample in self.a), sum(sample.time_us for sample in self.b)


class _Judge:
    """Compares works. Each one's margin depends on all the others: on their number, spread and shift."""

    def __init__(self, works: Sequence[_Work], a: Side, b: Side) -> None:
        times_us = [work.times_us for work in works]
        self.step_us = sum(before for before, _ in times_us)
        self._smallest_us = _SMALLEST_OF_A_STEP * self.step_us
        large = [work for work, both in zip(works, times_us, strict=True) if max(both) > self._smallest_us]
        self._rows = len(large)
        self._spreads, self.shifts = {}, {}
        took_turns = a.run.id == b.run.id and a.rank == b.rank and not (a.lacks_graphs or b.lacks_graphs)
        for is_of_gpu in (False, True):
            own = [work for work in large if work.is_of_gpu == is_of_gpu]
            self._spreads[is_of_gpu] = (
                typical_spread(sample for work in own for sample in work.a),
                typical_spread(sample for work in own for sample in work.b),
            )
            kept = [work.times_us for work in own if work.calls and work.rewrite is None]
            ratios = [after / before for before, after in kept if before and after]
            if not took_turns and len(ratios) >= _FEWEST_FOR_A_SHIFT:
                factor, scatter = statistics.median(ratios), spread(ratios) or 0.0
                self.shifts[is_of_gpu] = Shift(factor, scatter, len(ratios), is_of_gpu)

    def row(self, work: _Work) -> dict[str, Any]:
        a, b = map(estimate, (work.a, work.b), self._spreads[work.is_of_gpu])
        delta_us = b.time_us - a.time_us
        if (margin := margin_us(a, b, self._rows)) is not None:
            margin = max(margin, _SMALLEST_OF_A_ROW * a.time_us, self._smallest_us)
            if work.calls and a.time_us and b.time_us and (shift := self.shifts.get(work.is_of_gpu)):
                shift_us = (shift.factor - 1) * a.time_us
                margin += shift.scatter * a.time_us + (abs(shift_us) if shift_us * delta_us > 0 else 0.0)
        if work.rewrite is not None:
            rewrite = work.rewrite
        elif delta_us and (margin is None or abs(delta_us) > margin):
            rewrite = rewrites.of_time(work.calls, delta_us)
        else:
            rewrite = rewrites.of_time(work.calls, 0)
        if (kind := work.columns.get("kind")) in WAITS:
            length = {"slower": "is longer", "faster": "is shorter", "same": "didn't change"}[rewrite.change]
            rewrite = rewrite._replace(description=f"the wait for {kind} {length}")
        times = {"time_us_a": a.time_us, "time_us_b": b.time_us, "delta_us": delta_us, "margin_us": margin}
        counts = {"executions_a": a.executions, "executions_b": b.executions}
        return {**work.columns, **rewrite._asdict(), **times, **counts}


def is_beyond_margin(row: dict[str, Any]) -> bool:
    return row["margin_us"] is not None and abs(row["delta_us"]) > row["margin_us"]


def worth_showing(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the ranked rows, followed by those that changed and whose spread is unknown."""
    return table[table["rank"].notna() | (table["margin_us"].isna() & (table["change"] != "same"))]


def _table(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Ranked rows come first, then those whose spread is unknown, and then those within their margins."""

    def order(row: dict[str, Any]) -> tuple[bool, bool, bool, float]:
        if is_beyond_margin(row):
            return False, False, False, -abs(row["delta_us"])
        is_only_time = row["change"] in ("slower", "faster", "same")
        return True, row["margin_us"] is not None, is_only_time, -abs(row["delta_us"])

    ranked = [
        {**dict.fromkeys(_COLUMNS), **row, "rank": rank if is_beyond_margin(row) else None}
        for rank, row in enumerate(sorted(rows, key=order), 1)
    ]
    return pd.DataFrame(ranked, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS).round(3)


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def causes_by_node(a: Side, b: Side, matched: list[list[Share]]) -> Causes:
    """`matched` has the work of both sides for each place, which is a row of the `nodes` table."""
    of_gpu = a.has_gpu and b.has_gpu
    traced = {x: executions.NodeExecutions(side, of_gpu=of_gpu) for x, side in (("a", a), ("b", b))}

    def work_at(places: list[list[Share]]) -> _Work:
        shares = [*itertools.chain(*places)]
        first, second = (traced[x].samples(share for share in shares if share.side == x) for x in "ab")
        costliest_first = sorted(places[0], key=lambda share: -share.time_us)
        before, after = (calls_of(costliest_first, x) for x in "ab")
        rewrite = rewrites.of_calls(before, after)
        if rewrite is None and bool(first) != bool(second):
            rewrite = rewrites.of_overhead(is_added=bool(second))
        return _Work(first, second, rewrite, after, _columns_of(places), of_gpu)

    def identity(place: list[Share]) -> Hashable:
        """One rewrite of the same lines is one cause. Other work is added up only over equal subgraphs."""
        if rewrites.of_calls(calls_of(place, "a"), calls_of(place, "b")):
            return _pattern(place)
        return frozenset((share.side, traced[share.side].slot(share)) for share in place)

    equals = _grouped((place for place in matched if place[0].nodes), identity)
    works = [work_at(places) for places in equals]
    judge = _Judge(works, a, b)

    def cause(judged: tuple[list[list[Share]], dict[str, Any]]) -> Hashable:
        """Blocks within one subgraph are added up too, if each of them changed in the same way."""
        places, row = judged
        is_changed = row["change"] in ("slower", "faster")
        return (_pattern(places[0]), row["change"], row["margin_us"] is None) if is_changed else id(row)

    rows = [
        group[0][1] if len(group) == 1 else judge.row(work_at([p for places, _ in group for p in places]))
        for group in _grouped(zip(equals, map(judge.row, works), strict=True), cause)
    ]
    rest = _Work(traced["a"].unattributed(), traced["b"].unattributed(), None, Counter(), {}, of_gpu)
    rows = [row for row in rows if row["time_us_a"] or row["time_us_b"]]
    return Causes(_table(rows), judge.step_us, tuple(judge.shifts.values()), judge.row(rest))


def _pattern(place: list[Share]) -> Hashable:
    """The pattern is the same for the same lines, operations and calls in another block."""
    nodes = {node["key"]: node for share in place for node in share.nodes}.values()
    lines = Counter((_INDEX.sub("*", n["module"] or ""), n["target"], n["file"], n["line"]) for n in nodes)
    calls = (frozenset(Counter(map(canonical, calls_of(place, x).elements())).items()) for x in "ab")
    return place[0].phase, frozenset(lines.items()), *calls


def _columns_of(places: list[list[Share]]) -> dict[str, Any]:
    """Gives the nodes and line of the first place. The module has ``*`` where the places differ."""
    rows = [row_of(place) for place in places]
    first = min(range(len(places)), key=lambda n: [node["position"] for node in places[n][0].nodes])
    paths = [(row["module"] or "").split(".") for row in rows]
    if len(set(map(len, paths))) == 1:
        path = [parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*paths, strict=True)]
    else:
        path = list(os.path.commonprefix(paths))  # noqa: RUF071
    columns = {key: rows[first][key] for key in ("subgraph", "phase", "nodes", "file", "line")}
    return {**columns, "module": ".".join(path) or None, "places": len(places)}


def causes_by_operator(a: Side, b: Side, operators: Operators) -> Causes:
    """Compares self times, so that a caller doesn't repeat the change of its callee."""
    if not (a.has_trace and b.has_trace) or bool(a.step_count) != bool(b.step_count):
        return Causes(_table([]))
    first, second = executions.operator_samples(a), executions.operator_samples(b)
    table = operators.in_steps.assign(kind=operators.table["kind"], name=operators.table["name"])
    rows = [
        (key, row)
        for key, row in zip(operators.keys, records(table), strict=True)
        if row["kind"] in ("op", "runtime", *_ON_GPU) and (row["calls_a"] or row["calls_b"])
    ]
    new_kernels = [row["name"] for _, row in rows if not row["calls_a"] and rewrites.is_fused(row["name"])]
    launchers = (
        a.events.dropna(subset="op").drop_duplicates(["name", "op"]).drop_duplicates("name", keep=False)
    )
    operator_of = dict(zip(launchers["name"], launchers["op"], strict=True))
    works = []
    for key, row in rows:
        if not DATA_LOADING.match(name := row["name"]):  # The loader's time is one of the waits.
            calls = row["calls_a"] / (a.step_count or 1), row["calls_b"] / (b.step_count or 1)
            kernels = [] if calls[1] else rewrites.kernels_naming(operator_of.get(name, name), new_kernels)
            works.append(
                _Work(
                    first[key],
                    second[key],
                    rewrites.of_operator(name, *calls, kernels),
                    Counter([name]),
                    {"kind": row["kind"], "name": name},
                    row["kind"] in _ON_GPU and (a.has_gpu or b.has_gpu),
                )
            )
    for kind, column in WAITS.items():
        before, after = (executions.step_samples(side, column) for side in (a, b))
        if before and after and (any(before[0].times_us) or any(after[0].times_us)):
            works.append(_Work(before, after, None, Counter(), {"kind": kind}))
    judge = _Judge(works, a, b)
    return Causes(_table(map(judge.row, works)), judge.step_us, tuple(judge.shifts.values()))
