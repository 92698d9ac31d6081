"""Charts of memory over a step, and of the trade-off between time and memory in a checkpoint plan."""

from __future__ import annotations

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from workbench import units
from workbench.analysis.memory import notable_moments, timeline
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.results import VariantResults
from workbench.record.memory_history import CATEGORIES
from workbench.record.run import backend_labels, has_variants, require_backend
from workbench.views.figures import style
from workbench.views.figures.variants import variant_colours

_MOST_BUCKETS = 800
_NO_TIMELINE = "There is no memory timeline."
# These are from Paul Tol's light scheme, so that no category has a backend's colour.
_CATEGORY_COLOURS = dict(
    zip(
        (*CATEGORIES, "allocated"),
        ("#b4b8be", "#ffaabb", "#bbcc33", "#eedd88", "#77aadd", "#ee8866", "#44bb99", "#dddddd", "#77aadd"),
        strict=True,
    )
)


def memory(
    run: AnalyzedRun, backend: str | None = None, *, source: str | None = None, device: str | None = None
) -> go.Figure:
    """One memory timeline, stacked by category, with reserved memory and the other timelines' peaks."""
    run = run.rank()
    if _lacks_timeline(run, backend):
        return style.empty(_NO_TIMELINE)
    rows = timeline(run.memory, backend, source, device)
    rows = rows.assign(category=rows["category"].fillna("allocated")).reset_index(drop=True)
    has_times = rows["time_us"].notna().all()
    kept = notable_moments(rows, _MOST_BUCKETS)
    x = (rows["time_us"][kept] / 1000).tolist() if has_times else kept
    unit, scale = ("GiB", 2**30) if rows["allocated_bytes"].max() >= 2**31 else ("MiB", 2**20)
    traces = []
    for category, colour in _CATEGORY_COLOURS.items():
        if (is_member := rows["category"] == category).any():
            level = rows["size_bytes"].where(is_member, 0).cumsum()[kept] / scale
            look = {"line": {"width": 0.8, "shape": "hv", "color": colour}, "fillcolor": colour}
            traces.append(go.Scatter(x=x, y=level.tolist(), name=category, stackgroup="all", **look))
    traces[0].customdata = kept
    if rows["reserved_bytes"].notna().any():
        line = {"shape": "hv", "color": style.INK, "width": 1.5}
        y = (rows["reserved_bytes"][kept] / scale).tolist()
        traces.append(go.Scatter(x=x, y=y, name="reserved", mode="lines", line=line))
    others = run.memory[run.memory["device"] == rows["device"][0]].groupby(["backend", "source"], sort=False)
    colours = _colours(run)
    for (label, kind), events in others if others.ngroups > 1 else ():
        line = {"color": colours[str(label)], "width": 1.5, "dash": "dash" if kind == "measured" else "dot"}
        name, y = style.escape(f"{label}'s {kind} peak"), [events["allocated_bytes"].max() / scale] * 2
        traces.append(go.Scatter(x=[x[0], x[-1]], y=y, name=name, mode="lines", line=line, hoverinfo="skip"))
    which = rows["device"][0] if "imported" in run.meta else f"{rows['backend'][0]}, {rows['source'][0]}"
    return _over_a_step(
        traces, style.escape(f"{'ms' if has_times else 'allocations and frees'} ({which})"), unit
    )


def _colours(run: AnalyzedRun) -> dict[str, str]:
    return (
        variant_colours(VariantResults.of(run)) if has_variants(run) else style.colours(backend_labels(run))
    )


def _lacks_timeline(run: AnalyzedRun, backend: str | None) -> bool:
    """A variant may well have none: a tuned run keeps only those of its best candidates."""
    if not has_variants(run):
        return False
    require_backend(run, backend)
    return run.memory.empty if backend is None else not (run.memory["backend"] == backend).any()


def memory_overlay(run: AnalyzedRun, *, device: str | None = None) -> go.Figure:
    """Every backend's memory timeline in one chart."""
    run = run.rank()
    if _lacks_timeline(run, None):
        return style.empty(_NO_TIMELINE)
    labels = run.memory["backend"].unique().tolist()
    return _overlaid(run, [timeline(run.memory, label, None, device) for label in labels or [None]])


