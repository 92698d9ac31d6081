"""What a model is made of: its graphs, breaks and pieces, and its nodes against the machine's limits."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.rollup import with_places
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import weighted_timings
from workbench.record.run import require_backend
from workbench.record.schema import records
from workbench.views.figures import style
from workbench.views.picks import pick
from workbench.views.sheets.columns import Row, place

_MOST_ROWS, _MOST_NODES = 40, 2000
_CUT = {"color": "rgba(255, 255, 255, 0.85)", "width": 1.5}


def graphs(run: AnalyzedRun, backend: str | None = None) -> go.Figure:
    """A row for each graph, cut into its pieces, and one for each break. All are sized by time in a step.

    The time is the baseline's, or `backend`'s. If nothing was timed, pieces are sized by their nodes.
    """
    run = run.rank()
    require_backend(run, backend)
    if run.graphs.empty:
        return style.empty("No graph was captured.")
    backend = backend or next(iter(run.meta["backends"]), "eager")
    times_us = _times_us(run, backend)
    pieces: dict[str, list[Row]] = {}
    for row in records(run.subgraphs):
        time_us = times_us.get(row["subgraph"])
        size = (time_us or 0) if times_us else row["nodes"]
        pieces.setdefault(row["graph"], []).append({**row, "time_us": time_us, "size": size})
    for row in records(run.graphs):  # A run that ended early has cut none.
        whole = {"subgraph": None, "label": row["function"], "reason": None, "time_us": None}
        pieces.setdefault(row["graph"], [{**row, **whole, "size": 0 if times_us else row["nodes"]}])
    every = [
        {**row, "size": sum(piece["size"] for piece in pieces.get(row["graph"], ()))}
        if "graph" in row
        else {**row, "size": (row["cost_us"] or 0) * bool(times_us)}
        for row in _in_order(records(run.graphs), records(run.breaks))
    ]
    kept = sorted(sorted(range(len(every)), key=lambda n: -every[n]["size"])[:_MOST_ROWS])
    rows = [every[n] for n in kept]
    longest = max(row["size"] for row in rows) or 1
    unit, scale = style.time_scale(longest) if times_us else ("", 1)
    segments = [
        (y, start, piece)
        for y, row in enumerate(rows)
        for own in [pieces.get(row.get("graph", ""), [])]
        for piece, start in zip(own, itertools.accumulate((p["size"] for p in own), initial=0), strict=False)
    ]
    breaks = [(y, row) for y, row in enumerate(rows) if "graph" not in row]
    traces = [
        go.Bar(
            name=f"subgraphs under {style.escape(backend)}" if times_us else "subgraphs",
            orientation="h",
            x=[piece["size"] / scale for *_, piece in segments],
            base=[start / scale for _, start, _ in segments],
            y=[y for y, *_ in segments],
            width=0.8,
            marker={"color": style.colours(run.meta["backends"] or [backend])[backend], "line": _CUT},
            text=[style.escape(_last_parts(piece["label"]), 30) for *_, piece in segments],
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            customdata=[pick({**piece, "backend": backend if times_us else None}) for *_, piece in segments],
            hovertext=[_about_piece(piece) for *_, piece in segments],
            hoverinfo="text",
        ),
        go.Bar(
            name="time outside graphs, at a break",
            orientation="h",
            x=[row["size"] / scale for _, row in breaks],
            y=[y for y, _ in breaks],
            width=0.5,
            marker={"color": style.BAD, "line": {"color": style.BAD, "width": 2}},
            customdata=[pick(row) for _, row in breaks],
            hovertext=[style.escape(row["summary"] or row["reason"] or "") for _, row in breaks],
            hoverinfo="text",
            showlegend=bool(breaks),
        ),
    ]
    phases = ", forward and backward" * bool((run.timings["phase"] == "backward").any())
    title = f"{unit} in a step{phases}" if times_us else "FX nodes (nothing was timed)"
    if len(every) > len(rows):
        title += f"<br>{len(every) - len(rows)} cheaper rows are left out"
    # A break's reason stands beside its bar, and needs room.
    end = max([1.14 * longest, *(2.5 * row["size"] for _, row in breaks)])
    beside = {"xanchor": "left", "xshift": 4, "showarrow": False, "font": {"size": 11}}
    return style.figure_of(
        traces,
        height=110 + (30 if len(rows) > 2 else 48) * len(rows),
        barmode="overlay",
        hovermode="closest",
        uniformtext={"minsize": 10, "mode": "hide"},
        showlegend=True,
        legend=style.LEGEND_ABOVE,
        annotations=[
            {**beside, "x": row["size"] / scale, "y": y, "text": _beside(row, pieces, bool(times_us))}
            for y, row in enumerate(rows)
        ],
        xaxis=style.value_axis(title, range=[0, end / scale]),
        yaxis=style.row_axis([_title(row) for row in rows]),
    )


def _times_us(run: AnalyzedRun, backend: str) -> dict[str, float]:
    """Of the subgraphs whose every phase was timed."""
    rows = weighted_timings(run.timings[run.timings["backend"] == backend], run.subgraphs)
    times_us = (rows["median_us"] * rows["calls"].astype(float)).where(rows["status"] == "ok")
    is_whole = times_us.notna().groupby(rows["subgraph"]).all()
    return {
        str(key): float(value) for key, value in times_us.groupby(rows["subgraph"]).sum()[is_whole].items()
    }


def _in_order(graphs: list[dict[str, Any]], breaks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A break follows the graph that starts nearest above it, or above its caller."""

    def follows(row: Row) -> int:
        for file, line in ((row["file"], row["line"]), (row["caller_file"], row["caller_line"])):
            above = [
                n
                for n, graph in enumerate(graphs)
                if line and graph["file"] == file and graph["line"] <= line
            ]
            if above:
                return max(above, key=lambda n: graphs[n]["line"])
        return len(graphs)

    ranked = [*enumerate(graphs), *((follows(row), row) for row in breaks)]
    return [row for _, row in sorted(ranked, key=lambda entry: entry[0])]


