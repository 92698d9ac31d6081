"""Horizontal bars with intervals, and the measures that they can show."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from workbench import units
from workbench.errors import unknown_name
from workbench.views.click_targets import click_target
from workbench.views.figures import style
from workbench.views.sheets.columns import Row, result_of

Rows = Sequence[tuple[str, Mapping[str, Row]]]
"""The rows of a chart. Each has a title, and its measurements by backend."""


@dataclass(frozen=True)
class Measure:
    column: str
    title: str
    show: Callable[[float], str]
    scale: Callable[[float], tuple[str, float]]


MEASURES = {
    "ratio": Measure(
        "ratio", "time relative to {baseline}, with 95% interval", "{:.2f}".format, lambda _: ("", 1)
    ),
    "time": Measure("time_us", "{unit} per step", units.duration, style.time_scale),
    "throughput": Measure("items_per_s", "items per second", units.rate, lambda _: ("", 1)),
    "memory": Measure("peak_bytes", "peak memory in {unit}", units.size, style.size_scale),
    "compile": Measure("compile_s", "compile time in seconds", units.seconds, lambda _: ("", 1)),
}


def require(kind: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise unknown_name(kind, name, known)


def span_of(row: Row, measure: Measure) -> tuple[float, float, float] | None:
    """Returns (value, low, high). The interval of a time is the interval of its ratio, scaled to the time."""
    value = row[measure.column]
    if value is None or (measure.column == "time_us" and row["status"] != "ok"):
        return None
    if measure.column == "items_per_s" and row["ratio"]:
        return value, value * row["ratio"] / row["ratio_high"], value * row["ratio"] / row["ratio_low"]
    if measure.column in ("ratio", "time_us") and row["ratio"]:
        return value, value * row["ratio_low"] / row["ratio"], value * row["ratio_high"] / row["ratio"]
    return value, value, value


def grouped_bars(
    rows: Rows,
    ticks: Sequence[str],
    labels: Sequence[str],
    colours: Mapping[str, str],
    measure: Measure,
    baseline: str,
    *,
    has_legend: bool = True,
) -> go.Figure:
    groups = [[label for label in labels if label in cells] for _, cells in rows]
    most = max(map(len, groups))
    placed = [
        (index + 0.8 * (position + 0.5 - len(group) / 2) / most, cells[label], span_of(cells[label], measure))
        for index, ((_, cells), group) in enumerate(zip(rows, groups, strict=True))
        for position, label in enumerate(group)
    ]
    is_ratio = measure.column == "ratio"
    longest = max((span[2] for *_, span in placed if span), default=0) or 1
    unit, scale = measure.scale(longest)
    traces = []
    for label in labels:
        drawn = [(y, row, span) for y, row, span in placed if span and row["backend"] == label]
        bars = go.Bar(
            name=style.escape(label),
            orientation="h",
            x=[span[0] / scale for *_, span in drawn],
            y=[y for y, *_ in drawn],
            width=0.72 / most,
            marker_color=colours[label],
            error_x={**error_bars([span for *_, span in drawn], scale), "color": "#a9aeb5"},
            customdata=[click_target(row, folded=True) for _, row, _ in drawn],
            hovertext=[hover_text(row) for _, row, _ in drawn],
            hoverinfo="text",
        )
        traces.append(bars)
    line = {"color": style.INK, "dash": "dash", "width": 1.2}
    at_one = {"type": "line", "x0": 1, "x1": 1, "y0": 0, "y1": 1, "yref": "paper", "line": line}
    end = 1.14 * max(longest / scale, 1 if is_ratio else 0)
    title = measure.title.format(unit=unit, baseline=baseline)
    return style.figure_of(
        traces,
        height=(120 if has_legend else 76) + len(rows) * max(26, 15 * most + 6),
        margin={"l": 8, "r": 16, "t": 52 if has_legend else 8, "b": 48},
        barmode="overlay",
        hovermode="y",
        showlegend=has_legend,
        legend=style.LEGEND_ABOVE,
        annotations=[_label(y, row, span, measure, scale, has_legend) for y, row, span in placed],
        shapes=[at_one] if is_ratio else [],
        xaxis=style.value_axis(title, range=[0, end], fixedrange=True),
        yaxis=style.row_axis(ticks),
    )


def _label(y: float, row: Row, span: Any, measure: Measure, scale: float, is_named: bool) -> dict[str, Any]:
    """The text beside a bar, which is its value. If there is no bar, the text says why."""
    label = {"y": y, "xanchor": "left", "showarrow": False, "font": {"size": 11}}
    if span is not None:
        wrong = f" ({row['status']})" if row["status"] != "ok" else ""
        # A label that would cross the dashed line at 1 is moved past it.
        end = 1 if measure.column == "ratio" and 0.88 < span[2] < 1 else span[2] / scale
        return {**label, "x": end, "xshift": 2, "text": measure.show(span[0]) + wrong}
    why = "not measured" if row["status"] == "ok" and measure.column != "ratio" else result_of(row)
    reason = {"hovertext": style.escape(row["error"], 160)} if row["error"] else {}
    return {**label, "x": 0, "text": style.escape(f"{row['backend']}: {why}" if is_named else why), **reason}


def hover_text(row: Row) -> str:
    lines = [f"{style.escape(row['backend'])}: {row['verdict'] or row['status']}"]
    if row["time_us"] is not None:
        lines.append(f"{units.duration(row['time_us'])} per step")
    if row["ratio"] is not None:
        lines.append(f"ratio {units.ratio(row['ratio'], row['ratio_low'], row['ratio_high'])}")
    return "<br>".join(lines)


def error_bars(spans: Sequence[tuple[float, float, float]], scale: float = 1) -> dict[str, Any]:
    return {
        "array": [(high - value) / scale for value, _, high in spans],
        "arrayminus": [(value - low) / scale for value, low, _ in spans],
        "visible": any(low != high for _, low, high in spans),
        "thickness": 1.6,
        "width": 2,
    }
