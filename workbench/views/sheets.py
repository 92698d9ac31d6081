"""A run's tables as text, ready to read. The notebook, the report and the terminal all show these."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from workbench import units
from workbench.analysis.ranks import folded
from workbench.analysis.totals import weighted_timings
from workbench.record.run import Run, is_distributed, is_profiled
from workbench.record.schema import records

if TYPE_CHECKING:
    import pandas as pd

Row = Mapping[str, Any]
_MOST_RANKS_IN_FULL = 4
_STEP_TITLES = {"step": "Step", "graphs": "Unsplit graphs", "parts": "Step"}


@dataclass(frozen=True)
class Column:
    title: str
    text: Callable[[Row], str]
    numeric: bool = True


@dataclass(frozen=True)
class Sheet:
    columns: list[Column]
    rows: list[list[str]]

    @classmethod
    def of(cls, columns: list[Column], rows: list[dict[str, Any]]) -> Sheet:
        """Leaves out the columns that would hold nothing."""
        kept = [
            column for column in columns if any(column.text(row) not in ("", units.MISSING) for row in rows)
        ]
        return cls(kept, [[column.text(row) for column in kept] for row in rows])


def words(title: str, name: str) -> Column:
    return Column(title, lambda row: row[name] or "", numeric=False)


def count(title: str, name: str) -> Column:
    return Column(title, lambda row: units.MISSING if row[name] is None else f"{row[name]:,}")


def result_of(row: Row) -> str:
    return str(row["verdict"] or ("no baseline" if row["status"] == "ok" else row["status"]))


def place(row: Row) -> str:
    """A source line, short enough for a table: the last two parts of the file's path."""
    return f"{PurePath(*PurePath(row['file']).parts[-2:])}:{row['line']}" if row["file"] else ""


_RATIO = Column("Ratio (95%)", lambda row: units.ratio(row["ratio"], row["ratio_low"], row["ratio_high"]))
_RESULT = Column("Verdict", result_of, numeric=False)
_COMPILE = Column("Compile", lambda row: units.seconds(row["compile_s"]))
PLACE = Column("Source", place, numeric=False)


def context(run: Run) -> list[str]:
    """What was measured and where, in two lines."""
    if is_distributed(run):
        step, details = context(run.rank())
        return [step, f"{units.counted(len(run.meta['ranks']), 'rank')}. Details are of r{details[1:]}"]
    meta, subgraphs = run.meta, run.subgraphs
    if "imported" in meta:
        machine = meta["device"] + (f" ({meta['device_name']})" if meta["device_name"] else "")
        ranks = ", ".join(map(str, meta.get("ranks", ())))
        world = f"; rank {units.shortened(ranks, 60)} of {meta['world_size']}" if meta["world_size"] else ""
        return [f"Imported {meta['imported']}; {machine}{world}."]
    if "estimated" in meta:
        return [
            f"Step: {meta['step']}.",
            f"Estimated for {meta['device']}; torch {meta['versions']['torch']}.",
        ]
    counts = [
        units.counted(len(run.graphs), "graph"),
        units.counted(len(run.breaks), "graph break"),
        f"{units.counted(len(subgraphs), 'subgraph')} ({subgraphs['fingerprint'].nunique()} distinct)",
    ]
    machine = f"{meta['device']} ({meta['device_name']}, {units.counted(meta['threads'], 'thread')})"
    whose = f"Rank {meta['rank_id']} of {meta['world_size']}: " if "rank_id" in meta else ""
    return [
        f"Step: {meta['step']}.",
        f"{whose}{', '.join(counts)}; {machine}; torch {meta['versions']['torch']}.",
    ]


def _prediction(row: Row) -> str:
    error = row["prediction_error"]
    return "" if error is None else f"{units.size(row['predicted_peak_bytes'])} ({error:+.1%})"


