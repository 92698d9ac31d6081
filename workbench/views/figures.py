"""Each figure alone: a function from a run to a plotly figure."""

from __future__ import annotations

import html
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.history import CATEGORIES, INPUTS, OPTIMIZER, PARAMETERS
from workbench.analysis.memory import timeline
from workbench.record.run import Run
from workbench.record.schema import records
from workbench.views import sheets

if TYPE_CHECKING:
    from workbench.analysis.diff import Diff

__all__ = ["backends", "changes", "frontier", "memory"]

# Okabe and Ito's palette, which colour-blind readers can tell apart. The greys read on light and dark.
_INK, _GRID = "#7f858c", "rgba(127, 133, 140, 0.25)"
_COLOURS = {"eager": "#8a8f98", "inductor": "#0072b2", "aot_eager": "#e69f00", "dynamo-eager": "#56b4e9"}
_SPARE_COLOURS = ("#009e73", "#d55e00", "#cc79a7", "#b5a800", "#882255", "#6a5acd")
_MOST_ROWS, _MOST_CHANGES = 24, 15
_MOST_STRETCHES = 800
_CATEGORY_COLOURS = dict(
    zip(
        (*CATEGORIES, "allocated"),
        ("#8a8f98", "#cc79a7", "#b5a800", "#e69f00", "#0072b2", "#56b4e9", "#009e73", "#56b4e9"),
        strict=True,
    )
)
_LONGEST_LABEL = 44
_WHOLE_TITLES = {"step": "whole step", "graphs": "unsplit graphs", "parts": "sum of parts (estimate)"}


def backends(run: Run) -> go.Figure:
    """Each backend's time over the baseline's, with 95% intervals: the whole, then the costliest pieces."""
    run = run.rank()
    labels: list[str] = run.meta["backends"]
    rows, left_out = _chart_rows(run)
    compared = labels[1:]
    figure = go.Figure()
    for position, label in enumerate(compared):
        shift = 0.7 * ((position + 0.5) / len(compared) - 0.5)
        points = [(index + shift, row[label]) for index, (_, row) in enumerate(rows)]
        figure.add_trace(_bars(label, points, _colours(labels)[label], 0.66 / len(compared)))
        for y, row in points:
            if row["ratio"] is None:
                text = _escape(f"{label}: {sheets.result_of(row)}")
                figure.add_annotation(x=0, y=y, text=text, xanchor="left", showarrow=False, font_size=11)
    if compared and rows:
        _arrange(figure, rows, labels, left_out)
    else:
        figure.add_annotation(text="A comparison needs a graph and two backends.", showarrow=False)
        figure.update_layout(height=100, xaxis_visible=False, yaxis_visible=False)
    return _themed(figure)


def changes(diff: Diff) -> go.Figure:
    """The largest changes: by FX node where both sides were profiled, else by operator and kernel."""
    if len(diff.nodes):
        rows = records(diff.nodes.head(_MOST_CHANGES))
        names = [f"{r['module'] or r['subgraph']}: {r['nodes'] or 'no node'} ({r['phase']})" for r in rows]
    else:
        rows = records(diff.ops[diff.ops["kind"] != "python"].head(_MOST_CHANGES))
        names = [row["name"] for row in rows]
    per_step = all(row["delta_per_step_us"] is not None for row in rows)
    deltas_us = [row["delta_per_step_us" if per_step else "delta_us"] for row in rows]
    bars = go.Bar(
        orientation="h",
        x=[delta_us / 1000 for delta_us in deltas_us],
        marker_color=["#d55e00" if delta_us > 0 else "#009e73" for delta_us in deltas_us],
        hovertext=[
            f"{_escape(units.shortened(name, 120))}<br>{units.change(delta_us)}"
            for name, delta_us in zip(names, deltas_us, strict=True)
        ],
        hoverinfo="text",
    )
    title = f"ms{' a step' * per_step}, from {_escape(diff.a)} to {_escape(diff.b)} (left is faster)"
    figure = go.Figure(bars).update_layout(
        height=100 + 22 * len(rows),
        xaxis={"title": title, "gridcolor": _GRID, "zerolinecolor": _INK},
        yaxis={
            "tickvals": list(range(len(rows))),
            "ticktext": [_escape(units.shortened(name, 70)) for name in names],
            "ticklabelstandoff": 6,
            "autorange": "reversed",
            "automargin": True,
            "showgrid": False,
            "zeroline": False,
        },
    )
    return _themed(figure)


