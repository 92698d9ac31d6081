"""The view of what each piece costs under each backend."""

from __future__ import annotations

import itertools

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import is_profiled
from workbench.record.schema import records
from workbench.views import figures, sheets, summary
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.pages.site import Site
from workbench.views.sheets.columns import Row, Sheet, words

_MEASURES = {
    "ratio": "Time over the baseline's",
    "time": "Time",
    "memory": "Memory",
    "compile": "Compile time",
}
_EXPLAINED = {
    "ratio": "Beside each piece is its time in a step under the baseline. Whiskers are 95% intervals.",
    "time": "Each piece's time by its calls in a step. Whiskers are its ratio's 95% interval, to scale.",
    "memory": "The whole step's peak counts parameters and inputs. A piece's is what that phase adds.",
    "compile": "Equal pieces are compiled once.",
}


def backends_view(site: Site, run: AnalyzedRun) -> View:
    if not is_profiled(run):
        return [
            blocks.note(
                "The workbench timed no backends in this run. For that, use wb.profile or %workbench."
            )
        ]
    if run.timings.empty:
        why = "No graph was measured" if run.meta["backends"] else "This run has no backends"
        return [
            blocks.note(
                f"{why}, so there is nothing to compare. The summary and the graphs say what was seen."
            )
        ]
    measures = list(_MEASURES)[not summary.has_ratios(run) :]
    phases = [None, *["forward", "backward"] * bool((run.timings["phase"] == "backward").any())]

    def drawn(measure: int, phase: int = 0) -> View:
        name = measures[measure]
        figure = figures.backends(run, name, phase=phases[phase])
        return [
            blocks.note(f"{_EXPLAINED[name]} Click a bar for its source."),
            blocks.chart(figure, _MEASURES[name]),
        ]

    controls = [blocks.control("Show", map(_MEASURES.__getitem__, measures))]
    controls += [blocks.control("Phase", [name or "both" for name in phases])] * (len(phases) > 1)
    offered = itertools.product(*(range(len(control["options"])) for control in controls))
    return [
        blocks.choice(site, controls, offered, drawn),
        *blocks.section("Failed or skipped", _failures(run), folded=True),
        *blocks.section("When compiling pays", sheets.run.paybacks(run), _startup(run)),
        *blocks.section(
            "Subgraphs by backend",
            sheets.run.timings(run, in_full=True),
            "×4 marks four equal pieces, measured once.",
            folded=True,
        ),
        *blocks.section("Cuts, checkpoints and the best mix", sheets.run.contrasts(run)),
        *blocks.section("Compile time by phase", sheets.compiles.phases(run)),
    ]


def _failures(run: AnalyzedRun) -> Sheet:
    """One row for each backend and reason."""
    whole = [{**row, "title": "the whole"} for row in records(run.totals) if row["basis"] == "step"]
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


def _startup(run: AnalyzedRun) -> str:
    times = [
        f"{units.seconds(s)} for {name}"
        for name, s in run.meta.get("backend_startup_s", {}).items()
        if s > 0.1
    ]
    besides = f" Not counted is what a backend needs once to start: {', '.join(times)}." * bool(times)
    return f"Compile time over the saving in a step, with the 95% interval.{besides}"
