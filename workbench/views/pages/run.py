"""A run's page with its tabs, and the Summary tab that opens first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from workbench import units
from workbench.analysis import observed
from workbench.analysis.headline import best_alternative
from workbench.analysis.payback import payback
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import time_column
from workbench.record.run import has_imported_ranks, has_variants, is_compile_log, is_distributed, is_profiled
from workbench.record.schema import records
from workbench.views import figures, sheets, summary
from workbench.views.pages import blocks, compile_log, ranks, run_index
from workbench.views.pages.backends import backends_view
from workbench.views.pages.blocks import Block, View
from workbench.views.pages.diff import picker_view
from workbench.views.pages.graphs import graphs_view
from workbench.views.pages.memory import memory_view
from workbench.views.pages.site import Exportable, Site
from workbench.views.pages.source import source_view
from workbench.views.pages.trace import trace_view
from workbench.views.pages.variants import variants_page
from workbench.views.sentences import sentences, stored_headline

_MOST_STEPS = 500
_TIME_TITLES = {"step": "Step", "graphs": "Unsplit graphs", "parts": "Step, estimated from subgraphs"}


def run_page(site: Site, whole: AnalyzedRun, plan: Any = None) -> str:
    """A distributed run has a page for each rank. A folder of traces also has one for all its ranks."""
    if has_variants(whole):
        return variants_page(site, whole, plan)

    def make(rank_id: int | None) -> Block:
        run = whole.rank(rank_id)
        # The page of an imported rank is about that rank alone.
        subject = run if has_imported_ranks(whole) else whole
        views = _tabs(site, subject, run, plan, of_ranks)
        if subject is not whole:
            views = {title: views[title] for title in ("Summary", "Source", "Trace")}
        tabs = {title: site.link(view) for title, view in views.items()}
        menu = [("all ranks" if n is None else f"rank {n}", address) for n, address in pages.items()]
        more = {"scope": run_index.scope(site, run), "ranks": menu if len(menu) > 1 else []}
        return blocks.page(whole.name, summary.about(subject), tabs, run.meta["backends"], **more)

    wanted = [*([] if is_distributed(whole) else [None]), *ranks.with_views(site, whole)]
    pages = {n: site.page(functools.partial(make, n), Exportable(whole, plan)) for n in wanted}
    of_ranks = {n: address for n, address in pages.items() if n is not None}
    return pages[whole.rank().meta["rank_id"] if is_distributed(whole) else None]


def _tabs(
    site: Site, whole: AnalyzedRun, run: AnalyzedRun, plan: Any, pages: Mapping[int, str]
) -> dict[str, Callable[[], View]]:
    if is_compile_log(run):
        return {
            "Summary": lambda: _summary_view(whole, run, pages),
            "Graphs": lambda: compile_log.graphs_view(site, run),
            "Compiles": lambda: compile_log.compiles_view(run),
            "Source": lambda: source_view(run),
            "Diff": lambda: picker_view(site, whole, run),
        }
    return {
        "Summary": lambda: _summary_view(whole, run, pages),
        "Backends": lambda: backends_view(site, run),
        "Graphs": lambda: graphs_view(site, run),
        "Source": lambda: source_view(run),
        "Trace": lambda: trace_view(site, whole, run),
        "Trace diff": lambda: picker_view(site, whole, run),
        "Memory": lambda: memory_view(site, run, plan),
    }


def _summary_view(whole: AnalyzedRun, run: AnalyzedRun, pages: Mapping[int, str]) -> View:
    """The cards and the chart describe `run`, which is one rank of `whole`. `pages` has each rank's page."""
    overview = summary.rank_overview(whole) if len(whole.meta.get("ranks", ())) > 1 else None
    found = sheets.run.findings_of(whole)
    no_findings = blocks.note("No findings: no graph break, recompile, failure or mismatch.")
    title, figure = summary.main_figure(run)
    return [
        {"type": "conclusions", "rows": sentences(whole, run)},
        *[{"type": "cards", "cards": cards} for cards in [_cards(whole, run)] if cards],
        *_real_steps(run),
        *([blocks.heading("Findings")] if found else []),
        *blocks.findings(found, 3),
        *([no_findings] if is_profiled(run) and not found else []),
        *(ranks.overview(whole, overview, pages, run.meta.get("rank_id")) if overview else []),
        *([blocks.heading(title, _hint(run)), blocks.chart(figure, title)] if figure.data else []),
        *(blocks.table(sheet) for sheet in summary.tables(whole, with_overview=not overview) if sheet.rows),
        *map(blocks.note, [*stored_headline(whole), *sheets.run.context(run)]),
    ]


