"""The chart of where each backend's time is."""

from __future__ import annotations

from collections.abc import Sequence

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.speedup.attribution import PARTS
from workbench.analysis.speedup.shares import TITLES, Shares
from workbench.views.figures import style

_COLOURS = dict(zip(PARTS, ("#77aadd", "#44bb99", "#eedd88", "#b4b8be", "#ee8866"), strict=True))
_LEAST_LABELLED_PERCENT = 4


def stacked_shares(shares: Sequence[Shares]) -> go.Figure:
    """Each bar is the whole of one backend's traced time."""
    percents = [each.percents() for each in shares]
    bars = [
        go.Bar(
            x=[100 * each.of(part) for each in shares],
            y=list(range(len(shares))),
            orientation="h",
            name=TITLES[part],
            marker={"color": colour},
            text=[f"{own[part]}%" if own[part] >= _LEAST_LABELLED_PERCENT else "" for own in percents],
            textposition="inside",
            insidetextanchor="middle",
            textfont={"color": "#1b1e23"},
            hovertext=[
                f"{style.escape(each.backend)}: {own[part]}% {each.title(part)}, "
                f"{units.duration(each.time_us(part))}"
                for each, own in zip(shares, percents, strict=True)
            ],
            hoverinfo="text",
        )
        for part, colour in _COLOURS.items()
        if any(each.of(part) for each in shares)
    ]
    return style.figure_of(
        bars,
        height=100 + 36 * len(shares),
        barmode="stack",
        showlegend=True,
        legend={**style.LEGEND_ABOVE, "traceorder": "normal"},
        margin={"l": 8, "r": 24, "t": 48, "b": 48},
        xaxis=style.value_axis("share of the traced time", range=[0, 100], ticksuffix="%"),
        yaxis=style.row_axis([style.escape(each.backend) for each in shares]),
    )