def memory(
    run: Run, backend: str | None = None, *, source: str | None = None, device: str | None = None
) -> go.Figure:
    """One timeline, stacked by category, with what is reserved and the peaks of the run's other timelines."""
    run = run.rank()
    rows = timeline(run.memory, backend, source, device)
    rows = rows.assign(category=rows["category"].fillna("allocated")).reset_index(drop=True)
    has_times = rows["time_us"].notna().all()
    # What was there from the start is one step up. Of each stretch of events, the highest and lowest stay.
    is_early = rows["time_us"] == 0 if has_times else rows["category"].isin([PARAMETERS, OPTIMIZER, INPUTS])
    start = max(int((is_early & (rows["size_bytes"] > 0)).cummin().sum()) - 1, 0)
    stretches = rows["allocated_bytes"][start:].groupby(
        lambda position: position * _MOST_STRETCHES // len(rows)
    )
    kept = sorted({start, len(rows) - 1, *stretches.idxmax(), *stretches.idxmin()})
    x = (rows["time_us"][kept] / 1000).tolist() if has_times else kept
    unit, scale = ("GiB", 2**30) if rows["allocated_bytes"].max() >= 2**31 else ("MiB", 2**20)
    figure = go.Figure()
    for category, colour in _CATEGORY_COLOURS.items():
        if (is_member := rows["category"] == category).any():
            level = rows["size_bytes"].where(is_member, 0).cumsum()[kept] / scale
            line = {"width": 0.8, "shape": "hv", "color": colour}
            figure.add_scatter(
                x=x, y=level.tolist(), name=category, stackgroup="all", line=line, fillcolor=colour
            )
    if rows["reserved_bytes"].notna().any():
        line = {"shape": "hv", "color": _INK, "width": 1.5}
        figure.add_scatter(
            x=x, y=(rows["reserved_bytes"][kept] / scale).tolist(), name="reserved", mode="lines", line=line
        )
    others = run.memory[run.memory["device"] == rows["device"][0]].groupby(["backend", "source"], sort=False)
    colours = _colours(run.meta["backends"])
    for (label, kind), events in others if others.ngroups > 1 else ():
        line = {"color": colours[str(label)], "width": 1.5, "dash": "dash" if kind == "measured" else "dot"}
        name, y = _escape(f"{label}'s {kind} peak"), events["allocated_bytes"].max() / scale
        figure.add_scatter(x=[x[0], x[-1]], y=[y, y], name=name, mode="lines", line=line)
    whose = rows["device"][0] if "imported" in run.meta else f"{rows['backend'][0]}, {rows['source'][0]}"
    figure.update_layout(
        height=380,
        hovermode="x unified",
        showlegend=True,
        xaxis={
            "title": _escape(f"{'ms' if has_times else 'allocations and frees'} ({whose})"),
            "showgrid": False,
        },
        yaxis={
            "title": unit,
            "gridcolor": _GRID,
            "automargin": True,
            "hoverformat": ",.2f",
            "rangemode": "tozero",
        },
    )
    return _themed(figure)


def frontier(plan: Any) -> go.Figure:
    """A checkpoint plan's frontier: time against peak memory, predicted and, after `measure`, measured."""
    figure = go.Figure()
    for (strategy, rows), colour in zip(
        plan.frontier.groupby("strategy", sort=False), _SPARE_COLOURS, strict=False
    ):
        for prefix, symbol in (("", "circle"), ("measured_", "x-thin-open")):
            if rows[f"{prefix}peak_bytes"].notna().any():
                figure.add_scatter(
                    x=(rows[f"{prefix}peak_bytes"] / 2**20).tolist(),
                    y=(rows[f"{prefix}time_us"] / 1000).tolist(),
                    name=f"{strategy}, measured" if prefix else strategy,
                    mode="lines+markers" if len(rows) > 1 and not prefix else "markers",
                    marker={"color": colour, "symbol": symbol, "size": 7 if len(rows) > 1 else 12},
                )
    figure.add_vline(x=plan.memory_limit / 2**20, line={"color": _INK, "dash": "dash", "width": 1.2})
    figure.update_layout(
        height=380,
        xaxis={"title": "peak memory in MiB (the line is the limit)", "gridcolor": _GRID},
        yaxis={"title": "ms a step", "gridcolor": _GRID, "automargin": True},
    )
    return _themed(figure)


def _themed(figure: go.Figure) -> go.Figure:
    return figure.update_layout(
        template="none",
        font={"color": _INK, "size": 12},
        paper_bgcolor="rgba(0,0,0,0)",
        plot_bgcolor="rgba(0,0,0,0)",
        margin={"l": 8, "r": 16, "t": 32, "b": 48},
    )


