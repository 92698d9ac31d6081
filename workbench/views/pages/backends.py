"""The Backends tab: what each subgraph costs under each backend."""

from __future__ import annotations

import itertools

from workbench import units
from workbench.analysis.conclusions.agreement import CHECKS_HEADING
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import is_profiled
from workbench.record.schema import records
from workbench.views import figures, sheets, summary
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.pages.breakdown import breakdown_section
from workbench.views.pages.site import Site
from workbench.views.sheets.checks import checks
from workbench.views.sheets.columns import Row, Sheet, words

_MEASURES = {
    "ratio": "Time relative to the baseline",
    "time": "Time",
    "memory": "Memory",
    "compile": "Compile time",
}
_EXPLAINED = {
    "ratio": "Each subgraph is labelled with its baseline time per step. Error bars are 95% intervals.",
    "time": "A bar totals a subgraph's calls in one step. Error bars are its ratio's 95% interval, scaled.",
    "memory": "The whole step's peak includes parameters and inputs. A subgraph's is what its phase adds.",
    "compile": "Identical subgraphs are compiled once.",
}


def backends_view(site: Site, run: AnalyzedRun) -> View:
    if not is_profiled(run):
        return [
            blocks.note("No backend was timed in this run. To time backends, use wb.profile or %workbench.")
        ]
    if run.timings.empty:
        why = "No graph was measured" if run.meta["backends"] else "This run has no backends"
        return [
            blocks.note(
                f"{why}, so there is nothing to compare. The Summary and Graphs tabs show what was captured."
            ),
            *(breakdown_section(run) if len(run.breakdown) else []),
        ]
    measures = [name for name in _MEASURES if name != "ratio" or summary.has_ratios(run)]
    phases = [None, "forward", "backward"] if (run.timings["phase"] == "backward").any() else [None]

    def drawn(measure: int, phase: int = 0) -> View:
        name = measures[measure]
        figure = figures.backends(run, name, phase=phases[phase])
        return [
            blocks.note(f"{_EXPLAINED[name]} Click a bar for its source."),
            blocks.chart(figure, _MEASURES[name]),
        ]

    controls = [blocks.control("Show", map(_MEASURES.__getitem__, measures))]
    if len(phases) > 1:
        controls.append(blocks.control("Phase", [name or "both" for name in phases]))
    offered = itertools.product(*(range(len(control["options"])) for control in controls))
    return [
        blocks.choice(site, controls, offered, drawn),
        *breakdown_section(run),
        *blocks.section("Failed or skipped", _failures(run), folded=True),
        *blocks.section(
            CHECKS_HEADING, checks(run), "Of identical subgraphs, the worst is shown.", folded=True
        ),
        *blocks.section("When compiling pays", sheets.run.paybacks(run), about_payback(run)),
        *blocks.section(
            "Subgraphs by backend",
            sheets.run.timings(run, in_full=True),
            "×4 marks four identical subgraphs, which were measured once.",
            folded=True,
        ),
        *blocks.section("Splitting, checkpointing and the best mix of backends", sheets.run.contrasts(run)),
        *blocks.section("Compile time by phase", sheets.compiles.phases(run)),
    ]


def _failures(run: AnalyzedRun) -> Sheet:
    """One row for each backend and reason."""
    whole = [{**row, "title": "the whole step"} for row in records(run.totals) if row["basis"] == "step"]
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in [*sheets.run.distinct_timings(run), *whole]:
        if row["status"] != "ok":
            groups.setdefault((row["backend"], row["status"], row["error"]), []).append(row)
    rows = [
        {**group[0], "where": units.listed(list(dict.fromkeys(row["title"] for row in group)), 80)}
        for group in groups.values()
    ]
    titles = {"Backend": "backend", "Verdict": "status", "In": "where", "Why": "error"}
    return Sheet.of([words(title, name) for title, name in titles.items()], rows)


def about_payback(run: AnalyzedRun) -> str:
    times = [
        f"{units.seconds(s)} for {name}"
        for name, s in run.meta.get("backend_startup_s", {}).items()
        if s > 0.1
    ]
    besides = f" It leaves out each backend's one-time start-up: {', '.join(times)}." if times else ""
    return f"The step count is compile time divided by the saving per step, with its 95% interval.{besides}"
