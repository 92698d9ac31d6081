"""Tables of graph breaks, recompiles and compile times."""

from __future__ import annotations

from collections import Counter, defaultdict

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import has_variants, is_compile_log
from workbench.record.schema import records
from workbench.views.sheets.columns import PLACE, Column, Sheet, count, time, words

_MOST_RECOMPILES = 50
_SCOPES = {
    "capture": "as captured",
    "backward": "backward graphs",
    "step": "whole step",
    "graph": "whole graphs",
    "subgraph": "subgraphs",
}
_PHASES = {
    "tracing": "Tracing",
    "guards": "Guards",
    "backend": "Backend",
    "aot_autograd": "AOTAutograd",
    "graph_passes": "Graph passes",
    "inductor": "Inductor",
    "lowering": "Lowering",
    "scheduling": "Scheduling",
    "codegen": "Codegen",
    "kernel_build": "Kernel build",
    "autotuning": "Autotuning",
    "other": "Other",
}


def breaks(run: AnalyzedRun) -> Sheet:
    columns = [
        PLACE,
        words("Code", "code"),
        Column("Reason", lambda row: row["summary"] or row["reason"], numeric=False),
        count("Hits", "hits"),
        time("Outside graphs", "cost_us"),
        words("Runs eagerly", "skipped"),
        Column("Dynamo's message", lambda row: row["detail"] or row["reason"], numeric=False),
    ]
    return Sheet.of(columns, sorted(records(run.breaks), key=lambda row: -(row["cost_us"] or 0)))


def recompiles(run: AnalyzedRun) -> Sheet:
    """Groups by cause, most frequent first. A long list keeps the earliest recompiles and every limit hit."""
    rows = records(run.recompiles)
    times = Counter(row["cause"] for row in rows)
    rows = [row for position, row in enumerate(rows) if row["limit_hit"] or position < _MOST_RECOMPILES]
    columns = [
        Column("Cause", lambda row: f"{row['cause']} ×{times[row['cause']]}" if row["cause"] else "", False),
        words("Function", "function"),
        PLACE,
        words("What changed", "summary"),
        words("From", "old"),
        words("To", "new"),
        Column("Compile", lambda row: "limit hit" if row["limit_hit"] else units.seconds(row["compile_s"])),
        count("Eager calls", "eager_calls"),
        words("Guard", "guard"),
    ]
    return Sheet.of(columns, sorted(rows, key=lambda row: (-times[row["cause"]], row["cause"] or "")))


def cures(run: AnalyzedRun) -> Sheet:
    def counts(name: str) -> Column:
        before, after = f"{name}_before", f"{name}_after"
        return Column(name.title(), lambda row: "" if row[after] is None else f"{row[before]} → {row[after]}")

    columns = [
        PLACE,
        words("Cause", "cause"),
        words("Setting", "setting"),
        words("Outcome", "outcome"),
        *map(counts, ("graphs", "breaks", "recompiles")),
        Column("Time ratio", lambda row: units.ratio(row["ratio"], row["ratio_low"], row["ratio_high"])),
        words("Backend", "backend"),
        words("Why", "error"),
    ]
    return Sheet.of(columns, records(run.cures))


def phases(run: AnalyzedRun) -> Sheet:
    sums: dict[tuple[str, str | None], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in records(run.compiles):
        sums[row["scope"], row["backend"]][row["phase"]] += row["compile_s"]
    if is_compile_log(run) and (autotune_s := run.frames["autotune_s"].sum()):
        sums["first calls", "inductor"]["autotuning"] = autotune_s
    rows = [
        {
            "what": _SCOPES.get(scope, scope),
            "backend": backend or ("none logged" if is_compile_log(run) else "Dynamo alone"),
            "times": times,
        }
        for (scope, backend), times in sums.items()
    ]
    total = Column("Total", lambda row: units.seconds(sum(row["times"].values())))
    if has_variants(run):
        return Sheet.of(
            [
                words("Candidate" if "tune" in run.meta else "Variant", "backend"),
                total,
                *map(_phase, _PHASES),
            ],
            rows,
        )
    return Sheet.of(
        [words("Compiled", "what"), words("Backend", "backend"), total, *map(_phase, _PHASES)], rows
    )


def _phase(name: str) -> Column:
    return Column(_PHASES[name], lambda row: units.seconds(row["times"].get(name)))
