"""Finds the kernels that take longer than the operators which they replaced.

Both times come from the traced pass, in which the backends take turns. The diff's margins allow for noise.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from workbench import units
from workbench.analysis.diff import by_node, causes
from workbench.analysis.diff.side import Side
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.speedup.explanation import LITTLE_GAIN, compiled_rows
from workbench.record.schema import Finding, records

_MOST_FOR_A_BACKEND = 3
_LEAST_FACTOR, _LEAST_OF_A_STEP = 1.25, 0.03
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
        found = causes.causes_by_node(a, b, by_node.matched(a, b))
        rows = [row for row in records(found.table) if _is_slow(row, found.step_us)]
        for row in rows[:_MOST_FOR_A_BACKEND]:
            is_confirmed = verdicts.get((row["subgraph"], row["phase"])) == "slower"
            if is_confirmed or not gains_much:
                yield _finding(row, a, b, is_confirmed=is_confirmed)


def _is_slow(row: Mapping[str, Any], step_us: float) -> bool:
    least_us = max(_LEAST_OF_A_STEP * step_us, _LEAST_LOSS_US * row["places"])
    is_large = row["delta_us"] >= least_us and row["time_us_b"] >= _LEAST_FACTOR * row["time_us_a"]
    return bool(row["rank"] is not None and is_large)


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
