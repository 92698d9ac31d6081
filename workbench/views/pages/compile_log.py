"""The tabs of a run that was imported from a compile log."""

from __future__ import annotations

import contextlib

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.errors import WorkbenchError
from workbench.record.run import is_compile_log
from workbench.views import sheets
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.pages.site import Site
from workbench.views.sheets.compile_logs import MOST_ROWS

_MOST_CODE_IN_A_REPORT = 4_000_000


def left_out_of(site: Site, run: AnalyzedRun) -> set[str]:
    """The subgraphs whose code a report has no room for. A large log has hundreds of megabytes."""
    if site.is_live or not is_compile_log(run):
        return set()
    subgraphs, characters = run.subgraphs["subgraph"].tolist(), 0
    for position, subgraph in enumerate(subgraphs):
        if characters > _MOST_CODE_IN_A_REPORT:
            return set(subgraphs[position:])
        for backend in (None, *run.meta["backends"]):
            with contextlib.suppress(WorkbenchError):
                characters += len(run.code(subgraph, backend))
    return set()


def graphs_view(site: Site, run: AnalyzedRun) -> View:
    about = "The source has only the lines that the log quotes. Click a line to find it in the other panes."
    if left_out := left_out_of(site, run):
        about += (
            f" This report leaves out the code of the last {units.counted(len(left_out), 'graph')}, which "
            "run.show() and run.code() have."
        )
    return [
        *blocks.section("Graph breaks", sheets.compiles.breaks(run), otherwise="The log has none."),
        *blocks.section("Recompiles", sheets.compiles.recompiles(run), otherwise="The log has none."),
        *blocks.section("Settings that may be cures", sheets.compiles.cures(run), "None of them was tried."),
        *([] if run.subgraphs.empty else [blocks.heading("Code", about), {"type": "code"}]),
        *blocks.folds({"Graphs": sheets.run.graphs(run)}),
    ]


def compiles_view(run: AnalyzedRun) -> View:
    order = "In the log's order. 2/1 is the second compile of frame 2."
    if len(run.frames) > MOST_ROWS:
        order += f" These are the {MOST_ROWS:,} that went wrong or took longest; run.frames has all."
    first = f"These are the first {MOST_ROWS:,}; run.caches has all." if len(run.caches) > MOST_ROWS else ""
    return [
        *blocks.section("Compile time by phase", sheets.compiles.phases(run)),
        *blocks.section("Compiles", sheets.compile_logs.frames(run), order, otherwise="The log has none."),
        *blocks.section(
            "Cache lookups", sheets.compile_logs.caches(run), first, otherwise="The log has none."
        ),
    ]
