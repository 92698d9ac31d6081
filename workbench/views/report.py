"""The summary as HTML, and the report: one file that needs no network and no kernel."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd
from markupsafe import Markup

from workbench.errors import WorkbenchError
from workbench.record.run import Run, is_profiled
from workbench.record.schema import records
from workbench.views import compile_sheets, memory_sheets, rank_sheets, sheets, trace_sheets

if TYPE_CHECKING:
    from workbench.analysis.diff import Diff

Listings = list[tuple[str, dict[str, Markup]]]
_ROWS_IN_A_NOTEBOOK, _ROWS_IN_A_REPORT = 8, 50
PLOT_CONFIG = {"displaylogo": False, "responsive": True, "showSendToCloud": False, "displayModeBar": False}
_PATH = re.compile(
    r"""(?<![\w)\]])(?:[A-Za-z]:\\|~?/|\.{1,2}/)(?:[^\s'"()<>:,/\\]+[/\\])+[^\s'"()<>:,]*|[\w.-]+\.py:\d+"""
)


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("workbench.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _summary(run: Run) -> dict[str, Any]:
    status = "" if run.meta["status"] == "complete" else f" · {run.meta['status']}"
    memory_peaks = [] if is_profiled(run) else [memory_sheets.peaks(run), memory_sheets.segments(run)]
    return {
        "title": run.name,
        "about": f"{run.name} · {run.id}{status}",
        "headline": run.meta.get("headline", ""),
        "context": sheets.context(run),
        "tables": [sheets.totals(run), rank_sheets.ranks(run), trace_sheets.steps(run), *memory_peaks],
        "findings": sheets.findings_of(run),
    }


def _diff_summary(diff: Diff, findings: pd.DataFrame) -> dict[str, Any]:
    return {
        "title": f"{diff.a} → {diff.b}",
        "about": " · ".join(["diff", "paired" if diff.paired else "unpaired", *["partial"] * diff.partial]),
        "headline": f"{diff.a} → {diff.b}",
        "context": [],
        "tables": [trace_sheets.diff_summary(diff)],
        "findings": sheets.findings(findings),
    }


def summary_html(run: Run) -> str:
    sheet = memory_sheets.owners if len(run.memory) else trace_sheets.ops
    largest = None if is_profiled(run) else sheet(run, _ROWS_IN_A_NOTEBOOK)
    return _templates().get_template("notebook.html").render(_summary(run), shown=3, largest=largest)


def diff_summary_html(diff: Diff) -> str:
    nodes = diff.nodes.head(_ROWS_IN_A_NOTEBOOK)
    largest = (
        trace_sheets.diff_nodes(nodes) if len(nodes) else trace_sheets.diff_ops(diff.ops, _ROWS_IN_A_NOTEBOOK)
    )
    summary = _diff_summary(diff, diff.findings)
    return _templates().get_template("notebook.html").render(summary, shown=4, largest=largest)


def default_file_name(run: Run) -> str:
    return (re.sub(r"[^\w.-]+", "-", run.name).strip(".-")[:60] or "report") + ".html"


def write_report(run: Run, path: Path, *, source: bool) -> Path:
    from workbench.views import figures

    whole, run = run, run.rank()
    if not source:
        whole = Run(whole.path)
        run = whole.rank(run.meta.get("rank_id"))
        whole.findings, whole.totals = _without_source(whole.findings), _without_source(whole.totals)
        for name in ("graphs", "subgraphs", "timings", "totals", "contrasts", "findings", "memory"):
            setattr(run, name, _without_source(getattr(run, name)))
        compile_sheets.hide_source(run, _without_source)
    sections = {
        "Subgraphs by backend": sheets.timings(run),
        "Cuts, checkpoints and the best mix": sheets.contrasts(run),
        "Costliest operators and kernels": trace_sheets.ops(
            run, _ROWS_IN_A_REPORT if "imported" in run.meta else 12
        ),
        **({"Peak memory": memory_sheets.peaks(run)} if is_profiled(run) else {}),
        "Optimizer state": memory_sheets.optimizers(run),
        "Alive at the peak": memory_sheets.owners(run, 20),
        "Costliest modules, run eagerly": memory_sheets.modules(run, 30),
        **compile_sheets.sections(run),
        "Graphs": sheets.graphs(run),
        "How the graphs were split": sheets.subgraphs(run),
    }
    charts = {"Backends": figures.backends(run)} if is_profiled(run) else {}
    if "estimated" in run.meta and len(run.meta["backends"]) > 1:
        charts.update({f"Memory under {name}": figures.memory(run, name) for name in run.meta["backends"]})
    elif len(run.memory):
        charts["Memory"] = figures.memory(run)
    return _write_page(
        path, _summary(whole), charts, sections, _listings(run) if source and is_profiled(run) else []
    )


def write_diff_report(diff: Diff, path: Path, *, source: bool) -> Path:
    from workbench.views import figures

    def table(name: str) -> pd.DataFrame:
        return getattr(diff, name) if source else _without_source(getattr(diff, name))

    sections = {
        "By FX node": trace_sheets.diff_nodes(table("nodes").head(_ROWS_IN_A_REPORT)),
        "By module": trace_sheets.diff_modules(diff.modules.head(_ROWS_IN_A_REPORT)),
        "By operator and kernel": trace_sheets.diff_ops(table("ops"), _ROWS_IN_A_REPORT),
        "By call tree": trace_sheets.diff_calls(table("calls"), _ROWS_IN_A_REPORT),
        "Alive at the peak": memory_sheets.diff_owners(table("memory").head(_ROWS_IN_A_REPORT)),
        "Graph breaks": trace_sheets.diff_breaks(table("breaks")),
        "Recompiles": trace_sheets.diff_recompiles(table("recompiles")),
        "Environment": trace_sheets.diff_environment(diff),
    }
    titles = {"graph": "FX graph", "generated": "Generated code"}
    listings = [
        (f"{row['label']}: {titles[row['what']]}", {"": _highlighted(row["text"], "diff")})
        for row in (records(diff.code) if source else ())
    ]
    charts = {"Largest changes": figures.changes(diff)} if len(diff.ops) else {}
    return _write_page(path, _diff_summary(diff, table("findings")), charts, sections, listings)


def _write_page(
    path: Path,
    summary: Mapping[str, Any],
    charts: Mapping[str, Any],
    sections: Mapping[str, sheets.Sheet],
    listings: Listings,
) -> Path:
    from plotly.offline import get_plotlyjs
    from pygments.formatters import HtmlFormatter

    def code_css(style: str) -> Markup:
        return Markup(HtmlFormatter(style=style, nobackground=True).get_style_defs(".code"))

    page = (
        _templates()
        .get_template("report.html")
        .render(
            summary,
            shown=12,
            sections=sections,
            listings=listings,
            charts={title: json.loads(figure.to_json()) for title, figure in charts.items()},
            plot_config=PLOT_CONFIG,
            plotly_js=Markup(get_plotlyjs() if charts else ""),
            light_code_css=code_css("default"),
            dark_code_css=code_css("github-dark"),
        )
    )
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise WorkbenchError(f"Can't write the report to {path}: {error.strerror}") from error
    return path


def _highlighted(text: str, language: str) -> Markup:
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import get_lexer_by_name

    return Markup(highlight(text, get_lexer_by_name(language), HtmlFormatter(cssclass="code")))


def _listings(run: Run) -> Listings:
    """For each distinct subgraph, its FX text and what each backend made of it."""
    listings = []
    for row in records(run.subgraphs):
        if row["subgraph"] != row["measured_as"]:
            continue
        texts = {"FX graph": run.code(row["subgraph"])}
        ran = run.timings[
            (run.timings["subgraph"] == row["subgraph"]) & run.timings["status"].isin(["ok", "mismatch"])
        ]
        for backend in ran["backend"].unique():
            if (text := run.code(row["subgraph"], backend)) != texts["FX graph"]:
                texts[f"Generated by {backend}"] = text
        pages = {title: _highlighted(text, "python") for title, text in texts.items()}
        listings.append((f"{row['subgraph']} {row['label']}", pages))
    return listings


def _without_source(table: pd.DataFrame) -> pd.DataFrame:
    """With no files, code or Python frames, and no paths inside messages."""
    if "kind" in table:
        table = table[table["kind"] != "python"]
    hidden = {"file", "line", "detail", "guard", "frames", *(["code"] if "reason" in table else [])}
    table = table.assign(**dict.fromkeys(hidden & set(table.columns)))
    for column in {"error", "message", "fix", "reason", "name"} & set(table.columns):
        table[column] = table[column].map(lambda text: _PATH.sub("[path]", text), na_action="ignore")
    return table
