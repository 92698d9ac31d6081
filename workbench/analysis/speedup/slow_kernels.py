"""Finds the kernels that take longer than the operators which they replaced.

Both times come from the traced pass, in which the backends take turns. The diff's margins allow for noise.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from workbench import units
from workbench.analysis.diff import by_node, causes
from workbench.analysis.diff.executions import NodeExecutions
from workbench.analysis.diff.side import Side
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.speedup.explanation import LITTLE_GAIN, compiled_rows
from workbench.record.schema import Finding, records
from workbench.record.statistics import FEWEST_EXECUTIONS

_MOST_FOR_A_BACKEND = 3
_LEAST_FACTOR, _ALWAYS_FACTOR, _LEAST_OF_A_STEP = 1.25, 2, 0.03
_LEAST_LOSS_US = 50
"""A smaller loss in one place may be the cost of recording a call, which differs between backends."""
_FIX = (
    "Write this line with other operators, or keep it out of the graph with torch.compiler.disable, which "
    "adds a graph break. Check either edit with wb.benchmark."
)


def slow_kernel_findings(run: AnalyzedRun) -> Iterator[Finding]:
    for total in compiled_rows(run.totals, run.meta):
        timings = records(run.timings[run.timings["backend"] == total["backend"]])
        verdicts = {(row["subgraph"], row["phase"]): row["verdict"] for row in timings}
        gains_much = total["ratio"] < LITTLE_GAIN
        if gains_much and "slower" not in verdicts.values():
            continue
        a, b = Side.comparable(Side(run, run.totals["backend"].iloc[0]), Side(run, total["backend"]))
        if not (b.events["kind"] == "kernel").any():
            continue
        matched = by_node.matched(a, b)
        found = causes.causes_by_node(a, b, matched)
        large = [row for row in records(found.table) if _is_large(row, found.step_us)]
        findings = []
        for row in sorted(large, key=lambda row: -row["delta_us"]):
            if verdicts.get((row["subgraph"], row["phase"])) == "slower":
                if row["rank"] is not None or _is_always_slower(row, a, b, matched):
                    findings.append(_finding(row, a, b, is_confirmed=True))
            elif row["rank"] is not None and not gains_much:
                findings.append(_finding(row, a, b, is_confirmed=False))
        yield from findings[:_MOST_FOR_A_BACKEND]


def _is_large(row: Mapping[str, Any], step_us: float) -> bool:
    least_us = max(_LEAST_OF_A_STEP * step_us, _LEAST_LOSS_US * row["places"])
    return bool(row["delta_us"] >= least_us and row["time_us_b"] >= _LEAST_FACTOR * row["time_us_a"])


def _is_always_slower(row: Mapping[str, Any], a: Side, b: Side, matched: list[list[by_node.Share]]) -> bool:
    """On a busy machine the margins get very wide. But a stall only adds time, and not to every execution."""
    keys = ("subgraph", "phase", "nodes")
    place = next(each for each in matched if all(by_node.row_of(each)[key] == row[key] for key in keys))
    before, after = (
        [
            time_us
            for sample in NodeExecutions(side, of_gpu=a.has_gpu and b.has_gpu).samples(
                share for share in place if share.side == letter
            )
            for time_us in sample.times_us
        ]
        for letter, side in (("a", a), ("b", b))
    )
    return min(len(before), len(after)) >= FEWEST_EXECUTIONS and min(after) >= _ALWAYS_FACTOR * max(before)


def _finding(row: Mapping[str, Any], a: Side, b: Side, *, is_confirmed: bool) -> Finding:
    places = f" in {row['places']} places" if row["places"] > 1 else ""
    after, before = (units.duration(row[f"time_us_{side}"]) for side in "ba")
    message = (
        f"The {row['phase']} pass of this line is slower under {b.backend} than under {a.backend}. In the "
        f"traced pass, it takes {after}{places}, against {before}."
    )
    if is_confirmed:
        message += f" The timed rounds confirm that its subgraph, {row['subgraph']}, is slower."
    message += f" What changed: {row['description']}" + (
        f", in the module {row['module']}." if row["module"] else "."
    )
    return Finding(
        "slow-kernel", "warning" if is_confirmed else "info", message, _FIX, row["file"], row["line"]
    )