def _last_parts(label: str) -> str:
    """`model.layers.3 to model.norm` is `layers.3 to norm`."""
    return re.sub(r"(?:\w+\.)+(?=[A-Za-z_])", "", label)


def _title(row: Row) -> str:
    name = f"{row['graph']} {row['function']}" if "graph" in row else "break"
    return style.escape(" · ".join(filter(None, [name, place(row)])), 56)


def _beside(row: Row, pieces: Mapping[str, list[Row]], is_timed: bool) -> str:
    if "graph" not in row:
        cost = f"{units.duration(row['cost_us'])} · " * (row["cost_us"] is not None)
        return cost + style.escape(row["summary"] or row["reason"] or "", 60)
    if not is_timed:
        return f"{row['size']:,}"
    untimed = sum(piece["time_us"] is None for piece in pieces.get(row["graph"], ()))
    parts = [units.duration(row["size"])] * bool(row["size"]) + [f"{untimed} not timed"] * bool(untimed)
    return "<br>".join(parts)


def _about_piece(piece: Row) -> str:
    counts = f"{units.counted(piece['nodes'], 'node')}, {units.counted(piece['calls'], 'call')}"
    time = f", {units.duration(piece['time_us'])}" * (piece["time_us"] is not None)
    lines = f"{piece['subgraph'] or piece['graph']} {piece['label']}", piece["reason"] or "", counts + time
    return "<br>".join(map(style.escape, lines))


def roofline(run: AnalyzedRun) -> go.Figure:
    """Each node that has FLOPs, run eagerly, under the best that this machine did. Area is time."""
    run = run.rank()
    table = with_places(run.rollup("node"), run.nodes)
    table = table.assign(time_us=table[["fwd_us", "bwd_us"]].sum(axis=1))
    table = table[(table["flops_per_s"] > 0) & (table["bytes_per_s"] > 0)].nlargest(_MOST_NODES, "time_us")
    if table.empty:
        return style.empty("A roofline needs a traced eager backend, and matrix products or convolutions.")
    table = table.assign(intensity=table["flops_per_s"] / table["bytes_per_s"])
    traces = []
    for (target, group), colour in zip(
        table.groupby("target", sort=False), itertools.cycle(style.SPARE_COLOURS)
    ):
        rows = records(group)
        sizes = 7 + 17 * (group["time_us"] / table["time_us"].max()) ** 0.5
        points = go.Scatter(
            name=style.escape(str(target), 40),
            x=group["intensity"].tolist(),
            y=(group["flops_per_s"] / 1e9).tolist(),
            mode="markers",
            marker={"size": sizes.tolist(), "color": colour, "opacity": 0.75},
            customdata=[pick(row) for row in rows],
            hovertext=[
                f"{style.escape(row['module'] or row['subgraph'])}: {style.escape(row['node'])}<br>"
                f"{units.duration(row['time_us'])}, {units.flops(row['flops_per_s'])}/s"
                for row in rows
            ],
            hoverinfo="text",
        )
        traces.append(points)
    limits = run.meta.get("limits", {})
    if (compute := limits.get("flops_per_s")) and (traffic := limits.get("bytes_per_s")):
        ridge = compute / traffic
        x = [min(table["intensity"].min(), ridge) / 2, ridge, 2 * max(table["intensity"].max(), ridge)]
        name = f"limits: {units.size(traffic)}/s, {units.flops(compute)}/s"
        y = [min(each * traffic, compute) / 1e9 for each in x]
        traces.append(
            go.Scatter(name=name, x=x, y=y, mode="lines", line={"color": style.INK}, hoverinfo="skip")
        )
    ticks = [factor * 10.0**power for power in range(-3, 8) for factor in (1, 2, 5)]
    log = {"type": "log", "tickvals": ticks, "ticktext": [f"{tick:,.10g}" for tick in ticks]}
    return style.figure_of(
        traces,
        height=360,
        showlegend=True,
        legend=style.LEGEND_ABOVE,
        xaxis=style.value_axis("FLOP for each byte moved", **log),
        yaxis=style.value_axis("GFLOP/s", **log),
    )
