"""A run's index, which links the views: its subgraphs, their nodes, the time of each line, and the source."""

from __future__ import annotations

import contextlib
import functools
import itertools
import textwrap
from collections import defaultdict
from typing import Any

from workbench import units
from workbench.analysis.operators import on_gpu
from workbench.analysis.run import AnalyzedRun
from workbench.errors import WorkbenchError
from workbench.record.places import short_path, written
from workbench.record.run import is_profiled
from workbench.record.schema import records
from workbench.record.sources import quoted_lines
from workbench.views.pages.compile_log import left_out_of
from workbench.views.pages.listings import listing, node_marks
from workbench.views.pages.site import Site
from workbench.views.privacy import HIDDEN, RedactedRun


def scope(site: Site, run: AnalyzedRun) -> dict[str, Any]:
    """Identifies the run and rank that a click target belongs to. `run` must be a single process's run."""
    ranks = [run.meta["rank_id"]] if "rank_id" in run.meta else run.meta.get("ranks", [0])
    address = site.link(lambda: _index(site, run), "index", run.id, ranks[0])
    return {"run": run.id, "rank_id": ranks[0] if len(ranks) == 1 else None, "index": address}


def _index(site: Site, run: AnalyzedRun) -> dict[str, Any]:
    nodes, times = defaultdict(list), defaultdict(list)
    for row in records(run.nodes[["subgraph", "node", "module", "file", "line"]]):
        nodes[row.pop("subgraph")].append(row)
    for row in records(run.timings):
        result = units.duration(row["median_us"]) if row["status"] == "ok" else row["status"]
        times[row["subgraph"]].append(
            {**{key: row[key] for key in ("backend", "phase", "error")}, "text": result}
        )
    costs, left_out = _line_costs(run), left_out_of(site, run)

    def link(subgraph: str, backend: str | None) -> str:
        def make() -> dict[str, Any]:
            page = listing(run.code(subgraph, backend))
            names = [row["node"] for row in nodes[subgraph]]
            return {**page, "marks": node_marks(page["lines"], names, is_fx=backend is None)}

        return site.link(make)

    @functools.cache
    def generated(measured_as: str) -> list[tuple[str, str]] | None:
        """Each backend with the address of its generated code, or None if even the FX graph is missing."""
        if measured_as in left_out or (graph := _code(run, measured_as, None)) is None:
            return None
        made = (name for name in run.meta["backends"] if _code(run, measured_as, name) not in (None, graph))
        return [(backend, link(measured_as, backend)) for backend in made]

    @functools.cache
    def quoted(measured_as: str) -> list[dict[str, Any]]:
        if measured_as in left_out:
            return []
        return [
            {"file": file, "line": line} for file, line in quoted_lines(_code(run, measured_as, None) or "")
        ]

    def inside_regions(row: dict[str, Any]) -> list[dict[str, Any]]:
        own = {(node["file"], node["line"]) for node in nodes[row["measured_as"]]}
        return [place for place in quoted(row["measured_as"]) if (place["file"], place["line"]) not in own]

    subgraphs = [
        {
            **{key: row[key] for key in ("subgraph", "label", "reason", "measured_as")},
            "nodes": nodes[name],
            "inner": inside_regions(row),
            "times": times[name],
            "costs": costs[name],
            "graph": None if generated(row["measured_as"]) is None else link(name, None),
            "generated": generated(row["measured_as"]) or [],
        }
        for row in records(run.subgraphs)
        for name in [row["subgraph"]]
    ]
    why_not = "The run holds no source for this line."
    return {
        "subgraphs": subgraphs,
        "sources": _sources(run),
        "noSource": HIDDEN if isinstance(run, RedactedRun) else why_not,
    }


def _code(run: AnalyzedRun, subgraph: str, backend: str | None) -> str | None:
    with contextlib.suppress(WorkbenchError):
        return run.code(subgraph, backend)
    return None


def _line_costs(run: AnalyzedRun) -> dict[str, list[dict[str, Any]]]:
    """For each subgraph, the traced time per step of each source line. GPU time is used if there is any."""
    costs = defaultdict(list)
    if is_profiled(run):
        work = run.events[run.events["kind"].isin(["op", "kernel", "memcpy", "memset"])]
        work = work[on_gpu(work)] if on_gpu(work).any() else work
        work = work.assign(time_us=work["self_us"] * work["calls"].astype(float))
        sums = work.groupby(["subgraph", "backend", "phase", "file", "line"], sort=False)["time_us"].sum()
        for row in records(sums.round(3).reset_index()):
            costs[row.pop("subgraph")].append(row)
    return costs


def _sources(run: AnalyzedRun) -> list[dict[str, Any]]:
    """The stored source, as snippets of consecutive lines.

    Files are never read from disk, because they may have changed or the run may come from someone else.
    """
    texts = {(row["file"], row["line"]): row["text"] for row in records(run.sources)}
    # If the run stored no source, use the single lines that its graphs and breaks quote.
    if not texts and not isinstance(run, RedactedRun):
        graphs = (_code(run, name, None) or "" for name in run.subgraphs["measured_as"].unique())
        texts = {place: code for text in graphs for place, code in quoted_lines(text).items()}
        texts |= {
            (r["file"], r["line"]): r["code"] for r in records(run.breaks.dropna(subset=["line", "code"]))
        }
    snippets = []
    for (file, _), run_of_lines in itertools.groupby(
        enumerate(sorted(texts)), lambda e: (e[1][0], e[1][1] - e[0])
    ):
        places = [place for _, place in run_of_lines]
        text = textwrap.dedent("\n".join(texts[place] or "" for place in places))
        names = {"title": short_path(file), "beforeLine": written(file, "")}
        snippets.append({"file": file, **names, "first": places[0][1], **listing(text)})
    return snippets
