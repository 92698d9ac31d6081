"""The Trace diff tab: what changed between two backends, ranks or runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.analysis.diff import DiffTables, side_of, sides
from workbench.analysis.diff.causes import worth_showing
from workbench.analysis.ranks import by_interest
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.results import VariantResults
from workbench.analysis.variants.winners import recommended
from workbench.record import store
from workbench.record.run import has_variants, is_compile_log
from workbench.record.schema import records
from workbench.views import figures, sheets, summary
from workbench.views.pages import blocks, run_index, trace
from workbench.views.pages.blocks import Block, View
from workbench.views.pages.site import Exportable, Site

_MOST_ROWS, _MOST_OTHER_RUNS = 300, 30
_MOST_NODES, _MOST_CAUSES, _MOST_UNRANKED = 150, 60, 30
_OTHER_CALLS = "Calls that changed, with no clear change in time"
_MOST_FOR_ALL_PAIRS, _MOST_RANKS_IN_A_REPORT, _MOST_RANKS = 3, 4, 64


@dataclass(frozen=True)
class _Option:
    title: str
    run: AnalyzedRun
    choice: str | int | None


def diff_page(site: Site, diff: DiffTables) -> str:
    def make() -> Block:
        backends = [name for side in sides(diff) for name in side.run.meta["backends"]]
        tabs = {"Trace diff": site.link(lambda: diff_view(site, diff))}
        return blocks.page(
            summary.title(diff), summary.about(diff), tabs, backends, scope=_scopes(site, diff)[1]
        )

    return site.page(make, Exportable(diff))


def picker_view(site: Site, whole: AnalyzedRun, run: AnalyzedRun) -> View:
    """Offers a diff of any two backends or ranks. With a kernel, it also offers other stored runs."""
    backends = [_Option(name, run, name) for name in _backends(run)] or [_Option(run.name, run, None)]
    ranks = [n for n in whole.meta.get("ranks", ()) if n not in whole.meta.get("missing_ranks", ())]
    if len(ranks) > (most := _MOST_RANKS if site.is_live else _MOST_RANKS_IN_A_REPORT):
        ranks = [n for n in by_interest(whole) if n in ranks][:most]
    ranks = ranks if len(ranks) > 1 else []
    groups = [
        backends,
        [_Option(f"rank {n}", whole, n) for n in ranks],
        list(_other_runs(whole) if site.is_live else ()),
    ]
    options = list(itertools.chain(*groups))
    edges = itertools.pairwise(itertools.accumulate(map(len, groups), initial=0))
    own, by_rank, others = (range(*edge) for edge in edges)
    inner = [*_pairs(site, own), *_pairs(site, by_rank)]
    offered = [*inner, *itertools.product(others, own), *itertools.product(own, others)]
    if not offered:
        return [blocks.note("A diff needs two backends, ranks or runs. For two runs, use wb.diff(a, b).")]

    def make(*at: int) -> View:
        return diff_view(site, DiffTables(*(side_of(options[n].run, options[n].choice) for n in at)))

    titles = [option.title for option in options]
    traced = {n for n in own if trace.traced_ranks(run, options[n].choice)}  # type: ignore[arg-type]
    chosen = next(iter([*(pair for pair in inner if traced.issuperset(pair)), *inner]), (0, 0))
    controls = [blocks.control(label, titles, n) for label, n in zip(("From", "To"), chosen, strict=True)]
    hint = (
        "Pick two backends or two ranks, or this run and another."
        if site.is_live
        else "This report doesn't include that pair."
    )
    return [
        *map(blocks.note, filter(None, [sheets.run.held_point(run)])),
        blocks.choice(site, controls, offered, make, hint),
    ]


def _backends(run: AnalyzedRun) -> list[str]:
    """The best variant comes second. Of a tuned run's many candidates, only the traced ones are offered."""
    if is_compile_log(run):  # Its backends are the stages of one compile.
        return list(run.meta["backends"][-1:])
    if not has_variants(run):
        return list(run.meta.get("backends") or ())
    results = VariantResults.of(run)
    best = results.winner if results.tune else recommended(results)
    labels = list(dict.fromkeys([results.baseline, *([best["backend"]] if best else []), *results.labels]))
    offered = set(run.steps["backend"] if results.tune else labels)
    return [label for label in labels if label in offered] or labels[:1]


def _pairs(site: Site, positions: range) -> list[tuple[int, ...]]:
    """The pairs to offer. With many options, a report compares only the first with each of the others."""
    has_all = site.is_live or len(positions) <= _MOST_FOR_ALL_PAIRS
    return [pair for pair in itertools.permutations(positions, 2) if has_all or pair[0] == positions[0]]