def _real_steps(run: AnalyzedRun) -> View:
    if run.observed.empty:
        return []
    return [
        blocks.heading("Real steps", sheets.real_steps.legend(run, _MOST_STEPS).partition(" *")[0]),
        blocks.chart(figures.observed(run), "Real steps"),
        *blocks.folds(
            {"Each real step (* ran under the profiler)": sheets.real_steps.steps(run, _MOST_STEPS)}
        ),
    ]


def _hint(run: AnalyzedRun) -> str:
    if is_profiled(run):
        return f"Click a bar to see its {'source' if run.ops.empty else 'costliest line'}."
    return "Click a bar to find it in the trace." if run.meta.get("imported") == "trace" else ""


def _cards(whole: AnalyzedRun, run: AnalyzedRun) -> list[dict[str, str]]:
    if not is_profiled(run):
        return []
    counts = f"{units.counted(len(run.breaks), 'break')}, {units.counted(len(run.recompiles), 'recompile')}"
    cards = [("Graphs", f"{len(run.graphs):,}", counts, "Graphs")]
    wrong = set(whole.timings.loc[whole.timings["status"] == "mismatch", "backend"])
    if rows := [row for row in records(run.totals) if row["status"] == "ok" and row["backend"] not in wrong]:
        cards = [*_measured_cards(rows, is_replay="job" in run.meta), *cards]
    if typical := observed.typical_step(steps := records(run.observed)):
        peak = observed.peak_bytes(steps)
        cards[:0] = [
            ("Real step", units.duration(typical.wall_us), observed.describe_split(typical), "Trace"),
            (
                "Real peak",
                units.size(peak),
                "not measured" if peak is None else "over all recorded steps",
                "Memory",
            ),
        ]
    return [dict(zip(("title", "value", "about", "tab"), card, strict=True)) for card in cards]


def _measured_cards(rows: list[dict[str, Any]], *, is_replay: bool) -> list[tuple[str, str, str, str]]:
    """Cards for the fastest backend that is clearly faster, or else for the first whose status is `ok`."""
    baseline = rows[0]
    rival = best_alternative(rows[1:])
    winner, other = (rival, baseline) if rival and rival["verdict"] == "faster" else (baseline, rival)

    def card(title: str, column: str, show: Any, tab: str) -> tuple[str, str, str, str]:
        beside = f"; {show(other[column])} under {other['backend']}" if other and other[column] else ""
        about = f"under {winner['backend']}{beside}" if winner[column] else "not measured"
        return title, show(winner[column]), about, tab

    cards = [
        card(_TIME_TITLES[baseline["basis"]], time_column(baseline), units.duration, "Backends"),
        card("Peak memory", "peak_bytes", units.size, "Memory"),
    ]
    if is_replay:  # The real peak has its own card.
        cards = [card("Replay of all calls", time_column(baseline), units.duration, "Backends")]
    if rival and rival["compile_s"]:
        found, unit = payback(rival, baseline), "such replay" if is_replay else "step"
        when = f"repaid after {units.counted(found.calls, unit)}" if found and found.calls is not None else ""
        cache = "warm cache" if rival["compile_cached"] else ""
        about = ", ".join(filter(None, [rival["backend"], cache, when]))
        cards.append(("Compile", units.seconds(rival["compile_s"]), about, "Backends"))
    return cards
