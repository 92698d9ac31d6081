"""Compares the ranks of a run, to find which one the others wait for and whose graphs differ."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Iterator
from typing import Any

import pandas as pd

from workbench import units
from workbench.analysis.headline import headline
from workbench.record.run import StoredRun, separate_ranks
from workbench.record.schema import Finding, make_table, records

RankFinding = tuple[int, Finding]
_CLEAR_LAG = 0.1
_NAMING_A_RANK = ("straggler", "ranks-differ", "trace-partial", "trace-damaged")
_NUMBERS = re.compile(r"\d[\d.,]*\s?(?:[kMGT]i?B|[nµum]?s\b|%|×)")


def joint_headline(run: StoredRun) -> str:
    """Returns the slowest rank's headline. A backend that is wrong on any rank counts as wrong."""
    rows = joint_totals(run)
    observed = run.rank(slowest_rank(run)).observed
    return headline(make_table("totals", rows), len(run.rank().graphs), observed, run.meta)


def slowest_rank(run: StoredRun) -> int | None:
    rows = records(run.totals)
    baselines = [row for row in rows if row["backend"] == rows[0]["backend"]]
    slowest = max(baselines, key=lambda row: row["step_us"] or row["parts_us"] or 0, default=None)
    return None if slowest is None else int(slowest["rank_id"])


def by_interest(run: StoredRun) -> list[int]:
    """Orders the ranks for views that hold only some: the default rank, then those that findings name."""
    ranks, findings = separate_ranks(run), run.findings
    named = (findings.loc[findings["code"] == code, "rank_id"].dropna() for code in _NAMING_A_RANK)
    wanted = itertools.chain([run.rank().meta.get("rank_id", min(ranks, default=0))], *named, ranks)
    return [int(n) for n in dict.fromkeys(wanted) if n in ranks]


def joint_totals(run: StoredRun) -> list[dict[str, Any]]:
    """Returns the slowest rank's totals, but another rank's row for a backend that isn't `ok` there."""
    rows, slowest, chosen = records(run.totals), slowest_rank(run), []
    for own in (row for row in rows if row["rank_id"] == slowest):
        bad = [row for row in rows if row["backend"] == own["backend"] and row["status"] != "ok"]
        chosen.append(min(bad, key=lambda row: row["status"] == "skipped", default=own))
    return chosen


def programs(nodes: pd.DataFrame, ranks: list[int]) -> dict[int, str]:
    """Gives each rank a letter. Ranks whose graphs have the same operations get the same letter."""
    letters: dict[tuple[str, ...], str] = {}
    return {
        rank: letters.setdefault(tuple(row["target"] for row in rows), letter(len(letters)))
        for rank in ranks
        for rows in [_operations(nodes, rank)]
    }


def letter(number: int) -> str:
    return chr(ord("A") + number) if number < 26 else str(number + 1)


def _operations(nodes: pd.DataFrame, rank: int) -> list[dict[str, Any]]:
    """Lists the operations of each of a rank's graphs once, regardless of input shapes and recompiles."""
    own = nodes.loc[nodes["rank_id"] == rank, ["graph", "node", "target", "file", "line"]]
    graphs: dict[str, list[dict[str, Any]]] = {}
    for row in records(own.drop_duplicates(["graph", "node"])):
        graphs.setdefault(row["graph"], []).append(row)
    distinct = {tuple(row["target"] for row in rows): rows for rows in graphs.values()}
    return [row for rows in distinct.values() for row in rows]


def rank_findings(ranks: pd.DataFrame, subgraphs: pd.DataFrame, nodes: pd.DataFrame) -> Iterator[RankFinding]:
    rows = records(ranks)
    yield from _straggler([row for row in rows if row["own_us"] is not None], subgraphs)
    yield from _differing([row for row in rows if row["program"] is not None], nodes)


def _straggler(ranks: list[dict[str, Any]], subgraphs: pd.DataFrame) -> Iterator[RankFinding]:
    if len(ranks) < 2:
        return
    *others, last = sorted(ranks, key=lambda row: row["own_us"])
    usual_us, usual_high_us = (statistics.median(r[key] for r in others) for key in ("own_us", "own_high_us"))
    evidence = (
        f"spends {units.duration(last['own_us'])} per step outside collectives under {last['backend']}, "
        f"while the others spend {units.duration(usual_us)}"
    )
    rank = last["rank_id"]
    if last["own_low_us"] <= (1 + _CLEAR_LAG) * usual_high_us:
        message = f"No rank is a clear straggler. The slowest, rank {rank}, {evidence}."
        yield rank, Finding("straggler", "info", message)
        return
    own, usual = (
        subgraphs.loc[subgraphs["rank_id"] == row["rank_id"], "shapes"].tolist() for row in (last, others[0])
    )
    fix = f"run.diff({others[0]['rank_id']}, {rank}) compares its operators with another rank's."
    if pair := next(((a, b) for a, b in zip(own, usual, strict=False) if a != b), None):
        shapes = [units.shortened(text or "", 100) for text in pair]
        fix = (
            f"Its inputs differ: it has {shapes[0]} where another rank has {shapes[1]}. Divide the work "
            "evenly between the ranks."
        )
    message = f"Rank {rank} is the straggler: it {evidence}."
    yield rank, Finding("straggler", "warning", message, fix, cost_us=last["own_us"] - usual_us)


def _differing(ranks: list[dict[str, Any]], nodes: pd.DataFrame) -> Iterator[RankFinding]:
    groups: dict[str, list[int]] = {}
    for row in ranks:
        groups.setdefault(row["program"], []).append(row["rank_id"])
    usual, *others = sorted(groups.values(), key=len, reverse=True) or [[]]
    for group in others:
        pairs: Iterator[tuple[dict[str, Any], dict[str, Any]]] = itertools.zip_longest(
            _operations(nodes, group[0]), _operations(nodes, usual[0]), fillvalue={}
        )
        own, theirs = next(pair for pair in pairs if pair[0].get("target") != pair[1].get("target"))
        first = f"have {own.get('target')} in place of {theirs.get('target')}"
        if not (own and theirs):
            first = f"continue with {own['target']}" if own else f"end before {theirs['target']}"
        whose, others_name = units.ranks_named(group), units.ranks_named(usual)
        message = f"The graphs of {whose} differ from those of {others_name}: they {first}."
        fix = (
            "Look for code that branches on the rank or on its data, or check run.recompiles for a batch "
            "of a different size. While one rank compiles a graph that the others don't need, they wait "
            "for it."
        )
        place = own or theirs
        yield group[0], Finding("ranks-differ", "warning", message, fix, place["file"], place["line"])


def folded(findings: pd.DataFrame, ranks: list[int]) -> list[dict[str, Any]]:
    """Merges, for display, findings that several ranks share and that differ only in their numbers.

    A finding that doesn't apply to all ranks gets a prefix that names its ranks.
    """
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in records(findings):
        key = row["code"], row["file"], row["line"], _NUMBERS.sub("", row["message"])
        groups.setdefault(key, []).append(row)
    shown = []
    for first, *rest in groups.values():
        whose = sorted({row["rank_id"] for row in (first, *rest)})
        is_named = whose == ranks or first["code"] in ("straggler", "ranks-differ", "incomplete")
        lead = "" if is_named else f"On {units.ranks_named(whose)}: "
        shown.append({**first, "message": lead + first["message"]})
    return shown
