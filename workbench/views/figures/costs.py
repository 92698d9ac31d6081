"""Bar charts that compare backends, across the subgraphs of one run or across several runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import time_column
from workbench.errors import unknown_name
from workbench.record.schema import records
from workbench.views import sheets
from workbench.views.click_targets import click_target
from workbench.views.figures import style
from workbench.views.sheets.columns import Row, result_of

if TYPE_CHECKING:
    from workbench.analysis.comparison import ComparisonTable

Rows = Sequence[tuple[str, Mapping[str, Row]]]
"""The rows of a chart. Each has a title, and its measurements by backend."""
_LONGEST_LABEL = 44
_PHASES = ("forward", "backward")
_WHOLE_TITLES = {"step": "whole step", "graphs": "unsplit graphs", "parts": "sum of parts (estimate)"}


@dataclass(frozen=True)
class _Measure:
    column: str
    title: str
    show: Callable[[float], str]
    scale: Callable[[float], tuple[str, float]]


_MEASURES = {
    "ratio": _Measure(
        "ratio", "time relative to {baseline}, with 95% interval", "{:.2f}".format, lambda _: ("", 1)
    ),
    "time": _Measure("time_us", "{unit} per step", units.duration, style.time_scale),
    "throughput": _Measure("items_per_s", "items per second", units.rate, lambda _: ("", 1)),
    "memory": _Measure("peak_bytes", "peak memory in {unit}", units.size, style.size_scale),
    "compile": _Measure("compile_s", "compile time in seconds", units.seconds, lambda _: ("", 1)),
}


def backends(
    run: AnalyzedRun, measure: str = "ratio", *, phase: str | None = None, pieces: int = 24
) -> go.Figure:
    """The whole step and the costliest subgraphs under each backend. `pieces` limits the subgraph rows.

    `measure` is `ratio` (time relative to the baseline, with 95% intervals), `time`, `memory` or `compile`.
    """
    run = run.rank()
    _require("measure", measure, [name for name in _MEASURES if name != "throughput"])
    _require("phase", phase or "forward", _PHASES)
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
    figure = _grouped_bars(rows, ticks, shown, style.colours(labels), _MEASURES[measure], baseline)
    if left_out:
        figure.layout.xaxis.title.text += f"<br>{left_out} cheaper rows are left out"
    if measure == "ratio":
        above = {"y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
        figure.add_annotation(x=1, text=f"← faster · {baseline} · slower →", **above)
    return figure


def comparison(compared: ComparisonTable, measure: str = "time") -> go.Figure:
    """Compares runs, by backend. `measure` is `time`, `throughput`, `memory`, `compile` or `ratio`."""
    _require("measure", measure, list(_MEASURES))
    rows: dict[str, dict[str, Row]] = {label: {} for label in compared.labels}
    for row in records(compared.table):
        rows[row["run"]][row["backend"]] = row
    if compared.table[_MEASURES[measure].column].isna().all():
        hint = " Profile with items_per_step." if measure == "throughput" else ""
        return style.empty(f"None of these runs has this measurement.{hint}")
    labels = compared.table["backend"].unique().tolist()
    ticks = [style.escape(label, 60) for label in rows]
    colours = style.colours(labels)
    return _grouped_bars(list(rows.items()), ticks, labels, colours, _MEASURES[measure], "the baseline")


def _require(kind: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise unknown_name(kind, name, known)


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


def _span(row: Row, measure: _Measure) -> tuple[float, float, float] | None:
    """Returns (value, low, high). The interval of a time is the interval of its ratio, scaled to the time."""
    value = row[measure.column]
    if value is None or (measure.column == "time_us" and row["status"] != "ok"):
        return None
    if measure.column in ("ratio", "time_us") and row["ratio"]:
        return value, value * row["ratio_low"] / row["ratio"], value * row["ratio_high"] / row["ratio"]
    return value, value, value


def _grouped_bars(
    rows: Rows,
    ticks: Sequence[str],
    labels: Sequence[str],
    colours: Mapping[str, str],
    measure: _Measure,
    baseline: str,
) -> go.Figure:
    groups = [[label for label in labels if label in cells] for _, cells in rows]
    most = max(map(len, groups))
    placed = [
        (index + 0.8 * (position + 0.5 - len(group) / 2) / most, cells[label], _span(cells[label], measure))
        for index, ((_, cells), group) in enumerate(zip(rows, groups, strict=True))
        for position, label in enumerate(group)
    ]
    is_ratio = measure.column == "ratio"
    longest = max((span[2] for *_, span in placed if span), default=0) or 1
    unit, scale = measure.scale(longest)
    traces = []
    for label in labels:
        drawn = [(y, row, span) for y, row, span in placed if span and row["backend"] == label]
        error_bars = {
            "array": [(high - value) / scale for *_, (value, _, high) in drawn],
            "arrayminus": [(value - low) / scale for *_, (value, low, _) in drawn],
            "visible": any(low != high for *_, (_, low, high) in drawn),
        }
        bars = go.Bar(
            name=style.escape(label),
            orientation="h",
            x=[span[0] / scale for *_, span in drawn],
            y=[y for y, *_ in drawn],
            width=0.72 / most,
            marker_color=colours[label],
            error_x={**error_bars, "color": "#a9aeb5", "thickness": 1.6, "width": 2},
            customdata=[click_target(row, folded=True) for _, row, _ in drawn],
            hovertext=[_hover(row) for _, row, _ in drawn],
            hoverinfo="text",
        )
        traces.append(bars)
    line = {"color": style.INK, "dash": "dash", "width": 1.2}
    at_one = {"type": "line", "x0": 1, "x1": 1, "y0": 0, "y1": 1, "yref": "paper", "line": line}
    end = 1.14 * max(longest / scale, 1 if is_ratio else 0)
    title = measure.title.format(unit=unit, baseline=baseline)
    return style.figure_of(
        traces,
        height=120 + len(rows) * max(26, 15 * most + 6),
        margin={"l": 8, "r": 16, "t": 52, "b": 48},
        barmode="overlay",
        hovermode="y",
        showlegend=True,
        legend=style.LEGEND_ABOVE,
        annotations=[_label(y, row, span, measure, scale) for y, row, span in placed],
        shapes=[at_one] if is_ratio else [],
        xaxis=style.value_axis(title, range=[0, end], fixedrange=True),
        yaxis=style.row_axis(ticks),
    )


def _label(y: float, row: Row, span: Any, measure: _Measure, scale: float) -> dict[str, Any]:
    """The text beside a bar, which is its value. If there is no bar, the text says why."""
    label = {"y": y, "xanchor": "left", "showarrow": False, "font": {"size": 11}}
    if span is not None:
        wrong = f" ({row['status']})" if row["status"] != "ok" else ""
        # A label that would cross the dashed line at 1 is moved past it.
        end = 1 if measure.column == "ratio" and 0.88 < span[2] < 1 else span[2] / scale
        return {**label, "x": end, "xshift": 2, "text": measure.show(span[0]) + wrong}
    why = "not measured" if row["status"] == "ok" and measure.column != "ratio" else result_of(row)
    reason = {"hovertext": style.escape(row["error"], 160)} if row["error"] else {}
    return {**label, "x": 0, "text": style.escape(f"{row['backend']}: {why}"), **reason}


def _hover(row: Row) -> str:
    lines = [f"{style.escape(row['backend'])}: {row['verdict'] or row['status']}"]
    if row["time_us"] is not None:
        lines.append(f"{units.duration(row['time_us'])} per step")
    if row["ratio"] is not None:
        lines.append(f"ratio {units.ratio(row['ratio'], row['ratio_low'], row['ratio_high'])}")
    return "<br>".join(lines)
