"""Bar charts that compare backends, across the subgraphs of one run or across several runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import time_column
from workbench.record.run import has_variants
from workbench.record.schema import records
from workbench.views import sheets
from workbench.views.figures import style
from workbench.views.figures.bars import MEASURES, Rows, grouped_bars, require
from workbench.views.figures.variants import variant_bars
from workbench.views.sheets.columns import Row

if TYPE_CHECKING:
    from workbench.analysis.comparison import ComparisonTable

_LONGEST_LABEL = 44
_PHASES = ("forward", "backward")
_WHOLE_TITLES = {"step": "whole step", "graphs": "unsplit graphs", "parts": "sum of parts (estimate)"}


def backends(
    run: AnalyzedRun, measure: str = "ratio", *, phase: str | None = None, pieces: int = 24
) -> go.Figure:
    """The whole step and the costliest subgraphs under each backend. `pieces` limits the subgraph rows.

    `measure` is `ratio` (time relative to the baseline, with 95% intervals), `time`, `memory` or `compile`.
    """
    run = run.rank()
    require("measure", measure, [name for name in MEASURES if name != "throughput"])
    require("phase", phase or "forward", _PHASES)
    if has_variants(run):
        return (
            style.empty("A variant is timed only as a whole step.") if phase else variant_bars(run, measure)
        )
    labels: list[str] = run.meta["backends"]
    rows, left_out = _subgraph_rows(run, phase, pieces)
    shown = labels[1:] if measure == "ratio" else labels
    if not (shown and rows):
        needs = "two backends" if measure == "ratio" else "a backend"
        return style.empty(f"No {phase} pass was measured." if phase else f"This needs a graph and {needs}.")
    baseline = style.escape(labels[0])
    ticks = [style.escape(title) for title, _ in rows]
    if measure == "ratio":
        times = (units.duration(row[labels[0]]["time_us"]) for _, row in rows)
        ticks = [f"{tick} · {time}" for tick, time in zip(ticks, times, strict=True)]
    if phase is None:
        ticks[0] = f"<b>{ticks[0]}</b>"
    figure = grouped_bars(rows, ticks, shown, style.colours(labels), MEASURES[measure], baseline)
    if left_out:
        figure.layout.xaxis.title.text += f"<br>{left_out} cheaper rows are left out"
    if measure == "ratio":
        above = {"y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
        figure.add_annotation(x=1, text=f"← faster · {baseline} · slower →", **above)
    return figure


def comparison(compared: ComparisonTable, measure: str = "time") -> go.Figure:
    """Compares runs, by backend. `measure` is `time`, `throughput`, `memory`, `compile` or `ratio`."""
    require("measure", measure, list(MEASURES))
    rows: dict[str, dict[str, Row]] = {label: {} for label in compared.labels}
    for row in records(compared.table):
        rows[row["run"]][row["backend"]] = row
    if compared.table[MEASURES[measure].column].isna().all():
        hint = " Profile with items_per_step." if measure == "throughput" else ""
        return style.empty(f"None of these runs has this measurement.{hint}")
    labels = compared.table["backend"].unique().tolist()
    ticks = [style.escape(label, 60) for label in rows]
    colours = style.colours(labels)
    return grouped_bars(list(rows.items()), ticks, labels, colours, MEASURES[measure], "the baseline")


def _subgraph_rows(run: AnalyzedRun, phase: str | None, most: int) -> tuple[Rows, int]:
    """Returns the chart's rows, and the number of cheaper rows that were left out."""
    totals = records(run.totals)
    if not totals or run.graphs.empty:
        return [], 0
    whole = {row["backend"]: {**row, "time_us": row[time_column(row)]} for row in totals}
    subgraphs: dict[tuple[str, str], dict[str, Row]] = {}
    for row in sheets.run.distinct_timings(run):
        if phase in (None, row["phase"]):
            time_us = row["median_us"] and row["median_us"] * row["calls"]
            subgraphs.setdefault((row["title"], row["phase"]), {})[row["backend"]] = {
                **row,
                "time_us": time_us,
            }
    # Rows are sorted by the baseline's time, or by the next backend's if the baseline has none.
    ranked = sorted(
        subgraphs, key=lambda key: -next(filter(None, (r["time_us"] for r in subgraphs[key].values())), 0)
    )
    rows: Rows = [
        (f"{units.shortened(title, _LONGEST_LABEL)}, {name}", subgraphs[title, name])
        for title, name in ranked[:most]
    ]
    left_out = len(ranked) - len(rows)
    if phase is None:
        rows = [(_WHOLE_TITLES[totals[0]["basis"]], whole), *rows]
    return rows, left_out
