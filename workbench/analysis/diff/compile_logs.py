"""What a diff of two compile logs adds: compile times, failed compiles and cache misses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from workbench import units
from workbench.analysis import compile_log
from workbench.analysis.diff.side import Side
from workbench.record.run import is_compile_log
from workbench.record.schema import Finding, records

if TYPE_CHECKING:
    from workbench.analysis.diff import DiffTables


def measures(side: Side) -> dict[tuple[str, str], float | None]:
    frames, is_log = side.run.frames, is_compile_log(side.run)
    time_s = compile_log.total_s(frames)
    return {
        ("compile time", "us"): None if time_s is None else time_s * 1e6,
        ("failed compiles", "count"): int((frames["outcome"] == "failed").sum()) if is_log else None,
        **{
            (f"cache {name}", "count"): compile_log.lookups(side.run.caches, result)
            for result, name in (("hit", "hits"), ("miss", "misses"), ("bypass", "bypasses"))
        },
    }


def findings(a: Side, b: Side, diff: DiffTables) -> Iterator[Finding]:
    if not (is_compile_log(a.run) and is_compile_log(b.run)):
        return
    failed = [[row for row in records(side.run.frames) if row["outcome"] == "failed"] for side in (a, b)]
    for own, others, is_new in ((failed[1], failed[0], True), (failed[0], failed[1], False)):
        known = Counter(row["function"] for row in others)
        for row in own:
            known[row["function"]] -= 1
            if known[row["function"]] < 0:
                verb = "now fails" if is_new else "no longer fails"
                message = f"{row['function']} {verb} to compile: {row['error']}"
                place = (row["file"], row["line"]) if is_new else ()
                yield Finding("failures-changed", "error" if is_new else "info", message, None, *place)
    before_s, after_s = (compile_log.total_s(side.run.frames) for side in (a, b))
    if before_s and after_s:
        message = (
            f"Compile time: from {units.seconds(before_s)} to {units.seconds(after_s)} "
            f"({units.signed_percent(after_s / before_s - 1)})."
        )
        hits = [compile_log.lookups(side.run.caches, "hit") or 0 for side in (a, b)]
        if hits[0] != hits[1]:
            message += f" Cache hits went from {hits[0]:,} to {hits[1]:,}, which changes that time."
        yield Finding("compile-time", "info", message)
    if labels := list(dict.fromkeys(diff.code.loc[diff.code["what"] == "graph", "label"])):
        yield Finding("graphs-changed", "info", f"The FX graphs differ for {units.listed(labels, 200)}.")