def totals(run: Run) -> Sheet:
    run = run if len(run.meta.get("ranks", ())) <= _MOST_RANKS_IN_FULL else run.rank()
    rows = records(run.totals) if is_profiled(run) else []
    columns = [
        *[count("Rank", "rank_id")] * is_distributed(run),
        words("Backend", "backend"),
        Column(
            _STEP_TITLES[rows[0]["basis"]] if rows else "Step", lambda row: units.duration(row["step_us"])
        ),
        _RATIO,
        _RESULT,
        Column("Sum of parts", lambda row: units.duration(row["parts_us"])),
        Column("Peak memory", lambda row: units.size(row["peak_bytes"])),
        Column("Predicted", _prediction),
        _COMPILE,
        Column("Items/s", lambda row: units.rate(row["items_per_s"])),
    ]
    return Sheet.of(columns, rows)


def distinct_timings(run: Run) -> list[dict[str, Any]]:
    """The timings with equal subgraphs folded into one row, whose `calls` are those of them all."""
    rows = records(weighted_timings(run.timings, run.subgraphs))
    calls: Counter[tuple[str, str, str]] = Counter()
    for row in rows:
        calls[row["measured_as"], row["backend"], row["phase"]] += row["calls"]
    copies = Counter(run.subgraphs["measured_as"])
    standing = [row for row in rows if row["subgraph"] == row["measured_as"]]
    for row in standing:
        row["calls"] = calls[row["subgraph"], row["backend"], row["phase"]]
        row["title"] = f"{row['subgraph']} {row['label']}" + (
            f" ×{n}" if (n := copies[row["subgraph"]]) > 1 else ""
        )
    return standing


def timings(run: Run) -> Sheet:
    order = {subgraph: position for position, subgraph in enumerate(run.subgraphs["subgraph"])}
    rows = sorted(distinct_timings(run), key=lambda row: (order[row["subgraph"]], row["phase"] != "forward"))
    for row, previous in zip(rows, [None, *rows], strict=False):
        row["first"] = previous is None or previous["subgraph"] != row["subgraph"]
    columns = [
        Column("Subgraph", lambda row: row["title"] if row["first"] else "", numeric=False),
        words("Phase", "phase"),
        words("Backend", "backend"),
        Column("One call", lambda row: units.duration(row["median_us"])),
        _RATIO,
        _RESULT,
        Column("Memory added", lambda row: units.size(row["peak_bytes"])),
        _COMPILE,
        words("Why", "error"),
    ]
    return Sheet.of(columns, rows)


def contrasts(run: Run) -> Sheet:
    questions = {"split": "pieces in turn", "checkpoint": "with checkpoints", "mix": "the best mix"}
    columns = [
        Column("What", lambda row: questions[row["kind"]], numeric=False),
        words("Against", "against"),
        words("Graph", "graph"),
        words("Backend", "backend"),
        words("Phase", "phase"),
        Column("Time", lambda row: units.duration(row["median_us"])),
        _RATIO,
        Column(
            "Verdict", lambda row: row["verdict"] or ("" if row["status"] == "ok" else row["status"]), False
        ),
        Column("Memory", lambda row: units.size(row["peak_bytes"])),
        Column("Memory against", lambda row: units.size(row["against_peak_bytes"])),
        words("Why", "error"),
    ]
    return Sheet.of(columns, records(run.contrasts))


def graphs(run: Run) -> Sheet:
    columns = [words("Graph", "graph"), words("Function", "function"), PLACE]
    return Sheet.of([*columns, count("Calls", "calls"), count("Nodes", "nodes")], records(run.graphs))


def subgraphs(run: Run) -> Sheet:
    columns = [
        words("Subgraph", "subgraph"),
        words("Label", "label"),
        words("Why it is a piece", "reason"),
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


def findings_of(run: Run) -> list[dict[str, Any]]:
    rows = folded(run.findings, run.meta["ranks"]) if is_distributed(run) else records(run.findings)
    return [{**row, "place": place(row)} for row in rows]


def findings(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [{**row, "place": place(row)} for row in records(table)]
