"""The Graphs tab: the graphs, subgraphs, graph breaks and recompiles of the user's code."""

from __future__ import annotations

from workbench.analysis.run import AnalyzedRun
from workbench.record.run import is_profiled
from workbench.views import figures, sheets
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.pages.drawing import drawing_view
from workbench.views.pages.site import Site


def graphs_view(site: Site, run: AnalyzedRun) -> View:
    if not is_profiled(run):
        return [
            blocks.note(
                "This run didn't record Dynamo's graphs. For graphs and code, use wb.profile or %workbench."
            ),
            *drawing_view(site, run),
        ]
    timed = run.timings.loc[run.timings["status"] == "ok", "backend"].unique().tolist()

    def picture(position: int) -> View:
        figure = figures.graphs(run, timed[position] if timed else None)
        return [blocks.chart(figure, "Graphs, subgraphs and breaks")]

    code = [blocks.heading("Code", "Click a line to find its nodes in the other panes."), {"type": "code"}]
    breaks = sheets.compiles.breaks(run)
    return [
        *(blocks.one_of(site, "Backend", timed, picture) if timed else picture(0)),
        *drawing_view(site, run),
        *([] if run.subgraphs.empty else code),
        *blocks.section("Graph breaks", breaks, otherwise="None was seen."),
        *blocks.section("Recompiles", sheets.compiles.recompiles(run), otherwise="None was seen."),
        *blocks.section("Settings that were considered as cures", sheets.compiles.cures(run)),
        *blocks.folds(
            {"Graphs": sheets.run.graphs(run), "How the graphs were split": sheets.run.subgraphs(run)}
        ),
        *blocks.folds({"Compile time by phase": sheets.compiles.phases(run)} if run.timings.empty else {}),
    ]
