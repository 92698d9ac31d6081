"""Runs as terminal output."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from workbench.record.run import Run, is_profiled
from workbench.views import compile_sheets, memory_sheets, rank_sheets, sheets, trace_sheets
from workbench.views.console import STYLES, plain, table

if TYPE_CHECKING:
    from workbench.analysis.diff import Diff

_MOST_ROWS = 10
_TOO_WIDE = ("Why", "Nodes", "Stack")


def print_run(out: Console, run: Run, *, subgraphs: bool = True) -> None:
    out.print(plain(f"{run.name} · {run.id} · {run.meta['status']}", "dim"))
    out.print(plain(run.meta.get("headline", ""), "bold"))
    for line in sheets.context(run):
        out.print(plain(line, "dim"))

    shown = (sheets.timings, sheets.contrasts, compile_sheets.phases) if subgraphs else ()
    details = [sheet(run.rank()) for sheet in shown]
    if not is_profiled(run):
        details = [trace_sheets.steps(run), trace_sheets.ops(run, _MOST_ROWS), memory_sheets.peaks(run)]
        details += [memory_sheets.segments(run), memory_sheets.owners(run, _MOST_ROWS)]
    _print_sheets(
        out, [sheets.totals(run), rank_sheets.ranks(run), *details, memory_sheets.optimizers(run.rank())]
    )
    _print_findings(out, sheets.findings_of(run))


def print_diff(out: Console, diff: Diff) -> None:
    out.print(plain(f"{diff.a} → {diff.b}", "bold"))
    _print_findings(out, sheets.findings(diff.findings))
    nodes = diff.nodes.head(_MOST_ROWS)
    changes = trace_sheets.diff_nodes(nodes) if len(nodes) else trace_sheets.diff_ops(diff.ops, _MOST_ROWS)
    owners = memory_sheets.diff_owners(diff.memory.head(0 if changes.rows else _MOST_ROWS))
    _print_sheets(
        out, [trace_sheets.diff_summary(diff), changes, owners, trace_sheets.diff_environment(diff)]
    )


def _print_sheets(out: Console, shown: Sequence[sheets.Sheet]) -> None:
    for sheet in shown:
        if sheet.rows:
            kept = {n: column for n, column in enumerate(sheet.columns) if column.title not in _TOO_WIDE}
            rows = [[row[n] for n in kept] for row in sheet.rows]
            out.print(table([c.title for c in kept.values()], rows, [c.numeric for c in kept.values()]))


def _print_findings(out: Console, findings: Sequence[sheets.Row]) -> None:
    for finding in findings:
        label = plain(f"{finding['severity']}: ", STYLES[finding["severity"]])
        out.print(label + plain(f"{finding['message']} {finding['place']}".strip()))
        if finding["fix"]:
            out.print(plain(f"  {finding['fix']}", "dim"))


def summary_text(run: Run) -> str:
    text = io.StringIO()
    print_run(Console(file=text, width=110, force_jupyter=False, color_system=None), run, subgraphs=False)
    return text.getvalue().rstrip()


def print_examination(out: Console, meta: sheets.Row, rows: Sequence[sheets.Row]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in meta["versions"].items() if version)
    out.print(plain(f"{versions}; {meta['platform']}; {meta['device']} ({meta['device_name']})"))
    columns = [
        sheets.words("Backend", "backend"),
        sheets.words("Verdict", "status"),
        sheets.words("Note", "error"),
    ]
    _print_sheets(out, [sheets.Sheet.of(columns, [*map(dict, rows)])])