def prediction(run: AnalyzedRun) -> go.Figure:
    """The predicted memory timeline, drawn over the measured one."""
    run = run.rank()
    if has_variants(run):
        return style.empty("The memory of variants is only measured. For a prediction, use wb.profile.")
    sources = run.memory.groupby("backend", sort=False)["source"].nunique()
    if not (sources > 1).any():
        return style.empty("A prediction needs the memory timeline of an eager backend's whole step.")
    label = str(sources.idxmax())
    return _overlaid(run, [timeline(run.memory, label, source) for source in ("measured", "predicted")])


def _overlaid(run: AnalyzedRun, timelines: list[pd.DataFrame]) -> go.Figure:
    """Scales all timelines to the same width, since recording slows a step and the times aren't comparable.

    A prediction has no times. If one is included, the x axis is the bytes allocated so far.
    """
    has_times = all(rows["time_us"].notna().all() for rows in timelines)
    unit, scale = style.size_scale(max(rows["allocated_bytes"].max() for rows in timelines))
    colours, traces, drawn = _colours(run), [], set()
    for rows in (rows.reset_index(drop=True) for rows in timelines):
        kept, label, source = notable_moments(rows, _MOST_BUCKETS), rows["backend"][0], rows["source"][0]
        so_far = rows["size_bytes"].clip(lower=0).cumsum()
        so_far -= so_far[kept[0]]
        progress = rows["time_us"] if has_times else so_far
        x = 100 * progress / (progress.max() or 1)
        line: dict[str, Any] = {"color": colours[label], "width": 2.4}
        line |= {"color": style.BAD, "dash": "dot", "width": 1.4} if label in drawn else {}
        drawn.add(label)
        traces.append(
            go.Scatter(
                x=x[kept].tolist(),
                y=(rows["allocated_bytes"][kept] / scale).tolist(),
                name=style.escape(f"{label}, {source}: peak {units.size(rows['allocated_bytes'].max())}"),
                mode="lines",
                line={**line, "shape": "hv"},
            )
        )
    figure = _over_a_step(
        traces, f"% of {'the time of' if has_times else 'the bytes allocated in'} the step", unit
    )
    return figure.update_layout(height=300)


def _over_a_step(traces: list[go.Scatter], title: str, unit: str) -> go.Figure:
    return style.figure_of(
        traces,
        height=380,
        hovermode="x unified",
        showlegend=True,
        legend={**style.LEGEND_ABOVE, "traceorder": "normal"},
        xaxis=style.value_axis(title, showgrid=False, spikecolor=style.INK, spikethickness=-1),
        yaxis=style.value_axis(unit, hoverformat=",.2f", rangemode="tozero"),
    )


def frontier(plan: Any) -> go.Figure:
    """A checkpoint plan's frontier of time against peak memory: predicted, and measured after `measure`."""
    traces = []
    strategies = plan.frontier.groupby("strategy", sort=False)
    for (strategy, rows), colour in zip(strategies, style.SPARE_COLOURS, strict=False):
        for prefix, symbol in (("", "circle"), ("measured_", "x-thin-open")):
            if rows[f"{prefix}peak_bytes"].notna().any():
                points = go.Scatter(
                    x=(rows[f"{prefix}peak_bytes"] / 2**20).tolist(),
                    y=(rows[f"{prefix}time_us"] / 1000).tolist(),
                    name=f"{strategy}, measured" if prefix else strategy,
                    mode="lines+markers" if len(rows) > 1 and not prefix else "markers",
                    marker={"color": colour, "symbol": symbol, "size": 7 if len(rows) > 1 else 12},
                )
                traces.append(points)
    figure = style.figure_of(
        traces,
        height=380,
        legend=style.LEGEND_ABOVE,
        xaxis=style.value_axis("peak memory in MiB (the line is the limit)"),
        yaxis=style.value_axis("ms per step"),
    )
    return figure.add_vline(
        x=plan.memory_limit / 2**20, line={"color": style.INK, "dash": "dash", "width": 1.2}
    )