def _other_runs(run: AnalyzedRun) -> Iterator[_Option]:
    found = [] if "rank_id" in run.meta else store.scan(run.path.parent, AnalyzedRun)[0]
    for other in [other for other in found if other.id != run.id][:_MOST_OTHER_RUNS]:
        backends: Sequence[str | None] = _backends(other)
        for backend in backends or [None]:
            yield _Option(" · ".join(filter(None, [other.name, backend, other.id])), other, backend)


def diff_view(site: Site, diff: DiffTables) -> View:
    tracks = [
        trace.track(site, side.run, side.backend, ranks[0] if side.rank_id is None else side.rank_id, title)
        for title, side in zip((diff.a, diff.b), sides(diff), strict=True)
        if (ranks := trace.traced_ranks(side.run, side.backend))
    ]
    code = [
        blocks.fold(
            f"{row['label']}: the {'FX graph' if row['what'] == 'graph' else 'generated code'}",
            [_patch(site, row["text"])],
        )
        for row in records(diff.code)
    ]
    view = [
        *_findings(diff),
        *([] if diff.ops.empty else _causes(diff)),
        *([blocks.heading("Both timelines, on one scale"), trace.timeline(tracks)] if tracks else []),
        *blocks.section("Totals", sheets.diff.summary(diff)),
        *blocks.folds(
            {
                "By node, as one execution had it": sheets.diff.nodes(
                    diff.nodes.dropna(subset="nodes").head(_MOST_NODES)
                ),
                "By operator and kernel": sheets.diff.ops(diff.ops, _MOST_ROWS),
                "Work without a node": sheets.diff.nodes(diff.nodes[diff.nodes["nodes"].isna()]),
                "By module": sheets.diff.modules(diff.modules.head(_MOST_ROWS)),
                "By call tree": sheets.diff.calls(diff.calls, 50),
                "Alive at the peak": sheets.memory.diff_owners(diff.memory.head(_MOST_ROWS)),
                "Graph breaks": sheets.diff.breaks(diff.breaks),
                "Recompiles": sheets.diff.recompiles(diff.recompiles),
                "Environment": sheets.diff.environment(diff),
            }
        ),
        *([blocks.fold("Changes in the code", code)] if code else []),
    ]
    _assign_sides(view, site, diff)
    return view


def _causes(diff: DiffTables) -> View:
    shown = worth_showing(diff.causes)
    is_ranked, rest = shown["rank"].notna(), diff.causes.drop(shown.index)
    unknown = "Too few executions were traced to tell these from noise."
    within = sheets.diff.causes(rest[rest["change"] != "same"].head(_MOST_UNRANKED))
    about = "Click a bar to find it in the timelines." if len(shown) else ""
    if not is_ranked.all():
        about += " A grey bar may be noise."
    return [
        blocks.heading("Largest changes", about),
        blocks.chart(figures.changes(diff), "Largest changes"),
        *blocks.section(
            "What happened",
            sheets.diff.causes(shown[is_ranked].head(_MOST_CAUSES)),
            "Each change is larger than its margin, which is what chance can explain.",
        ),
        *blocks.section(
            "Changes whose spread is unknown",
            sheets.diff.causes(shown[~is_ranked].head(_MOST_UNRANKED)),
            unknown,
        ),
        *(blocks.folds({_OTHER_CALLS: within}) if len(shown) else blocks.section(_OTHER_CALLS, within)),
    ]


def _patch(site: Site, text: str) -> Block:
    return {"type": "patch", "address": site.link(lambda: {"lines": text.split("\n")})}


def _findings(diff: DiffTables) -> View:
    """Findings that limit how far the diff can be trusted are always shown, never collapsed."""
    found = sheets.run.findings(diff.findings)
    limits = [row for row in found if row["severity"] != "info" or row["code"] in ("traced-once", "unpaired")]
    rest = [row for row in found if row not in limits]
    return blocks.findings([*rest[:3], *limits, *rest[3:]], len(rest[:3]) + len(limits))


def _scopes(site: Site, diff: DiffTables) -> list[dict[str, Any]]:
    return [run_index.scope(site, side.run) for side in sides(diff)]


def _assign_sides(view: View, site: Site, diff: DiffTables) -> None:
    """Points each click target at the second run, or at the first if only that has its nodes or line."""
    first, second = (
        {**scope, "backend": side.backend}
        for scope, side in zip(_scopes(site, diff), sides(diff), strict=True)
    )
    nodes = sides(diff)[1].run.nodes[["subgraph", "node", "file", "line"]]
    known = {tuple(row.values()) for row in records(nodes)}
    for found in _click_targets(view):
        places = {
            (found.get("subgraph"), n, found.get("file"), found.get("line")) for n in found.get("nodes", ())
        }
        found.update(first if found.pop("gone", False) or (places and not places & known) else second)


def _click_targets(view: View) -> Iterator[dict[str, Any]]:
    for block in view:
        yield from filter(None, block.get("clickTargets", ()))
        yield from (found for bars in block.get("figure", {}).get("data", ()) for found in bars["customdata"])
        yield from _click_targets(block.get("blocks", []))
