"""The chart of a watched job's real steps."""

from __future__ import annotations

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.observed import typical_step
from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import STEP_PHASES, records
from workbench.views.figures import style
from workbench.views.step_groups import step_groups

_MOST_BARS, _MOST_LABELS = 120, 16
_COLOURS = dict(
    zip(STEP_PHASES, ("#ee8866", "#77aadd", "#44bb99", "#eedd88", "#aa4499", "#b4b8be"), strict=True)
)
_TALLEST = 4
"""The axis ends at this many typical steps, or else one compile would flatten all other bars."""


def observed(run: AnalyzedRun) -> go.Figure:
    """The time of each real step, split into data, forward, backward, optimizer, compile and other."""
    table = run.rank().observed
    if (typical := typical_step(records(table))) is None:
        return style.empty("This run has no real steps. They come from capture or workbench run.")
    rows = step_groups(table, _MOST_BARS)
    top_us = min(max(row["wall_us"] for row in rows), _TALLEST * typical.wall_us) or 1
    (unit, scale), x = style.time_scale(top_us), list(range(len(rows)))
    titles = [row["title"] + (" (profiled)" if row["profiled"] else "") for row in rows]
    bars = [
        go.Bar(
            x=x,
            y=[row[f"{phase}_us"] / scale for row in rows],
            name=phase,
            marker={"color": colour, "opacity": [0.45 if row["profiled"] else 1 for row in rows]},
            hovertext=[
                f"step {t}: {phase} {units.duration(r[f'{phase}_us'])}"
                for t, r in zip(titles, rows, strict=True)
            ],
            hoverinfo="text",
        )
        for phase, colour in _COLOURS.items()
        if any(row[f"{phase}_us"] for row in rows)
    ]
    stride = -(-len(rows) // _MOST_LABELS)
    cut_off = sorted((n for n in x if rows[n]["wall_us"] > top_us), key=lambda n: -rows[n]["wall_us"])
    labelled = {n // stride: n for n in reversed(cut_off)}.values()
    notes = ["pale bars ran under the profiler"] if table["profiled"].any() else []
    if len(rows) < len(table):
        notes.append("each bar is the mean of several steps")
    ticks = {"tickvals": x[::stride], "ticktext": [str(row["step"]) for row in rows[::stride]]}
    return style.figure_of(
        bars,
        height=280,
        barmode="stack",
        showlegend=True,
        legend={**style.LEGEND_ABOVE, "traceorder": "normal"},
        margin={"l": 8, "r": 16, "t": 48, "b": 48},
        xaxis=style.value_axis(
            "step" + (f" ({'; '.join(notes)})" if notes else ""),
            range=[-0.5, max(len(rows), 8) - 0.5],
            showgrid=False,
            zeroline=False,
            **ticks,
        ),
        yaxis=style.value_axis(unit, range=[0, 1.02 * top_us / scale]),
        annotations=[
            {
                "x": n,
                "y": 1,
                "yref": "paper",
                "yanchor": "bottom",
                "showarrow": False,
                "text": f"↑ {units.duration(rows[n]['wall_us'])}",
            }
            for n in labelled
        ],
    )
