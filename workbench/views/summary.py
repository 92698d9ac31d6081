"""The static HTML summary, which a saved notebook shows, and a report too when scripts are disabled."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
import plotly.graph_objects as go

from workbench import units
from workbench.analysis.comparison import ComparisonTable
from workbench.analysis.diff import DiffTables
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.results import VariantResults
from workbench.record.run import has_variants, is_compile_log, is_profiled
from workbench.views import figures, sheets, static_svg
from workbench.views.figures import compile_times
from workbench.views.recipes import recipe_of
from workbench.views.sentences import sentences, stored_headline
from workbench.views.sheets.columns import Row, Sheet
from workbench.views.subjects import Subject

_ROWS, _FINDINGS = 8, 3


@functools.cache
def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("workbench.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def about(subject: Subject) -> str:
    if isinstance(subject, DiffTables):
        kind = "diff · paired" if subject.paired else "diff · unpaired"
        return f"{kind} · partial" if subject.partial else kind
    if isinstance(subject, ComparisonTable):
        return "comparison"
    parts = [subject.id, *subject.tags]
    if "rank_id" in subject.meta:
        parts.append(f"rank {subject.meta['rank_id']}")
    if subject.meta["status"] != "complete":
        parts.append(subject.meta["status"])
    return " · ".join(parts)


def title(subject: Subject) -> str:
    if isinstance(subject, DiffTables):
        return f"{subject.a} → {subject.b}"
    return units.counted(len(subject.runs), "run") if isinstance(subject, ComparisonTable) else subject.name


def headline(run: AnalyzedRun) -> str:
    return run.meta.get("headline") or "Nothing was measured."


def rank_overview(run: AnalyzedRun) -> Sheet:
    return sheets.compile_logs.ranks(run) if is_compile_log(run) else sheets.ranks.overview(run)


def tables(run: AnalyzedRun, *, with_overview: bool = True) -> list[Sheet]:
    if has_variants(run):
        return [sheets.variants.overview(VariantResults.of(run))]
    if is_compile_log(run):
        return [rank_overview(run)] if with_overview else []
    peaks = [] if is_profiled(run) else [sheets.memory.peaks(run), sheets.memory.segments(run)]
    return [
        sheets.run.totals(run),
        *([rank_overview(run)] if with_overview else []),
        sheets.ranks.waiting(run),
        sheets.traces.steps(run),
        *([] if is_profiled(run) else [sheets.traces.idle_causes(run)]),
        *peaks,
    ]


def has_ratios(run: AnalyzedRun) -> bool:
    """A ratio exists only where both the baseline and another backend have the status `ok`."""
    timings = run.rank().timings
    return bool((timings["ratio"].notna() & (timings["verdict"] != "baseline")).any())


def main_figure(run: AnalyzedRun) -> tuple[str, go.Figure]:
    if has_variants(run):
        return _figure_of_variants(run)
    if is_compile_log(run):
        return "Compile time by function", compile_times.by_function(run)
    if not is_profiled(run):
        if len(run.memory):
            return "Memory", figures.memory(run)
        return "Costliest operators and kernels", figures.operators(run)
    if run.rank().timings.empty:
        return "Graphs and breaks", figures.graphs(run)
    prefix = "Replays: " if "job" in run.meta else ""
    if has_ratios(run):
        label = f"{prefix}Each subgraph against {run.meta['backends'][0]}, the costliest first"
        return label, figures.backends(run, pieces=_ROWS)
    return f"{prefix}Where the time goes", figures.backends(run, "time", pieces=_ROWS)


def _figure_of_variants(run: AnalyzedRun) -> tuple[str, go.Figure]:
    if "tune" not in run.meta:
        is_sweep = bool(run.meta["benchmark"]["sweep"])
        return "Time of a step", figures.sweep(run) if is_sweep else figures.backends(run, "time")
    if (figure := figures.candidates(run)).data:
        return "Time against memory", figure
    return "Time relative to the code as it stands", figures.backends(run)


def main_measure(compared: ComparisonTable) -> str:
    return "time" if compared.table["time_us"].notna().any() else "memory"


@dataclass(frozen=True)
class Summary:
    """The parts that `templates/summary.html` shows, from top to bottom."""

    about: str
    headline: str = ""
    sentences: Sequence[Row] = ()
    recipe: str = ""
    context: Sequence[str] = ()
    tables: Sequence[Sheet] = ()
    findings: Sequence[Row] = ()
    chart: tuple[str, go.Figure] | None = None
    """The chart's label, and the figure."""
    largest: Sheet | None = None
    real_steps: go.Figure | None = None
    """The chart of a watched job, which comes before all else."""

    def html(self) -> str:
        label, figure = self.chart or ("", None)
        image = static_svg.data_uri(figure) if figure is not None and figure.data else None
        template = templates().get_template("summary.html")
        steps = None if self.real_steps is None else static_svg.data_uri(self.real_steps)
        return units.printable(
            template.render(vars(self), image=image, label=label, steps=steps, shown=_FINDINGS)
        )


def summary_html(subject: Subject) -> str:
    if isinstance(subject, DiffTables):
        return _of_diff(subject).html()
    return (_of_comparison(subject) if isinstance(subject, ComparisonTable) else _of_run(subject)).html()


def _of_run(run: AnalyzedRun) -> Summary:
    recipe, why_hidden = recipe_of(run)
    return Summary(
        f"{run.name} · {about(run)}",
        sentences=sentences(run),
        recipe=recipe,
        context=[*filter(None, [why_hidden]), *stored_headline(run), *sheets.run.context(run)],
        tables=tables(run),
        findings=sheets.run.findings_of(run),
        chart=main_figure(run),
        largest=None if is_profiled(run) else sheets.memory.owners(run, _ROWS),
        real_steps=figures.observed(run) if len(run.rank().observed) else None,
    )


def _of_diff(diff: DiffTables) -> Summary:
    return Summary(
        about(diff),
        title(diff),
        tables=[sheets.diff.summary(diff)],
        findings=sheets.run.findings(diff.findings),
        chart=("Largest changes", figures.changes(diff)),
        largest=sheets.diff.largest(diff, _ROWS),
    )


def _of_comparison(compared: ComparisonTable) -> Summary:
    return Summary(
        about(compared),
        title(compared),
        context=sheets.comparison.caveats(compared),
        tables=[sheets.comparison.all_columns(compared)],
        chart=("Runs by backend", figures.comparison(compared, main_measure(compared))),
    )
