"""Tables of a run's totals, timings, graphs and findings."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from workbench import units
from workbench.analysis import imported_ranks
from workbench.analysis.finding_costs import describe_cost
from workbench.analysis.payback import Payback, payback
from workbench.analysis.ranks import folded
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import weighted_timings
from workbench.analysis.variants.regions import point_name
from workbench.analysis.variants.results import VariantResults
from workbench.record.run import has_imported_ranks, has_variants, is_compile_log, is_distributed, is_profiled
from workbench.record.schema import records
from workbench.views.sheets.columns import (
    COMPILE,
    PLACE,
    RATIO,
    RESULT,
    Column,
    Row,
    Sheet,
    amount,
    count,
    place,
    size,
    time,
    words,
)

if TYPE_CHECKING:
    import pandas as pd

_MOST_RANKS_IN_FULL = 4
_STEP_TITLES = {"step": "Step", "graphs": "Unsplit graphs", "parts": "Step"}


def context(run: AnalyzedRun) -> list[str]:
    """What was measured and where, in two lines."""
    if is_compile_log(run):
        torch = run.meta["versions"].get("torch")
        rank = f"rank {run.meta['rank_id']}" if "rank_id" in run.meta else ""
        parts = ["Imported compile log", rank, run.meta["device"], torch and f"torch {torch}"]
        return [f"{'; '.join(filter(None, parts))}. No cure was tried, and no graph was timed."]
    if is_distributed(run):
        step, details = context(run.rank())
        return [step, f"{units.counted(len(run.meta['ranks']), 'rank')}. Details are of r{details[1:]}"]
    meta, subgraphs = run.meta, run.subgraphs
    if "imported" in meta:
        machine = meta["device"] + (f" ({meta['device_name']})" if meta["device_name"] else "")
        return [f"Imported {meta['imported']}; {machine}{_imported_ranks(meta)}."]
    if "estimated" in meta:
        model = f" ({meta['device_name']})" if meta["device"].startswith("cuda") else ""
        return [
            f"Step: {meta['step']}.",
            f"Estimated for {meta['device']}{model}; torch {meta['versions']['torch']}.",
        ]
    counts = [
        units.counted(len(run.graphs), "graph"),
        units.counted(len(run.breaks), "graph break"),
        f"{units.counted(len(subgraphs), 'subgraph')} ({subgraphs['fingerprint'].nunique()} distinct)",
    ]
    machine = f"{meta['device']} ({meta['device_name']}, {units.counted(meta['threads'], 'thread')})"
    clock = " Verdicts use wall time, not the kernels' time." if meta["device"].startswith("cuda") else ""
    if has_variants(run):
        items = VariantResults.of(run).items
        counted = f" Items in a step: {items}." if items else ""
        return [f"Step: {meta['step']}.{counted}{clock}", f"{machine}; torch {meta['versions']['torch']}."]
    rank = f"Rank {meta['rank_id']} of {meta['world_size']}: " if "rank_id" in meta else ""
    return [
        f"{'Replays' if 'job' in meta else 'Step'}: {meta['step']}.{clock}",
        f"{rank}{', '.join(counts)}; {machine}; torch {meta['versions']['torch']}.",
    ]


def _imported_ranks(meta: Row) -> str:
    ranks, world_size = meta.get("ranks", ()), meta["world_size"]
    if not ranks or not (world_size or len(ranks) > 1 or "rank_id" in meta):
        return ""
    if len(ranks) > _MOST_RANKS_IN_FULL:
        return f"; {len(ranks):,}{f' of {world_size:,}' if world_size else ''} ranks"
    return f"; {units.ranks_named(ranks)}{f' of {world_size:,}' if world_size else ''}"


def held_point(run: AnalyzedRun) -> str:
    """Says which point of a sweep the totals, traces and timelines are of. It is empty without a sweep."""
    point = run.meta.get("benchmark", {}).get("point")
    return f"This is the sweep at {point_name(point)}." if point else ""


def _prediction(row: Row) -> str:
    error = row["prediction_error"]
    return (
        "" if error is None else f"{units.size(row['predicted_peak_bytes'])} ({units.signed_percent(error)})"
    )


def totals(run: AnalyzedRun) -> Sheet:
    run = run if len(run.meta.get("ranks", ())) <= _MOST_RANKS_IN_FULL else run.rank()
    rows = records(run.totals) if is_profiled(run) else []
    columns = [
        *([count("Rank", "rank_id")] if is_distributed(run) else []),
        words("Replayed under" if "job" in run.meta else "Backend", "backend"),
        time(_STEP_TITLES[rows[0]["basis"]] if rows else "Step", "step_us"),
        RATIO,
        RESULT,
        time("Kernels", "kernel_us"),
        time("Sum of parts", "parts_us"),
        size("Peak memory", "peak_bytes"),
        Column("Predicted", _prediction),
        COMPILE,
        amount("Items/s", "items_per_s", units.rate),
    ]
    return Sheet.of(columns, rows)


def distinct_timings(run: AnalyzedRun) -> list[dict[str, Any]]:
    """The timings, with identical subgraphs merged into one row whose `calls` is their total."""
    rows = records(weighted_timings(run.timings, run.subgraphs))
    calls: Counter[tuple[str, str, str]] = Counter()
    for row in rows:
        calls[row["measured_as"], row["backend"], row["phase"]] += row["calls"]
    copies = Counter(run.subgraphs["measured_as"])
    measured = [row for row in rows if row["subgraph"] == row["measured_as"]]
    for row in measured:
        row["calls"] = calls[row["subgraph"], row["backend"], row["phase"]]
        row["title"] = f"{row['subgraph']} {row['label']}" + (
            f" ×{n}" if (n := copies[row["subgraph"]]) > 1 else ""
        )
    return measured


def timings(run: AnalyzedRun, *, in_full: bool = False) -> Sheet:
    """`in_full` makes the wide, sortable table: every row names its subgraph, and shows the payback."""
    order = {subgraph: position for position, subgraph in enumerate(run.subgraphs["subgraph"])}
    rows = sorted(distinct_timings(run), key=lambda row: (order[row["subgraph"]], row["phase"] != "forward"))
    baselines = {(row["subgraph"], row["phase"]): row for row in reversed(rows)}
    for row, previous in zip(rows, [None, *rows], strict=False):
        row["first"] = in_full or previous is None or previous["subgraph"] != row["subgraph"]
        row["payback"] = payback(row, baselines[row["subgraph"], row["phase"]])
    columns = [
        Column("Subgraph", lambda row: row["title"] if row["first"] else "", numeric=False),
        words("Phase", "phase"),
        words("Backend", "backend"),
        time("One call", "median_us"),
        time("Kernels", "kernel_us"),
        RATIO,
        RESULT,
        size("Memory added", "peak_bytes"),
        COMPILE,
        *([_repaid("call")] if in_full else []),
        words("Why", "error"),
    ]
    return Sheet.of(columns, rows)


def _repaid_after(found: Payback | None, unit: str) -> str:
    if found is None:
        return units.MISSING
    if found.calls is None:
        return found.instead
    interval = f" ({found.fewest:,}–{found.most:,})" if found.fewest != found.most else ""
    return units.counted(found.calls, unit) + interval


def _repaid(unit: str) -> Column:
    return Column(
        "Repaid after",
        lambda row: _repaid_after(row["payback"], unit),
        value=lambda row: row["payback"] and row["payback"].calls,
    )


def paybacks(run: AnalyzedRun) -> Sheet:
    rows = records(run.totals)
    rows = [{**row, "payback": payback(row, rows[0])} for row in rows[1:]]
    columns = [
        words("Variant" if has_variants(run) else "Backend", "backend"),
        COMPILE,
        Column("Cache", lambda row: "warm" if row["compile_cached"] else "", numeric=False),
        Column("Saving per step", lambda row: units.duration(row["payback"] and row["payback"].saved_us)),
        _repaid("step"),
    ]
    return Sheet.of(columns, [row for row in rows if row["payback"]])


def contrasts(run: AnalyzedRun) -> Sheet:
    questions = {"split": "subgraphs in sequence", "checkpoint": "with checkpoints", "mix": "the best mix"}
    columns = [
        Column("What", lambda row: questions[row["kind"]], numeric=False),
        words("Reference", "against"),
        words("Graph", "graph"),
        words("Backend", "backend"),
        words("Phase", "phase"),
        time("Time", "median_us"),
        RATIO,
        Column(
            "Verdict", lambda row: row["verdict"] or ("" if row["status"] == "ok" else row["status"]), False
        ),
        size("Memory", "peak_bytes"),
        size("Reference memory", "against_peak_bytes"),
        words("Why", "error"),
    ]
    return Sheet.of(columns, records(run.contrasts))


def graphs(run: AnalyzedRun) -> Sheet:
    columns = [words("Graph", "graph"), words("Function", "function"), PLACE]
    return Sheet.of([*columns, count("Calls", "calls"), count("Nodes", "nodes")], records(run.graphs))


def subgraphs(run: AnalyzedRun) -> Sheet:
    columns = [
        words("Subgraph", "subgraph"),
        words("Label", "label"),
        words("Reason for the split", "reason"),
        words("Inputs", "shapes"),
        words("State", "ambient"),
        count("Calls", "calls"),
        count("Nodes", "nodes"),
        Column(
            "Measured as",
            lambda r: "" if r["measured_as"] == r["subgraph"] else r["measured_as"],
            numeric=False,
        ),
        PLACE,
    ]
    return Sheet.of(columns, records(run.subgraphs))


def findings_of(run: AnalyzedRun) -> list[dict[str, Any]]:
    rows = folded(run.findings, run.meta["ranks"]) if is_distributed(run) else records(run.findings)
    rows = imported_ranks.folded(run.findings) if has_imported_ranks(run) else rows
    return [{**row, "place": place(row), "cost": describe_cost(row)} for row in rows]


def findings(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [{**row, "place": place(row), "cost": describe_cost(row)} for row in records(table)]
