"""Draws a plotly figure as a static SVG image.

Plotly's own export needs a browser, and an untrusted notebook runs no scripts. This module supports only what
the main figures use: horizontal bars with error bars and labels, stacked columns, step lines, stacked
areas, and markers with error bars on linear or log axes.
"""

from __future__ import annotations

import base64
import html
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import plotly.graph_objects as go

from workbench.views.figures.style import GRID, INK, round_ticks

_WIDTH, _CHARACTER_WIDTH, _BOTTOM_MARGIN = 900, 6.3, 56
_POLYGONS = {
    "square": (4, 0.5),
    "diamond": (4, 0),
    "triangle-up": (3, 0),
    "triangle-down": (3, 0.5),
    "star": (10, 0),
}
"""Each symbol's corners, and how far it is turned, as a share of the angle between two of them."""
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def data_uri(figure: go.Figure) -> str:
    svg = "".join(_Drawing(json.loads(figure.to_json())).elements())
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _text(x: float, y: float, label: str, anchor: str = "start") -> str:
    """`label` comes from plotly, so the user's text in it is already escaped and any tags are our own."""
    words = _NOT_XML.sub("\ufffd", re.sub(r"</?b>", "", label).replace("<br>", "; "))
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}">{words}</text>'


def _width(label: str) -> float:
    return _CHARACTER_WIDTH * len(html.unescape(re.sub(r"</?b>", "", label)))


def _line(points: Sequence[tuple[float, float]], stroke: str, fill: str = "none", dash: bool = False) -> str:
    path = " ".join(pixel for pixel, _ in itertools.groupby(f"{x:.0f},{y:.0f}" for x, y in points))
    dash_length = 5 if dash else 0
    return f'<polyline points="{path}" stroke="{stroke}" fill="{fill}" stroke-dasharray="{dash_length}"/>'


def _marker(x: float, y: float, marker: dict[str, Any]) -> str:
    radius, colour, symbol = marker["size"] / 2, marker["color"], marker.get("symbol", "circle")
    if symbol == "x":
        return "".join(
            _line([(x - radius, y - up), (x + radius, y + up)], colour) for up in (radius, -radius)
        )
    corners, turn = _POLYGONS.get(symbol, (0, 0))
    if not corners:
        fill = "none" if symbol.endswith("-open") else colour
        return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" stroke="{colour}" fill="{fill}"/>'
    angles = (2 * math.pi * (n + turn) / corners for n in range(corners + 1))
    radii = itertools.cycle((radius, 0.45 * radius) if symbol == "star" else (1.2 * radius,))
    points = [
        (x + r * math.sin(angle), y - r * math.cos(angle)) for angle, r in zip(angles, radii, strict=False)
    ]
    return _line(points, colour, colour)