def _chart_rows(run: Run) -> tuple[list[tuple[str, dict[str, dict[str, Any]]]], int]:
    """Titles with their measurements by backend, and the number of cheaper rows that don't fit."""
    totals = records(run.totals)
    if not totals or run.graphs.empty:
        return [], 0
    baseline = totals[0]["backend"]
    time_column = "parts_us" if totals[0]["basis"] == "parts" else "step_us"
    whole = {row["backend"]: {**row, "time_us": row[time_column]} for row in totals}
    pieces: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
    for row in sheets.distinct_timings(run):
        time_us = row["median_us"] and row["median_us"] * row["calls"]
        pieces.setdefault((row["title"], row["phase"]), {})[row["backend"]] = {**row, "time_us": time_us}
    ranked = sorted(pieces, key=lambda key: -(pieces[key][baseline]["time_us"] or 0))
    rows = [
        (f"{units.shortened(title, _LONGEST_LABEL)}, {phase}", pieces[title, phase])
        for title, phase in ranked[:_MOST_ROWS]
    ]
    return [(_WHOLE_TITLES[totals[0]["basis"]], whole), *rows], len(ranked) - len(rows)


def _bars(label: str, points: Sequence[tuple[float, Mapping[str, Any]]], colour: str, width: float) -> go.Bar:
    judged = [(y, row) for y, row in points if row["ratio"] is not None]
    rows = [row for _, row in judged]
    return go.Bar(
        name=_escape(label),
        orientation="h",
        x=[row["ratio"] for row in rows],
        y=[y for y, _ in judged],
        width=width,
        marker_color=colour,
        error_x={
            "array": [row["ratio_high"] - row["ratio"] for row in rows],
            "arrayminus": [row["ratio"] - row["ratio_low"] for row in rows],
            "color": "#a9aeb5",
            "thickness": 1.6,
            "width": 3,
        },
        hovertext=[
            f"{_escape(label)}: {row['verdict']}<br>{units.duration(row['time_us'])} in a step<br>"
            f"ratio {units.ratio(row['ratio'], row['ratio_low'], row['ratio_high'])}"
            for row in rows
        ],
        hoverinfo="text",
    )


def _arrange(
    figure: go.Figure, rows: Sequence[tuple[str, Any]], labels: Sequence[str], left_out: int
) -> None:
    baseline = _escape(labels[0])
    ticks = [f"{_escape(title)} · {units.duration(row[labels[0]]['time_us'])}" for title, row in rows]
    ticks[0] = f"<b>{ticks[0]}</b>"
    title = f"time over {baseline}'s, with 95% interval (shorter is faster)"
    if left_out:
        title += f"; {left_out} cheaper rows are left out"
    longest = max((row[label]["ratio_high"] or 0 for _, row in rows for label in labels), default=0)
    figure.add_vline(x=1, line={"color": _INK, "dash": "dash", "width": 1.2})
    figure.add_annotation(x=1, y=1, yref="paper", yanchor="bottom", text=baseline, showarrow=False)
    figure.add_annotation(
        x=0,
        y=1,
        xref="paper",
        yref="paper",
        xanchor="right",
        yanchor="bottom",
        showarrow=False,
        text=f"piece · time in a step under {baseline}",
    )
    figure.update_layout(
        height=120 + len(rows) * max(26, 15 * (len(labels) - 1) + 8),
        barmode="overlay",
        showlegend=True,
        legend={"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"},
        xaxis={"title": title, "range": [0, 1.08 * max(longest, 1)], "gridcolor": _GRID, "zeroline": False},
        yaxis={
            "tickvals": list(range(len(rows))),
            "ticktext": ticks,
            "ticklabelstandoff": 6,
            "range": [len(rows) - 0.5, -0.5],
            "automargin": True,
            "showgrid": False,
            "zeroline": False,
        },
    )


def _colours(labels: Sequence[str]) -> dict[str, str]:
    """A backend has the same colour in every run, unless another in this run has taken it."""
    colours = {label: _COLOURS[label] for label in labels if label in _COLOURS}
    for label in (label for label in labels if label not in _COLOURS):
        first = zlib.crc32(label.encode()) % len(_SPARE_COLOURS)
        preferred = _SPARE_COLOURS[first:] + _SPARE_COLOURS[:first]
        colours[label] = next((c for c in preferred if c not in colours.values()), preferred[0])
    return colours


def _escape(text: str) -> str:
    """Plotly reads some HTML tags in labels."""
    return html.escape(text, quote=False)
