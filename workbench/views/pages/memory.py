"""The Memory tab: where the memory goes, and what each node costs."""

from __future__ import annotations

from typing import Any

import pandas as pd

from workbench.analysis.memory import OWNER, timeline
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import has_variants, is_profiled
from workbench.record.schema import OBSERVED
from workbench.views import figures, sheets
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.pages.site import Site, distinct
from workbench.views.sheets.columns import Sheet

_MOST_ROWS = 500
_FINDINGS = (
    "memory-by-graph",
    "partial-history",
    "partial-snapshot",
    "out-of-memory",
    "activation-memory",
    "prediction-off",
    "memory-growth",
    "no-observed-memory",
)


def memory_view(site: Site, run: AnalyzedRun, plan: Any) -> View:
    found = sheets.run.findings(run.findings[run.findings["code"].isin(_FINDINGS)])
    view = [
        *blocks.findings(found, len(found)),
        *map(blocks.note, filter(None, [sheets.run.held_point(run)])),
        *_timelines(site, run),
        *([] if "imported" in run.meta else blocks.section("Peaks by category", sheets.memory.peaks(run))),
        *blocks.section("Segments at the end", sheets.memory.segments(run)),
        *blocks.section("Optimizer state", sheets.memory.optimizers(run)),
    ]
    has_nodes = "imported" not in run.meta and not has_variants(run)
    if has_nodes:
        view += _costs(run)
    if plan is not None:
        about = "Each point is a way to checkpoint. Down and to the left is better."
        view += [
            blocks.heading("Checkpoint frontier", about),
            blocks.chart(figures.frontier(plan), "Frontier"),
        ]
    elif has_nodes:
        how = "Make a plan with wb.plan_checkpoints, and pass it as plan= to run.show or run.to_html."
        view += [blocks.heading("Checkpoint frontier"), blocks.note(how)]
    return view


def _timelines(site: Site, run: AnalyzedRun) -> View:
    if run.memory.empty:
        how = {
            "trace": "Import a CUDA memory snapshot with wb.import_snapshot, or use wb.profile.",
            "snapshot": "Call torch.cuda.memory._record_memory_history() before the step.",
        }.get(run.meta.get("imported", ""), "It needs a backend, memory=True and end_to_end=True.")
        return [blocks.note(f"This run has no memory timeline. {how}")]
    levels = run.memory.groupby(["backend", "source", "device"], sort=False)["allocated_bytes"].max()
    keys: list[Any] = list((levels.sort_values(ascending=False) if "imported" in run.meta else levels).index)
    keys.sort(key=lambda key: key[0] != OBSERVED)
    titles = [
        device if "imported" in run.meta else f"{backend}, {source}" for backend, source, device in keys
    ]

    def stacked(position: int) -> View:
        backend, source, device = keys[position]
        chart = blocks.chart(figures.memory(run, backend, source=source, device=device), "Memory over a step")
        address = site.link(lambda: _history(timeline(run.memory, backend, source, device)))
        return [{**chart, "type": "memoryTimeline", "address": address}]

    view = blocks.one_of(site, "Timeline", titles, stacked)
    if run.memory["backend"].nunique() > 1:
        title = f"{'Variants' if has_variants(run) else 'Backends'} overlaid"
        view += [blocks.heading(title), blocks.chart(figures.memory_overlay(run), title)]
    if is_profiled(run) and not has_variants(run):
        title = "Prediction against measurement"
        view += [blocks.heading(title), blocks.chart(figures.prediction(run), title)]
    return view


def _history(rows: pd.DataFrame) -> dict[str, Any]:
    """Every allocation and free, from which the page finds what is alive at any moment."""
    owner, owners = distinct(rows, OWNER)
    return {
        "allocation": pd.factorize(rows["allocation"], use_na_sentinel=False)[0].tolist(),
        "size": rows["size_bytes"].astype("int64").tolist(),
        "owner": owner.tolist(),
        "owners": blocks.table(Sheet.of(sheets.memory.owner_columns(), owners)),
        "peak": int(rows["allocated_bytes"].argmax()),
    }


def _costs(run: AnalyzedRun) -> View:
    nodes = sheets.memory.nodes(run, _MOST_ROWS)
    if not nodes.rows:
        return [
            blocks.heading("Costs of nodes"),
            blocks.note("Node costs need a graph, a backend and memory=True."),
        ]
    about = (
        "Each point is a node with FLOPs, run eagerly, and its area is its time. "
        "A node far below the line leaves the machine idle."
    )
    roofline = [blocks.heading("Roofline", about), blocks.chart(figures.roofline(run), "Roofline")]
    return [
        *blocks.section(
            "Costs of nodes", nodes, "Costs are for one eager step. Saved memory is kept alive for backward."
        ),
        *blocks.folds({"By module": sheets.memory.modules(run, _MOST_ROWS)}),
        *(roofline if is_profiled(run) else []),
    ]
