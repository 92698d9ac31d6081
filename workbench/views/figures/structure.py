"""Charts of a model's graphs, subgraphs and graph breaks, and the roofline chart of its nodes."""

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
from workbench.record.run import has_variants, require_backend
from workbench.record.schema import records
from workbench.views.click_targets import click_target
from workbench.views.figures import style
from workbench.views.sheets.columns import Row, place

_MOST_ROWS, _MOST_NODES = 40, 2000
_DIVIDER = {"color": "rgba(255, 255, 255, 0.85)", "width": 1.5}


def graphs(run: AnalyzedRun, backend: str | None = None) -> go.Figure:
    """One row for each graph, divided into its subgraphs, and one for each graph break.

    Bars are sized by time per step, under `backend` or else the baseline. If nothing was timed, subgraphs are
    sized by their number of nodes.
    """
    run = run.rank()
    require_backend(run, backend)
    if has_variants(run):
        return style.empty("Variants are timed as whole steps. For their graphs, use wb.profile.")
    if run.graphs.empty:
        return style.empty("No graph was captured.")
    backend = backend or next(iter(run.meta["backends"]), "eager")
    times_us = _times_us(run, backend)
    subgraphs: dict[str, list[Row]] = {}
    for row in records(run.subgraphs):
        time_us = times_us.get(row["subgraph"])
        size = (time_us or 0) if times_us else row["nodes"]
        subgraphs.setdefault(row["graph"], []).append({**row, "time_us": time_us, "size": size})
    for row in records(run.graphs):  # A run that ended early may not have split its graphs.
        whole = {"subgraph": None, "label": row["function"], "reason": None, "time_us": None}
        subgraphs.setdefault(row["graph"], [{**row, **whole, "size": 0 if times_us else row["nodes"]}])
    every = [
        {**row, "size": sum(subgraph["size"] for subgraph in subgraphs.get(row["graph"], ()))}
        if "graph" in row
        else {**row, "size": (row["cost_us"] or 0) if times_us else 0}
        for row in _in_order(records(run.graphs), records(run.breaks))
    ]
    kept = sorted(sorted(range(len(every)), key=lambda n: -every[n]["size"])[:_MOST_ROWS])
    rows = [every[n] for n in kept]
    longest = max(row["size"] for row in rows) or 1
    unit, scale = style.time_scale(longest) if times_us else ("", 1)
    segments = [
        (y, start, subgraph)
        for y, row in enumerate(rows)
        for own in [subgraphs.get(row.get("graph", ""), [])]
        for subgraph, start in zip(
            own, itertools.accumulate((p["size"] for p in own), initial=0), strict=False
        )
    ]
    breaks = [(y, row) for y, row in enumerate(rows) if "graph" not in row]
    traces = [
        go.Bar(
            name=f"subgraphs under {style.escape(backend)}" if times_us else "subgraphs",
            orientation="h",
            x=[subgraph["size"] / scale for *_, subgraph in segments],
            base=[start / scale for _, start, _ in segments],
            y=[y for y, *_ in segments],
            width=0.8,
            marker={"color": style.colours(run.meta["backends"] or [backend])[backend], "line": _DIVIDER},
            text=[style.escape(_short_label(subgraph["label"]), 30) for *_, subgraph in segments],
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            customdata=[
                click_target({**subgraph, "backend": backend if times_us else None})
                for *_, subgraph in segments
            ],
            hovertext=[_hover_text(subgraph) for *_, subgraph in segments],
            hoverinfo="text",
        ),
        go.Bar(
            name="time outside graphs, at a break",
            orientation="h",
            x=[row["size"] / scale for _, row in breaks],
            y=[y for y, _ in breaks],
            width=0.5,
            marker={"color": style.BAD, "line": {"color": style.BAD, "width": 2}},
            customdata=[click_target(row) for _, row in breaks],
            hovertext=[style.escape(row["summary"] or row["reason"] or "") for _, row in breaks],
            hoverinfo="text",
            showlegend=bool(breaks),
        ),
    ]
    phases = ", forward and backward" if (run.timings["phase"] == "backward").any() else ""
    title = f"{unit} per step{phases}" if times_us else "FX nodes (nothing was timed)"
    if len(every) > len(rows):
        title += f"<br>{len(every) - len(rows)} cheaper rows are left out"
    # The axis is extended to leave room for each break's reason, which is written beside its bar.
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
            {**beside, "x": row["size"] / scale, "y": y, "text": _bar_label(row, subgraphs, bool(times_us))}
            for y, row in enumerate(rows)
        ],
        xaxis=style.value_axis(title, range=[0, end / scale]),
        yaxis=style.row_axis([_title(row) for row in rows]),
    )


def _times_us(run: AnalyzedRun, backend: str) -> dict[str, float]:
    """The time per step of each subgraph whose phases were all timed."""
    rows = weighted_timings(run.timings[run.timings["backend"] == backend], run.subgraphs)
    times_us = (rows["median_us"] * rows["calls"].astype(float)).where(rows["status"] == "ok")
    is_whole = times_us.notna().groupby(rows["subgraph"]).all()
    return {
        str(key): float(value) for key, value in times_us.groupby(rows["subgraph"]).sum()[is_whole].items()
    }


def _in_order(graphs: list[dict[str, Any]], breaks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Puts each break after the graph that starts nearest above it in the source, or above its caller."""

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


def _short_label(label: str) -> str:
    """For example, `model.layers.3 to model.norm` becomes `layers.3 to norm`."""
    return re.sub(r"(?:\w+\.)+(?=[A-Za-z_])", "", label)


def _title(row: Row) -> str:
    name = f"{row['graph']} {row['function']}" if "graph" in row else "break"
    return style.escape(" · ".join(filter(None, [name, place(row)])), 56)


def _bar_label(row: Row, subgraphs: Mapping[str, list[Row]], is_timed: bool) -> str:
    if "graph" not in row:
        cost = f"{units.duration(row['cost_us'])} · " if row["cost_us"] is not None else ""
        return cost + style.escape(row["summary"] or row["reason"] or "", 60)
    if not is_timed:
        return f"{row['size']:,}"
    untimed = sum(subgraph["time_us"] is None for subgraph in subgraphs.get(row["graph"], ()))
    parts = [units.duration(row["size"])] if row["size"] else []
    if untimed:
        parts.append(f"{untimed} not timed")
    return "<br>".join(parts)


def _hover_text(subgraph: Row) -> str:
    counts = f"{units.counted(subgraph['nodes'], 'node')}, {units.counted(subgraph['calls'], 'call')}"
    time = f", {units.duration(subgraph['time_us'])}" if subgraph["time_us"] is not None else ""
    lines = (
        f"{subgraph['subgraph'] or subgraph['graph']} {subgraph['label']}",
        subgraph["reason"] or "",
        counts + time,
    )
    return "<br>".join(map(style.escape, lines))


def roofline(run: AnalyzedRun) -> go.Figure:
    """Each node with FLOPs, run eagerly, against this machine's limits. A point's area shows its time."""
    run = run.rank()
    if has_variants(run):
        return style.empty("Variants are timed as whole steps. For a roofline, use wb.profile.")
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
            customdata=[click_target(row) for row in rows],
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
        xaxis=style.value_axis("FLOP per byte moved", **log),
        yaxis=style.value_axis("GFLOP/s", **log),
    )
