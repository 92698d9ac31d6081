"""Charts that compare the variants of a benchmark at one size, or the candidates of a tuned run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.results import VariantResults
from workbench.views.figures import style
from workbench.views.figures.axes import Axis
from workbench.views.figures.bars import MEASURES, error_bars, grouped_bars
from workbench.views.sheets.columns import Row, result_of

NOT_MEASURED = "No variant has this measurement."
_BY_POSITION = ("#8a8f98", "#3d94d0", "#e69f00", "#aa4499", "#228833", "#cc6677", "#6a5acd", "#997700")
_ROLES: dict[str, dict[str, Any]] = {
    "dropped": {"color": "#6f757d", "symbol": "circle-open", "size": 9},
    "candidate": {"color": "#6f757d", "symbol": "circle", "size": 9},
    "wrong": {"color": style.BAD, "symbol": "x", "size": 9},
    "baseline": {"color": "#b5a800", "symbol": "square", "size": 11},
    "default": {"color": "#3d94d0", "symbol": "diamond", "size": 12},
    "winner": {"color": style.GOOD, "symbol": "star", "size": 17},
}


def variant_colours(results: VariantResults) -> dict[str, str]:
    """The baseline is grey. Candidates are too many to tell apart, so theirs say what became of them."""
    if not results.tune:
        return dict(zip(results.labels, itertools.cycle(_BY_POSITION)))
    return {label: _ROLES[_role(results, label)]["color"] for label in results.labels}


def _role(results: VariantResults, label: str) -> str:
    row = results.totals.get(label)
    if label == results.tune["winner"]:
        return "winner"
    if row and row["status"] == "mismatch":
        return "wrong"
    if label == results.baseline:
        return "baseline"
    if label == results.tune["default"]:
        return "default"
    return "dropped" if row and row["dropped"] else "candidate"


def variant_bars(run: AnalyzedRun, measure: str) -> go.Figure:
    """A bar for each variant. Of a sweep, it shows the point that `totals` holds."""
    results, shown = VariantResults.of(run), MEASURES[measure]
    if results.tune and measure in ("time", "throughput"):
        return style.empty("Candidates are timed in different rounds, so only their ratios can be compared.")
    rows = [{**row, "time_us": row["step_us"]} for row in results.totals.values()]
    if not any(row[shown.column] for row in rows):
        return style.empty(NOT_MEASURED)
    labels = list(results.totals)
    figure = grouped_bars(
        [(row["backend"], {row["backend"]: row}) for row in rows],
        [style.escape(label, 60) for label in labels],
        labels,
        variant_colours(results),
        shown,
        style.escape(results.called(results.baseline), 40),
        has_legend=False,
    )
    # A variant has no line of source, so there is nothing for a click to select.
    return figure.update_traces(customdata=None)


def candidates(run: AnalyzedRun) -> go.Figure:
    """A tuned run's candidates by time and peak memory, with the winner and the memory limit marked."""
    if "tune" not in run.meta:
        return style.empty("This run has no candidates. They come from wb.tune.")
    results = VariantResults.of(run)
    rows = [row for row in results.totals.values() if row["ratio"] is not None and row["peak_bytes"]]
    if not rows:
        return style.empty("No candidate has both a time and a peak.")
    limits = [limit] if (limit := results.tune["memory_limit"]) else []
    peaks = [row["peak_bytes"] for row in rows] + limits
    unit, scale = style.size_scale(max(peaks))
    x_axis = Axis.around([peak / scale for peak in peaks], from_zero=True)
    y_axis = Axis.around([1, *(row[end] for row in rows for end in ("ratio_low", "ratio_high"))])
    traces = [_guide([x_axis.at(0), x_axis.at(1)], [1, 1], style.INK, "dot")]
    for limit in limits:
        ends = [y_axis.at(0), y_axis.at(1)]
        traces.append(_guide([limit / scale] * 2, ends, style.BAD, "dash", f"limit: {units.size(limit)}"))
    for role in _ROLES:
        if own := [row for row in rows if _role(results, row["backend"]) == role]:
            traces.append(_markers(own, role, scale))
    title = f"peak memory in {unit}"
    if left_out := len(results.totals) - len(rows):
        title += f"<br>not drawn, for lack of a time or a peak: {units.counted(left_out, 'candidate')}"
    return style.figure_of(
        traces,
        height=420,
        hovermode="closest",
        showlegend=True,
        legend={**style.LEGEND_ABOVE, "traceorder": "reversed"},
        xaxis=x_axis.layout(title),
        yaxis=y_axis.layout("time relative to the code as it stands"),
    )


def _guide(x: list[float], y: list[float], colour: str, dash: str, name: str | None = None) -> go.Scatter:
    line = {"color": colour, "dash": dash, "width": 1.3}
    return go.Scatter(x=x, y=y, mode="lines", line=line, name=name, showlegend=bool(name), hoverinfo="skip")


def _markers(rows: Sequence[Row], role: str, scale: float) -> go.Scatter:
    label = style.escape(rows[0]["backend"], 50)
    names = {"winner": f"winner: {label}", "baseline": label, "default": label, "wrong": "wrong results"}
    spans = [(row["ratio"], row["ratio_low"], row["ratio_high"]) for row in rows]
    return go.Scatter(
        x=[row["peak_bytes"] / scale for row in rows],
        y=[row["ratio"] for row in rows],
        name=names.get(role, role),
        mode="markers",
        marker=_ROLES[role],
        error_y={**error_bars(spans), "color": _ROLES[role]["color"], "thickness": 1.1},
        hovertext=[*map(_hover, rows)],
        hoverinfo="text",
    )


def _hover(row: Row) -> str:
    lines = [
        f"{row['backend']}: {result_of(row)}",
        f"ratio {units.ratio(row['ratio'], row['ratio_low'], row['ratio_high'])}",
        f"peak {units.size(row['peak_bytes'])}",
        row["precision"] and f"{row['precision']}, relative error {units.error(row['relative_error'])}",
        row["dropped"] and f"dropped: {row['dropped']}",
    ]
    return "<br>".join(style.escape(line, 100) for line in lines if line)
