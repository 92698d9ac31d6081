"""The chart of a sweep: one measure of each variant against a swept name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.regions import point_name, written
from workbench.analysis.variants.results import Point, VariantResults
from workbench.errors import OptionError, unknown_name
from workbench.views.figures import style
from workbench.views.figures.axes import Axis
from workbench.views.figures.bars import MEASURES, Measure, error_bars, hover_text, require, span_of
from workbench.views.figures.variants import NOT_MEASURED, variant_colours

_MARKS = {"oom": ("out of memory", "x"), "mismatch": ("wrong results", "triangle-up")}
_MARKS |= dict.fromkeys(("failed", "unavailable"), ("failed", "triangle-down"))
_ROOM_FOR_A_MARK, _MOST_TICKS = 0.06, 12
_Span = tuple[float, float, float]


def sweep(
    run: AnalyzedRun, measure: str = "time", *, x: str | None = None, at: Mapping[str, Any] | None = None
) -> go.Figure:
    """Each variant against the swept name `x`, with 95% intervals. A point that didn't run is marked on top.

    `measure` is `time`, `ratio`, `throughput`, `memory` or `compile`. `at` gives the values of the other
    swept names, which by default are those of ``meta["benchmark"]["point"]``.
    """
    require("measure", measure, list(MEASURES))
    if not run.meta.get("benchmark", {}).get("sweep"):
        return style.empty("This run has no sweep. Pass sweep= to wb.benchmark.")
    results = VariantResults.of(run)
    if not results.points:
        return style.empty("No point of the sweep has been measured.")
    require("swept name", x := main_name(results) if x is None else x, results.names)
    return sweep_chart(results, measure, x, _fixed_values(results, x, at or {}))


def main_name(results: VariantResults) -> str:
    """The name to draw along the x axis: of those whose values are numbers, the one with the most."""
    counts = {name: len(results.values_of(name)) for name in results.names}
    return max(counts, key=lambda name: (counts[name] > 1, results.is_numeric(name), counts[name]))


def default_values(results: VariantResults, x: str) -> dict[str, Any]:
    point = results.benchmark["point"] or results.points[-1].values
    return {name: point[name] for name in results.names if name != x}


def _fixed_values(results: VariantResults, x: str, at: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(at, Mapping):
        raise OptionError(f"at must map swept names to values, not be {type(at).__name__}.")
    for name, value in at.items():
        require("swept name", name, results.names)
        if name == x:
            raise OptionError(f"{name} is on the x axis, so at can't fix it. Name another one as x.")
        if value not in (known := results.values_of(name)):
            raise unknown_name(f"value of {name}", value, map(str, known))
    return {**default_values(results, x), **at}


def sweep_chart(results: VariantResults, measure: str, x: str, fixed: Mapping[str, Any]) -> go.Figure:
    shown, values = MEASURES[measure], results.values_of(x)
    points = [point for point in results.points if all(point.values[n] == fixed[n] for n in fixed)]
    points.sort(key=lambda point: values.index(point.values[x]))
    spans = {label: [_span(point, label, shown) for point in points] for label in results.labels}
    marks = _marks(results, points)
    ends = [end for own in spans.values() for span in own if span for end in span[1:]]
    if not (any(ends) or marks):
        return style.empty(NOT_MEASURED)
    unit, scale = shown.scale(max(ends, default=0))
    y_axis = Axis.around([end / scale for end in ends] or [1], from_zero=measure != "ratio")
    places = values if results.is_numeric(x) else list(range(len(values)))
    xs = [places[values.index(point.values[x])] for point in points]
    colours, traces = variant_colours(results), []
    for position, (label, own) in enumerate(spans.items()):
        # Categories have no order to draw a line through, so their markers stand side by side.
        shift = 0 if results.is_numeric(x) else 0.4 * ((position + 0.5) / len(spans) - 0.5)
        look = {"mode": "lines+markers" if results.is_numeric(x) else "markers", "x": [n + shift for n in xs]}
        if any(own):
            traces.append(_curve(label, points, own, scale, colours[label]).update(look))
    for level, ((label, status), indices) in enumerate(marks.items(), 1):
        where = {"x": [xs[n] for n in indices], "y": [y_axis.at(1 + level * _ROOM_FOR_A_MARK)] * len(indices)}
        traces.append(_mark(label, status, [points[n] for n in indices], colours[label]).update(where))
    # The marks lie above the last tick, so that none is read as a value.
    room = _ROOM_FOR_A_MARK * (len(marks) + 0.6) * (y_axis.high - y_axis.low) if marks else 0
    extent = {"range": [y_axis.low, y_axis.high + room], "visible": bool(ends)}
    return style.figure_of(
        traces,
        height=400,
        hovermode="closest",
        showlegend=True,
        legend=style.LEGEND_ABOVE,
        xaxis=_x_axis(results, x, places, fixed),
        yaxis={**y_axis.layout(_title(results, measure, unit)), **extent},
    )


def _span(point: Point, label: str, measure: Measure) -> _Span | None:
    row = point.rows.get(label)
    return span_of({**row, "time_us": row["step_us"]}, measure) if row and row["status"] == "ok" else None


def _marks(results: VariantResults, points: Sequence[Point]) -> dict[tuple[str, str], list[int]]:
    marks: dict[tuple[str, str], list[int]] = {}
    for label in results.labels:
        for index, point in enumerate(points):
            if (row := point.rows.get(label)) and row["status"] in _MARKS:
                marks.setdefault((label, row["status"]), []).append(index)
    return marks


def _curve(
    label: str, points: Sequence[Point], spans: Sequence[_Span | None], scale: float, colour: str
) -> go.Scatter:
    return go.Scatter(
        name=style.escape(label, 50),
        y=[span and span[0] / scale for span in spans],
        line={"color": colour, "width": 2},
        marker={"color": colour, "size": 7},
        error_y={**error_bars([span or (0, 0, 0) for span in spans], scale), "color": colour},
        hovertext=[_hover(point, label) if span else "" for point, span in zip(points, spans, strict=True)],
        hoverinfo="text",
    )


def _hover(point: Point, label: str) -> str:
    row = point.rows[label]
    lines = [style.escape(point_name(point.values)), hover_text({**row, "time_us": row["step_us"]})]
    if row["items_per_s"] is not None:
        lines.append(f"{units.rate(row['items_per_s'])} per second")
    if row["peak_bytes"] is not None:
        lines.append(f"peak {units.size(row['peak_bytes'])}")
    return "<br>".join(lines)


def _mark(label: str, status: str, points: Sequence[Point], colour: str) -> go.Scatter:
    words, symbol = _MARKS[status]
    name = f"{style.escape(label, 50)}: {words}"
    return go.Scatter(
        name=name,
        mode="markers",
        marker={"color": colour, "symbol": symbol, "size": 11},
        hovertext=[f"{style.escape(point_name(point.values))}<br>{name}" for point in points],
        hoverinfo="text",
    )


def _x_axis(results: VariantResults, x: str, places: list[Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    title = style.escape(x)
    axis = Axis.around(places) if results.is_numeric(x) else Axis(-0.5, len(places) - 0.5, is_log=False)
    texts = [style.escape(written(value), 24) for value in results.values_of(x)]
    is_crowded = results.is_numeric(x) and len(places) > _MOST_TICKS
    layout = axis.layout(title) if is_crowded else axis.layout_with(title, places, texts)
    layout["title"]["text"] += style.escape(f", at {point_name(fixed)}") if fixed else ""
    return layout


def _title(results: VariantResults, measure: str, unit: str) -> str:
    if measure == "throughput":
        return style.escape(
            f"items per second ({results.items})" if results.items else "items per second", 60
        )
    if measure == "ratio":
        return f"time relative to {style.escape(results.baseline, 30)}"
    return MEASURES[measure].title.format(unit=unit)
