"""A run's page with its tabs, and the Summary tab that opens first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from workbench import units
from workbench.analysis import observed
from workbench.analysis.headline import best_alternative
from workbench.analysis.payback import payback
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.totals import time_column
from workbench.record.run import has_variants, is_compile_log, is_distributed, is_profiled, stored_ranks
from workbench.record.schema import records
from workbench.views import figures, sheets, summary
from workbench.views.pages import blocks, compile_log, run_index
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

_MOST_RANKS_IN_A_REPORT, _MOST_STEPS = 4, 500
_TIME_TITLES = {"step": "Step", "graphs": "Unsplit graphs", "parts": "Step, estimated from subgraphs"}


def run_page(site: Site, whole: AnalyzedRun, plan: Any = None) -> str:
    """A distributed run has a page for each rank."""
    if has_variants(whole):
        return variants_page(site, whole, plan)
    first = whole.rank()
    parts = _ranks(site, whole) if is_distributed(whole) else [first]

    def make(run: AnalyzedRun) -> Block:
        tabs = {title: site.link(view) for title, view in _tabs(site, whole, run, plan).items()}
        ranks = [
            (f"rank {part.meta.get('rank_id')}", address) for part, address in zip(parts, pages, strict=True)
        ]
        more = {"scope": run_index.scope(site, run), "ranks": ranks if len(ranks) > 1 else []}
        return blocks.page(whole.name, summary.about(whole), tabs, run.meta["backends"], **more)

    pages = [site.page(lambda run=run: make(run), Exportable(whole, plan)) for run in parts]  # type: ignore[misc]
    return pages[parts.index(first)]


def _tabs(site: Site, whole: AnalyzedRun, run: AnalyzedRun, plan: Any) -> dict[str, Callable[[], View]]:
    if is_compile_log(run):
        return {
            "Summary": lambda: _summary_view(whole, run),
            "Graphs": lambda: compile_log.graphs_view(run),
            "Compiles": lambda: compile_log.compiles_view(run),
            "Source": lambda: source_view(run),
            "Diff": lambda: picker_view(site, whole, run),
        }
    return {
        "Summary": lambda: _summary_view(whole, run),
        "Backends": lambda: backends_view(site, run),
        "Graphs": lambda: graphs_view(site, run),
        "Source": lambda: source_view(run),
        "Trace": lambda: trace_view(site, whole, run),
        "Trace diff": lambda: picker_view(site, whole, run),
        "Memory": lambda: memory_view(site, run, plan),
    }


def _ranks(site: Site, whole: AnalyzedRun) -> list[AnalyzedRun]:
    """The ranks that get a page. A report has only a few, and prefers those that a finding names."""
    parts = stored_ranks(whole)
    if site.is_live:
        return list(parts.values())
    notable = whole.findings.loc[whole.findings["code"].isin(["straggler", "ranks-differ"]), "rank_id"]
    wanted = dict.fromkeys(n for n in (whole.rank().meta["rank_id"], *notable, *parts) if n in parts)
    return [parts[n] for n in sorted(list(wanted)[:_MOST_RANKS_IN_A_REPORT])]


def _summary_view(whole: AnalyzedRun, run: AnalyzedRun) -> View:
    """The cards and the chart describe `run`, which is one rank of `whole`."""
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
        *([blocks.heading(title, _hint(run)), blocks.chart(figure, title)] if figure.data else []),
        *(blocks.table(sheet) for sheet in summary.tables(whole) if sheet.rows),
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
