"""Charts of a trace, and of the differences between two traces."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from workbench import units
from workbench.analysis.diff import DiffTables, sides
from workbench.analysis.diff.causes import worth_showing
from workbench.analysis.lanes import lanes, longest
from workbench.analysis.operators import costliest
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import has_imported_ranks, require_backend
from workbench.record.schema import records
from workbench.views.click_targets import click_target
from workbench.views.figures import style
from workbench.views.sheets.columns import Row

_MOST_BARS, _MOST_EVENTS = 15, 3000
_NO_TRACE = "There is no trace."


def changes(diff: DiffTables) -> go.Figure:
    """The ranked causes. Changes whose spread is unknown follow them, in grey."""
    if diff.ops.empty:
        return style.empty("Both sides need a trace.")
    if diff.causes.empty:
        return style.empty("The two traces have no times that can be compared.")
    if not (rows := records(worth_showing(diff.causes).head(_MOST_BARS))):
        return style.empty("No change is larger than its margin.")
    bars = go.Bar(
        x=[row["delta_us"] / 1000 for row in rows],
        marker_color=[
            style.INK if row["rank"] is None else style.BAD if row["delta_us"] > 0 else style.GOOD
            for row in rows
        ],
    )
    names = [
        f"{row['module'] or row['nodes']}, {row['phase']}" if row["nodes"] else row["name"] or row["kind"]
        for row in rows
    ]
    names = [f"{units.shortened(name, 46)}: {row['change']}" for name, row in zip(names, rows, strict=True)]
    unit = "ms per step" if any(side.step_count for side in sides(diff)) else "ms"
    between = f"from {style.escape(diff.a, 50)} to {style.escape(diff.b, 50)}"
    amounts = [units.change(row["delta_us"]) for row in rows]
    return _ranking(bars, rows, names, amounts, f"{unit}, {between} (left is faster)")


def operators(run: AnalyzedRun, backend: str | None = None) -> go.Figure:
    """The operators and kernels with the most self time over all steps. `backend` defaults to the first."""
    require_backend(run, backend)
    rows = records(costliest(run.rank().ops, _MOST_BARS, backend))
    if not rows:
        return style.empty(_NO_TRACE)
    unit, scale = style.time_scale(rows[0]["self_us"])
    bars = go.Bar(
        x=[row["self_us"] / scale for row in rows],
        marker_color=[style.KIND_COLOURS[row["kind"]] for row in rows],
    )
    amounts = [f"{units.duration(row['self_us'])} · {row['kind']}" for row in rows]
    return _ranking(
        bars, rows, [row["name"] for row in rows], amounts, f"self time in {unit}, over the trace"
    )


def _ranking(
    bars: go.Bar, rows: Sequence[Row], names: Sequence[str], amounts: Sequence[str], title: str
) -> go.Figure:
    bars.update(
        orientation="h",
        y=list(range(len(rows))),
        customdata=[click_target(row) for row in rows],
        hovertext=[f"{style.escape(name)}<br>{amount}" for name, amount in zip(names, amounts, strict=True)],
        hoverinfo="text",
    )
    beside = {"xanchor": "left", "xshift": 2, "showarrow": False, "font": {"size": 11}}
    least, most = min(0, *bars.x), max(0, *bars.x)
    return style.figure_of(
        [bars],
        height=70 + 22 * len(rows),
        margin={"l": 8, "r": 16, "t": 8, "b": 48},
        hovermode="y",
        annotations=[
            {**beside, "x": max(bars.x[y], 0), "y": y, "text": text} for y, text in enumerate(amounts)
        ],
        xaxis=style.value_axis(
            title, range=[1.02 * least, most + 0.24 * (most - least or 1)], fixedrange=True
        ),
        yaxis=style.row_axis([style.escape(name, 60) for name in names]),
    )


def timeline(run: AnalyzedRun, backend: str | None = None, *, rank_id: int | None = None) -> go.Figure:
    """A trace's 3,000 longest events, which is the most that plotly can zoom. The Trace tab has them all."""
    require_backend(run, backend)
    if rank_id is None and has_imported_ranks(run):
        rank_id = run.meta["ranks"][0]
    events = run.rank(rank_id).events
    for column, wanted in (("backend", backend), ("rank_id", rank_id)):
        events = events[events[column] == (next(iter(events[column]), None) if wanted is None else wanted)]
    if events.empty:
        return style.empty(_NO_TRACE)
    tops, titles, parts = [0], [], []
    for lane in lanes(longest(events, _MOST_EVENTS)):
        parts.append(lane.events.assign(y=lane.events["row"] + tops[-1]))
        tops.append(int(parts[-1]["y"].max()) + 2)
        titles.append(style.escape(lane.title))
    traces = [
        go.Bar(
            name=kind,
            orientation="h",
            base=(rows["start_us"] / 1000).tolist(),
            x=(rows["duration_us"] / 1000).tolist(),
            y=rows["y"].tolist(),
            width=0.9,
            marker_color=style.KIND_COLOURS[str(kind)],
            hovertext=[
                f"{style.escape(r['name'])}<br>{units.duration(r['duration_us'])}" for r in records(rows)
            ],
            hoverinfo="text",
        )
        for kind, rows in pd.concat(parts).groupby("kind", sort=False)
    ]
    left_out = f" (the {_MOST_EVENTS:,} longest of {len(events):,} events)"
    return style.figure_of(
        traces,
        height=110 + 14 * tops[-1],
        barmode="overlay",
        legend=style.LEGEND_ABOVE,
        xaxis=style.value_axis(f"ms{left_out}" if len(events) > _MOST_EVENTS else "ms"),
        yaxis={**style.row_axis(titles), "tickvals": tops[:-1], "range": [tops[-1] - 1, -1]},
    )
