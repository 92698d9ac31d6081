"""Compares the compiles of a job's ranks in their order, to find which rank compiled something else."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis.ranks import letter
from workbench.diagnostics.recompiles import SIZE_CAUSES
from workbench.record import schema
from workbench.record.run import StoredRun, stored_ranks
from workbench.record.schema import Finding, records

Row = Mapping[str, Any]
_COMPARED = ("function", "is_recompile", "outcome", "program", "collectives")
_OUTCOMES = {
    "compiled": "compiled",
    "no-graph": "made no graph",
    "skipped": "was skipped",
    "limit": "hit the recompile limit",
    "failed": "failed",
}
_OF_INPUTS = (*SIZE_CAUSES, "dtype", "strides")
_BRANCHES = (
    "Look for code that branches on the rank or on its data. While one rank compiles a graph that the others "
    "don't need, they wait for it."
)


def across_ranks(run: StoredRun, name: str, table: pd.DataFrame) -> pd.DataFrame:
    """Completes `table`, which holds the rows of all ranks."""
    if name == "ranks":
        letters = {rank_id: letter(n) for n, group in enumerate(groups(run)) for rank_id in group}
        rows = (
            {
                "rank_id": rank_id,
                **{key: part.meta.get(key) for key in ("status", "device")},
                **dict.fromkeys(("graphs", "subgraphs"), len(part.graphs)),
                "program": letters[rank_id],
            }
            for rank_id, part in stored_ranks(run).items()
        )
        return schema.make_table(name, rows)
    if name == "findings":
        joint = [{**dataclasses.asdict(finding), "rank_id": rank_id} for rank_id, finding in _findings(run)]
        return schema.make_table(name, [*joint, *records(table)])
    return table


@dataclasses.dataclass(frozen=True)
class _Compiles:
    rows: Sequence[Row]
    is_cut: bool

    @classmethod
    def of(cls, part: StoredRun) -> _Compiles:
        rows = [row for row in records(part.frames) if row["outcome"] != "unfinished"]
        return cls(rows, bool(part.meta.get("partial")))

    def parts_from(self, other: _Compiles) -> int | None:
        """The position of the first compile that differs. What a damaged log lacks is no difference."""
        for position, (own, theirs) in enumerate(zip(self.rows, other.rows, strict=False)):
            if any(_differ(own[key], theirs[key]) for key in _COMPARED):
                return position
        shorter = min(self, other, key=lambda each: len(each.rows))
        return None if shorter.is_cut or len(self.rows) == len(other.rows) else len(shorter.rows)


def _differ(own: object, theirs: object) -> bool:
    return None not in (own, theirs) and own != theirs


def groups(run: StoredRun) -> list[list[int]]:
    """The ranks that compiled the same, with the largest group first. Each starts with its longest log."""
    compiles = {rank_id: _Compiles.of(part) for rank_id, part in stored_ranks(run).items()}
    found: list[list[int]] = []
    for rank_id, own in sorted(compiles.items(), key=lambda item: item[1].is_cut):
        if same := next((group for group in found if own.parts_from(compiles[group[0]]) is None), None):
            same.append(rank_id)
        else:
            found.append([rank_id])
    return sorted(found, key=len, reverse=True)


def _findings(run: StoredRun) -> Iterator[tuple[int, Finding]]:
    parts = stored_ranks(run)
    usual, *others = groups(run)
    for group in others:
        own, theirs = parts[group[0]], parts[usual[0]]
        own_compiles, their_compiles = _Compiles.of(own), _Compiles.of(theirs)
        position = own_compiles.parts_from(their_compiles) or 0
        row, other = (next(iter(each.rows[position:]), None) for each in (own_compiles, their_compiles))
        whose, reference = units.ranks_named(sorted(group)), units.ranks_named(sorted(usual))
        what, fix, place = _difference(own, row, theirs, other, (whose, reference))
        when = f"after {units.counted(position, 'equal compile')}" if position else "at the first compile"
        message = f"{whose.capitalize()} didn't compile the same as {reference}. They part {when}: {what}."
        for name, part, rest in ((whose, own, theirs), (reference, theirs, own)):
            if extra := _first_break_only_in(part, rest):
                message += f" There is a graph break on {name} alone: {extra['summary']}."
                place = extra
                break
        versions = [part.meta["versions"].get("torch") for part in (own, theirs)]
        if _differ(*versions):
            message += f" Their versions of torch differ too: {versions[0]} against {versions[1]}."
            fix = f"Check that the logs are from one job, whose machines all have the same torch. {fix}"
        yield group[0], Finding("ranks-differ", "warning", message, fix, place["file"], place["line"])


def _first_break_only_in(part: StoredRun, other: StoredRun) -> Row | None:
    if other.meta.get("partial"):
        return None
    known = {(row["cause"], row["line"]) for row in records(other.breaks)}
    return next((row for row in records(part.breaks) if (row["cause"], row["line"]) not in known), None)


def _difference(
    own: StoredRun, row: Row | None, theirs: StoredRun, other: Row | None, names: tuple[str, str]
) -> tuple[str, str, Row]:
    """Says what differs between two compiles at the same position, what to do, and where to look."""
    whose, reference = names
    if row is None or other is None or any(row[key] != other[key] for key in _COMPARED[:3]):
        sides = [(whose, own, row), (reference, theirs, other)]
        if other and (row is None or (other["is_recompile"] and not row["is_recompile"])):
            sides.reverse()
        what = ", but ".join(f"on {name}, {_event(part, each)}" for name, part, each in sides)
        first = sides[0][2]
        assert first is not None
        fix = _BRANCHES
        if first["is_recompile"] and _cause_of(sides[0][1], first).get("cause") in _OF_INPUTS:
            fix = (
                "Give all ranks inputs of the same shapes and types, as by padding "
                "or drop_last=True. While one rank recompiles, the others wait for it."
            )
        return what, fix, first
    compile_name = f"the graph of {row['function']}{_numbered(row)}"
    if _differ(row["collectives"], other["collectives"]):
        orders = [units.shortened(each["collectives"], 150) or "no collective" for each in (row, other)]
        what = f"{compile_name} runs {orders[0]} on {whose}, but {orders[1]} on {reference}"
        return what, f"Collectives that don't match across ranks can hang the job. {_BRANCHES}", row
    pairs: Iterator[tuple[Row, Row]] = itertools.zip_longest(
        _nodes(own, row), _nodes(theirs, other), fillvalue={}
    )
    node, theirs_node = next(
        (pair for pair in pairs if pair[0].get("target") != pair[1].get("target")), ({}, {})
    )
    does = [f"has {each['target']}" if each else "ends" for each in (node, theirs_node)]
    place = next((each for each in (node, theirs_node) if each.get("file")), row)
    return f"{compile_name} {does[0]} on {whose} where it {does[1]} on {reference}", _BRANCHES, place


def _numbered(row: Row) -> str:
    return f" (compile {row['compile_id']})" if row["compile_id"] else ""


def _event(part: StoredRun, row: Row | None) -> str:
    if row is None:
        return "nothing more was compiled"
    verb = "recompiled" if row["is_recompile"] and row["outcome"] == "compiled" else _OUTCOMES[row["outcome"]]
    text = f"{row['function']} {verb}{_numbered(row)}"
    return f"{text} because {why}" if (why := _cause_of(part, row).get("summary")) else text


def _cause_of(part: StoredRun, row: Row) -> Row:
    recompiles = part.recompiles
    return next(iter(records(recompiles[recompiles["compile_id"] == row["compile_id"]])), {})


def _nodes(part: StoredRun, row: Row) -> list[dict[str, Any]]:
    return records(part.nodes.loc[part.nodes["graph"] == row["graph"], ["target", "file", "line"]])
