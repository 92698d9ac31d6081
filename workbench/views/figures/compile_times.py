"""The chart of a log's longest compiles, each divided into its phases."""

from __future__ import annotations

from collections import Counter, defaultdict

import plotly.graph_objects as go

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import records
from workbench.views.click_targets import click_target
from workbench.views.figures import style

_MOST_ROWS = 12
_STAGES = {
    "Dynamo": ("#77aadd", "tracing guards"),
    "AOTAutograd": ("#44bb99", "aot_autograd"),
    "Inductor": ("#eedd88", "graph_passes inductor lowering scheduling codegen"),
    "Kernel build": ("#ee8866", "kernel_build"),
    "Autotuning": ("#ffaabb", "autotuning"),
    "Rest of the backend": ("#b4b8be", "backend"),
}
_STAGE_OF = {phase: stage for stage, (_, phases) in _STAGES.items() for phase in phases.split()}


def by_function(run: AnalyzedRun) -> go.Figure:
    """Each bar has all compiles of one function, or of its part after a graph break."""
    run = run.rank()
    keys = ("function", "file", "line")
    stages_s: dict[tuple[object, ...], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in records(run.compiles):
        stages_s[tuple(map(row.get, keys))][_STAGE_OF[row["phase"]]] += row["compile_s"]
    counts: Counter[tuple[object, ...]] = Counter()
    for row in records(run.frames):
        counts[key := tuple(map(row.get, keys))] += row["outcome"] != "limit"
        if row["autotune_s"]:
            stages_s[key]["Autotuning"] += row["autotune_s"]
    if not stages_s:
        return style.empty("The log has no compile times.")
    shown = sorted(stages_s, key=lambda key: -sum(stages_s[key].values()))[:_MOST_ROWS]
    starts_s, bars = [0.0] * len(shown), []
    for stage, (colour, _) in _STAGES.items():
        if any(times_s := [stages_s[key][stage] for key in shown]):
            bars.append(
                go.Bar(
                    name=stage,
                    orientation="h",
                    x=times_s,
                    base=starts_s,
                    y=list(range(len(shown))),
                    marker={"color": colour},
                    customdata=[click_target(dict(zip(keys, key, strict=True))) for key in shown],
                    hovertext=[f"{stage}: {units.seconds(time_s)}" for time_s in times_s],
                    hoverinfo="text",
                )
            )
            starts_s = [start_s + time_s for start_s, time_s in zip(starts_s, times_s, strict=True)]
    titles = [
        style.escape(f"{key[0]}:{key[2]}" if key[2] else str(key[0]), 40)
        + (f" ×{counts[key]}" if counts[key] > 1 else "")
        for key in shown
    ]
    return style.figure_of(
        bars,
        height=110 + 30 * len(shown),
        barmode="overlay",
        showlegend=True,
        legend=style.LEGEND_ABOVE,
        xaxis=style.value_axis("seconds"),
        yaxis=style.row_axis(titles),
    )