class _Drawing:
    def __init__(self, figure: dict[str, Any]) -> None:
        self._traces, self._layout = figure["data"], figure["layout"]
        below: list[float] = []
        for trace in (trace for trace in self._traces if "stackgroup" in trace):
            trace["y"] = below = [
                sum(pair) for pair in zip(trace["y"], below or [0] * len(trace["y"]), strict=True)
            ]
        self._x_range, self._y_range = (
            self._layout[f"{axis}axis"].get("range")
            or [0, room * max(max(t[axis]) for t in self._traces) or 1]
            for axis, room in (("x", 1), ("y", 1.05))
        )
        self._left = 16 + max(map(_width, self._layout["yaxis"].get("ticktext", ["0" * 8])))
        self._has_y_title = "type" in self._layout["yaxis"]
        self._left += 20 if self._has_y_title else 0
        self._legend = list(self._legend_entries()) if self._layout.get("showlegend", True) else []
        self._top = 26 + max((y for _, y, _ in self._legend), default=0)
        self._bottom = self._top + max(self._layout["height"] - 100, 24)

    def _x(self, value: float) -> float:
        low, high = self._x_range
        value = math.log10(value) if self._layout["xaxis"].get("type") == "log" else value
        return float(self._left + (_WIDTH - 16 - self._left) * (value - low) / (high - low))

    def _y(self, value: float) -> float:
        low, high = self._y_range
        value = math.log10(value) if self._layout["yaxis"].get("type") == "log" else value
        return float(self._bottom - (self._bottom - self._top) * (value - low) / (high - low))

    def _legend_entries(self) -> Iterator[tuple[float, float, dict[str, Any]]]:
        x, y = 4.0, 10.0
        for trace in (trace for trace in self._traces if "name" in trace and trace.get("showlegend", True)):
            if x + _width(trace["name"]) > _WIDTH - 20:
                x, y = 4, y + 18
            yield x, y, trace
            x += 30 + _width(trace["name"])

    def elements(self) -> Iterator[str]:
        size = f'width="{_WIDTH}" height="{self._bottom + _BOTTOM_MARGIN:.0f}"'
        font = f'font-family="Arial, sans-serif" font-size="11.5" fill="{INK}"'
        yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
        yield from self._axes()
        bars = [trace for trace in self._traces if trace["type"] == "bar"]
        for trace in bars:
            yield from self._bars(trace) if trace.get("orientation") == "h" else ()
        if columns := [trace for trace in bars if trace.get("orientation") != "h"]:
            yield from self._columns(columns)
        # Each area is filled down to the axis, so the top one is drawn first and the lower ones over it.
        yield from (self._steps(trace) for trace in reversed(self._traces) if "stackgroup" in trace)
        yield from (self._steps(trace) for trace in self._traces if trace.get("mode") == "lines")
        for trace in (trace for trace in self._traces if "markers" in trace.get("mode", "")):
            yield from self._points(trace)
        for shape in self._layout.get("shapes", ()):
            yield _line([(self._x(shape["x0"]), y) for y in (self._top, self._bottom)], INK, dash=True)
        for note in self._layout.get("annotations", ()):
            y = self._top - 8 if note.get("yref") == "paper" else self._y(note["y"])
            yield _text(self._x(note["x"]) + 3, y, note["text"], "start" if "xanchor" in note else "middle")
        for x, y, trace in self._legend:
            colour = (trace.get("marker") or trace["line"])["color"]
            if "markers" in trace.get("mode", ""):
                yield _marker(x + 5, y, {**trace["marker"], "size": 10})
            else:
                yield f'<rect x="{x:.0f}" y="{y - 5:.0f}" width="10" height="10" fill="{colour}"/>'
            yield _text(x + 14, y, trace["name"])
        yield "</svg>"

    def _axes(self) -> Iterator[str]:
        axis = self._layout["xaxis"]
        ticks = axis.get("tickvals") or round_ticks(*self._x_range)
        for tick, label in zip(ticks, axis.get("ticktext") or [f"{tick:,g}" for tick in ticks], strict=True):
            if axis.get("showgrid") or "tickvals" not in axis:
                yield _line([(self._x(tick), y) for y in (self._top, self._bottom)], GRID)
            yield _text(self._x(tick), self._bottom + 12, label, "middle")
        yield _text(
            (self._left + _WIDTH) / 2, self._bottom + 34, self._layout["xaxis"]["title"]["text"], "middle"
        )
        axis = self._layout["yaxis"]
        if not axis.get("visible", True):
            return
        values = axis.get("tickvals") or round_ticks(*self._y_range)
        labels = axis.get("ticktext") or [f"{value:,g} {axis['title']['text']}" for value in values]
        for value, label in zip(values, labels, strict=True):
            yield _text(self._left - 8, self._y(value), label, "end")
            if axis.get("showgrid"):
                yield _line([(x, self._y(value)) for x in (self._left, _WIDTH - 16)], GRID)
        if self._has_y_title:
            title = _text(-(self._top + self._bottom) / 2, 10, axis["title"]["text"], "middle")
            yield f'<g transform="rotate(-90)">{title}</g>'

    def _points(self, trace: dict[str, Any]) -> Iterator[str]:
        """A missing value leaves a gap in the line."""
        errors, pairs = trace.get("error_y", {}), list(zip(trace["x"], trace["y"], strict=True))
        for is_missing, own in itertools.groupby(pairs, lambda pair: pair[1] is None):
            if "lines" in trace["mode"] and not is_missing:
                yield _line([(self._x(x), self._y(y)) for x, y in own], trace["line"]["color"])
        for n, (x, y) in ((n, pair) for n, pair in enumerate(pairs) if pair[1] is not None):
            if errors.get("visible"):
                ends = y - errors["arrayminus"][n], y + errors["array"][n]
                yield _line([(self._x(x), self._y(end)) for end in ends], errors["color"])
            yield _marker(self._x(x), self._y(y), trace["marker"])

    def _bars(self, trace: dict[str, Any]) -> Iterator[str]:
        colours, error_bars = trace["marker"]["color"], trace.get("error_x", {})
        height = abs(self._y(trace.get("width", 0.8)) - self._y(0))
        for n, (length, row) in enumerate(zip(trace["x"], trace["y"], strict=True)):
            start = trace["base"][n] if "base" in trace else 0
            left, right = sorted((self._x(start), self._x(start + length)))
            box = f'x="{left:.1f}" y="{self._y(row) - height / 2:.1f}" width="{max(right - left - 1, 1):.1f}"'
            colour = colours if isinstance(colours, str) else colours[n]
            yield f'<rect {box} height="{height:.1f}" fill="{colour}"/>'
            if error_bars.get("visible"):
                ends = length - error_bars["arrayminus"][n], length + error_bars["array"][n]
                yield _line([(self._x(end), self._y(row)) for end in ends], error_bars["color"])

    def _columns(self, traces: Sequence[dict[str, Any]]) -> Iterator[str]:
        """Stacks the traces, and cuts the columns off at the top of the axis."""
        width, levels = 0.8 * (self._x(1) - self._x(0)), dict[float, float]()
        for trace in traces:
            for x, length, opacity in zip(trace["x"], trace["y"], trace["marker"]["opacity"], strict=True):
                start = levels.get(x, 0)
                levels[x] = min(start + length, self._y_range[1])
                top, bottom = self._y(levels[x]), self._y(start)
                box = f'x="{self._x(x) - width / 2:.1f}" y="{top:.1f}" width="{width:.1f}"'
                look = f'fill="{trace["marker"]["color"]}" opacity="{opacity}"'
                yield f'<rect {box} height="{bottom - top:.1f}" {look}/>'

    def _steps(self, trace: dict[str, Any]) -> str:
        xs, ys = [*map(self._x, trace["x"])], [*map(self._y, trace["y"])]
        points = [
            point
            for x, after, y in zip(xs, [*xs[1:], xs[-1]], ys, strict=True)
            for point in ((x, y), (after, y))
        ]
        if "stackgroup" in trace:
            return _line(
                [(xs[0], self._bottom + 1), *points, (xs[-1], self._bottom + 1)], "none", trace["fillcolor"]
            )
        return _line(points, trace["line"]["color"], dash="dash" in trace["line"])
