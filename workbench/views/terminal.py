"""Runs as terminal output. All text goes in as `Text`, so that brackets in a name are never markup."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from workbench.record.run import Run, is_profiled
from workbench.record.store import listing
from workbench.views import rank_sheets, sheets

if TYPE_CHECKING:
    from workbench.analysis.diff import Diff

_STYLES = {"faster": "green", "error": "red", "warning": "yellow", "info": "cyan"}
_STYLES |= dict.fromkeys(("slower", "mismatch", "failed", "oom"), "red")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 160
_MOST_ROWS = 10
_TOO_WIDE = ("Why", "Nodes", "Stack")


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, highlight=False, force_jupyter=False)
    if not made.is_terminal:
        made.width = max(made.width, _PIPE_WIDTH)
    return made


def plain(text: str, style: str = "") -> Text:
    """Text that shows as typed, control characters included."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), style)


def print_run(out: Console, run: Run, *, subgraphs: bool = True) -> None:
    out.print(plain(f"{run.name} · {run.id} · {run.meta['status']}", "dim"))
    out.print(plain(run.meta.get("headline", ""), "bold"))
    for line in sheets.context(run):
        out.print(plain(line, "dim"))
    from workbench.views import compile_sheets, memory_sheets, trace_sheets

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
    from workbench.views import memory_sheets, trace_sheets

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
            out.print(_table(sheet.columns, sheet.rows))


def _print_findings(out: Console, findings: Sequence[sheets.Row]) -> None:
    for finding in findings:
        label = plain(f"{finding['severity']}: ", _STYLES[finding["severity"]])
        out.print(label + plain(f"{finding['message']} {finding['place']}".strip()))
        if finding["fix"]:
            out.print(plain(f"  {finding['fix']}", "dim"))


def summary_text(run: Run) -> str:
    text = io.StringIO()
    print_run(Console(file=text, width=110, force_jupyter=False, color_system=None), run, subgraphs=False)
    return text.getvalue().rstrip()


def print_listing(out: Console, runs: Sequence[Run]) -> None:
    names = ("id", "name", *["tags"] * any(run.tags for run in runs), "status", "device", "headline")
    columns = [sheets.Column(name.capitalize(), str, numeric=False) for name in names]
    out.print(_table(columns, [[str(row[name] or "") for name in names] for row in map(listing, runs)]))


def print_examination(out: Console, meta: sheets.Row, rows: Sequence[sheets.Row]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in meta["versions"].items() if version)
    out.print(plain(f"{versions}; {meta['platform']}; {meta['device']} ({meta['device_name']})"))
    columns = [
        sheets.words("Backend", "backend"),
        sheets.words("Verdict", "status"),
        sheets.words("Note", "error"),
    ]
    _print_sheets(out, [sheets.Sheet.of(columns, [*map(dict, rows)])])


def _table(columns: Sequence[sheets.Column], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    kept = [position for position, column in enumerate(columns) if column.title not in _TOO_WIDE]
    columns = [columns[position] for position in kept]
    for column in columns:
        justify = "right" if column.numeric else "left"
        no_wrap = column.numeric or column.title == "Id"
        table.add_column(plain(column.title), justify=justify, overflow="fold", no_wrap=no_wrap)  # type: ignore[arg-type]
    for row in rows:
        cells = zip(columns, (row[position] for position in kept), strict=True)
        table.add_row(
            *(plain(cell, _STYLES.get(cell, "") if c.title == "Verdict" else "") for c, cell in cells)
        )
    return table
