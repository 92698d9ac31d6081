"""The Trace tab: a timeline of a trace's events, and a table of its operators."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from workbench import units
from workbench.analysis.lanes import lanes, longest
from workbench.analysis.ranks import by_interest
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import has_imported_ranks, has_variants, is_distributed, is_profiled
from workbench.record.schema import OBSERVED
from workbench.views import sheets
from workbench.views.click_targets import click_target
from workbench.views.figures import style
from workbench.views.pages import blocks, run_index
from workbench.views.pages.blocks import Block, View
from workbench.views.pages.ranks import MOST_IN_A_TIMELINE
from workbench.views.pages.site import Site, distinct

_MOST_EVENTS, _MOST_OPS = 1_000_000, 2000
_MOST_PLACES = 10
_OWNER = ["subgraph", "phase", "nodes", "module", "file", "line", "op"]
_BY_RANGE = "Work counts for the innermost range in which it was launched."


def trace_view(site: Site, whole: AnalyzedRun, run: AnalyzedRun) -> View:
    """The table describes `run`, which is one rank of `whole`."""
    backends = sorted(run.ops["backend"].unique().tolist(), key=lambda backend: backend != OBSERVED)
    if not backends:
        how = (
            "Profile with trace=True and at least one backend"
            if is_profiled(run)
            else "Use wb.import_trace or wb.profile"
        )
        return [blocks.note(f"This run has no trace. {how} to get one.")]

    def of_backend(position: int) -> View:
        backend = backends[position]
        every = traced_ranks(whole, backend)
        shown = sorted([n for n in by_interest(whole) or every if n in every][:MOST_IN_A_TIMELINE])
        has_ranks = len(every) > 1
        tracks = [track(site, whole, backend, n, f"rank {n}" if has_ranks else "") for n in shown]
        notes = []
        is_real = backend == OBSERVED and "job" in run.meta
        if is_real:
            notes.append("These are real steps of the job. The profiler makes them slower than the others.")
        elif has_variants(run):
            notes.append("These are whole steps. The profiler makes them slower than the timed ones.")
            notes += filter(None, [sheets.run.held_point(run)])
        elif is_profiled(run):
            notes.append("Each subgraph ran once under the profiler, and the traces are placed end to end.")
        if has_ranks:
            notes.append("Each rank's time counts from its own first event.")
        if shown != every:
            notes.append(f"{len(shown)} of the {len(every)} ranks are drawn. The Summary leads to all.")
        over = "the whole trace and all ranks" if has_ranks else "the whole trace"
        if is_real or has_variants(run):
            over = "the steps shown"
        elif is_profiled(run):
            over = "all recorded calls" if "job" in run.meta else "one step"
        about = f"Times cover {over}. Click a row to find it in the timeline."
        table = blocks.section("Operators and kernels", sheets.traces.ops(run, _MOST_OPS, backend), about)
        by_range = blocks.section("GPU time by NVTX range", sheets.traces.ranges(run, _MOST_OPS), _BY_RANGE)
        collectives = blocks.section("Collectives", sheets.traces.collectives(run, backend))
        return [timeline(tracks, " ".join(notes)), *_idle_view(run, backend), *collectives, *by_range, *table]

    return blocks.one_of(site, "Variant" if has_variants(run) else "Backend", backends, of_backend)


def _idle_view(run: AnalyzedRun, backend: str) -> View:
    if not (run.idle["backend"] == backend).any():
        return []
    period = "one step" if run.idle["step"].notna().any() else "the trace"
    about = f"Times are means for one GPU in {period}. The shares add up to all of its idle time."
    places = "The host may be blocked for longer than the GPU idles, because the GPU has work left meanwhile."
    return [
        *blocks.section("Idle time", sheets.traces.idle_causes(run), about),
        *blocks.section("Idle time by place", sheets.traces.idle_places(run, _MOST_PLACES), places),
    ]


def traced_ranks(run: AnalyzedRun, backend: str | None) -> list[int]:
    return sorted(run.ops.loc[run.ops["backend"] == backend, "rank_id"].unique().tolist())


def timeline(tracks: list[dict[str, Any]], about: str = "") -> Block:
    return {"type": "timeline", "tracks": tracks, "about": about, "colours": style.KIND_COLOURS}


def track(site: Site, whole: AnalyzedRun, backend: str | None, rank_id: int, title: str) -> dict[str, Any]:
    """One track of the timeline, which has one backend's events on one rank."""
    run = whole.rank(rank_id) if is_distributed(whole) else whole
    most = _MOST_EVENTS // min(len(traced_ranks(whole, backend)), MOST_IN_A_TIMELINE)
    # A report holds a rank's events once, as the timeline of all ranks draws them.
    name = ("events", run.id, rank_id, backend, *([most] if site.is_live else []))

    def make() -> dict[str, Any]:
        events = (run.rank(rank_id) if has_imported_ranks(run) else run).events
        is_own = (events["backend"] == backend) & (events["rank_id"] == rank_id)
        return _track_document(events if is_own.all() else events[is_own], most)

    return {
        "title": title,
        "address": site.link(make, *name),
        "scope": {**run_index.scope(site, run), "rank_id": rank_id, "backend": backend},
    }


def _track_document(events: pd.DataFrame, most: int) -> dict[str, Any]:
    """Times are whole nanoseconds and starts are deltas, so an event compresses to a few bytes."""
    left_out, events = max(len(events) - most, 0), longest(events, most)
    (label, labels), (owner, owners) = distinct(events, ["name", "kind"]), distinct(events, _OWNER)
    drawn = [
        {
            "title": lane.title,
            "folded": lane.is_python,
            "rows": [
                {
                    "start": np.diff(row["start_ns"], prepend=0).tolist(),
                    "duration": row["duration_ns"].tolist(),
                    "label": row["label"].tolist(),
                    "owner": row["owner"].tolist(),
                }
                for _, row in lane.events[["row", "start_ns", "duration_ns", "label", "owner"]].groupby("row")
            ],
        }
        for lane in lanes(events.assign(label=label, owner=owner))
    ]
    return {
        "lanes": drawn,
        "labels": [[row["name"] or "", row["kind"]] for row in labels],
        "owners": [{"clickTarget": click_target(row), "about": _about(row)} for row in owners],
        "note": f"The {units.counted(left_out, 'shortest event')} aren't drawn." if left_out else "",
    }


def _about(owner: dict[str, Any]) -> str:
    where = owner["module"] or owner["subgraph"]
    return ", ".join(filter(None, [owner["op"] and f"launched by {owner['op']}", where, owner["phase"]]))
