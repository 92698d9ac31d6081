"""The style that all figures share: colours, escaping, and a layout for both light and dark themes."""

from __future__ import annotations

import html
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import plotly.graph_objects as go

from workbench import units

INK, GRID = "#7f858c", "rgba(127, 133, 140, 0.25)"
# The colours come from the palettes of Okabe and Ito and of Paul Tol, which suit colour-blind readers.
GOOD, BAD = "#009e73", "#d55e00"
SPARE_COLOURS = ("#44aa99", "#aa4499", "#b5a800", "#cc6677", "#228833", "#33bbee")
_COLOURS = {
    "eager": "#8a8f98",
    "imported": "#997700",
    "observed": "#882255",
    "inductor": "#0072b2",
    "aot_eager": "#e69f00",
    "dynamo-eager": "#56b4e9",
    "thunder": "#6a5acd",
    "thunderfx": "#cc79a7",
}
KIND_COLOURS = {
    "op": "#77aadd",
    **dict.fromkeys(("kernel", "cuda_graph"), "#44bb99"),
    "runtime": "#eedd88",
    **dict.fromkeys(("memcpy", "memset"), "#ee8866"),
    "annotation": "#c9cdd3",
    "python": "#ffaabb",
}
LEGEND_ABOVE = {
    "orientation": "h",
    "x": 0,
    "y": 1,
    "xref": "container",
    "yref": "container",
    "yanchor": "top",
}


def colours(labels: Iterable[str]) -> dict[str, str]:
    """Gives each backend the same colour in every run, unless another backend in this run already has it."""
    labels = list(labels)
    chosen = {label: _COLOURS[label] for label in labels if label in _COLOURS}
    for label in (label for label in dict.fromkeys(labels) if label not in _COLOURS):
        first = zlib.crc32(label.encode(errors="replace")) % len(SPARE_COLOURS)
        preferred = SPARE_COLOURS[first:] + SPARE_COLOURS[:first]
        chosen[label] = next((c for c in preferred if c not in chosen.values()), preferred[0])
    return chosen


def escape(text: str, longest: int = 120) -> str:
    """Shortens and escapes a label, because plotly interprets some HTML tags."""
    return html.escape(units.shortened(units.printable(text), longest), quote=False)


def time_scale(longest_us: float) -> tuple[str, float]:
    return ("s", 1e6) if longest_us >= 2e6 else ("ms", 1e3) if longest_us >= 2e3 else ("µs", 1)


def size_scale(largest_bytes: float) -> tuple[str, float]:
    return next(
        ((unit, 2**power) for unit, power in (("GiB", 30), ("MiB", 20)) if largest_bytes >= 2 ** (power + 1)),
        ("KiB", 2**10),
    )


def round_ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 8)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def row_axis(titles: Sequence[str]) -> dict[str, Any]:
    """A y axis with rows from top to bottom. It is numeric, so titles may repeat or look like dates."""
    return {
        "tickvals": list(range(len(titles))),
        "ticktext": list(titles),
        "ticklabelstandoff": 6,
        "range": [len(titles) - 0.5, -0.5],
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
    }


def value_axis(title: str, **more: Any) -> dict[str, Any]:
    text = {"text": title, "font": {"size": 12}, "standoff": 8}
    return {"title": text, "gridcolor": GRID, "zerolinecolor": GRID, "automargin": True, **more}


def figure_of(traces: Sequence[Any], **layout: Any) -> go.Figure:
    look = {
        "template": "none",
        "font": {"color": INK, "size": 12},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "margin": {"l": 8, "r": 16, "t": 32, "b": 48},
    }
    return go.Figure(list(traces), {**look, **layout})


def empty(why: str) -> go.Figure:
    hidden = {"visible": False}
    return figure_of(
        [], annotations=[{"text": why, "showarrow": False}], height=100, xaxis=hidden, yaxis=hidden
    )
