"""Runs as terminal output. All text goes in as `Text`, so that brackets in a name are never markup."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from workbench.record.run import Run
from workbench.record.store import listing
from workbench.views import sheets

_STYLES = {"faster": "green", "error": "red", "warning": "yellow", "info": "cyan"}
_STYLES |= dict.fromkeys(("slower", "mismatch", "failed", "oom"), "red")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 160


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
    for sheet in (sheets.totals(run), *([sheets.timings(run), sheets.contrasts(run)] if subgraphs else [])):
        if sheet.rows:
            out.print(_table([c for c in sheet.columns if c.title != "Why"], sheet.rows))
    for finding in sheets.findings(run):
        label = plain(f"{finding['severity']}: ", _STYLES[finding["severity"]])
        out.print(label + plain(f"{finding['message']} {finding['place']}".strip()))
        if finding["fix"]:
            out.print(plain(f"  {finding['fix']}", "dim"))


def summary_text(run: Run) -> str:
    text = io.StringIO()
    print_run(Console(file=text, width=110, force_jupyter=False, color_system=None), run, subgraphs=False)
    return text.getvalue().rstrip()


def print_listing(out: Console, runs: Sequence[Run]) -> None:
    names = ("id", "name", "status", "device", "headline")
    columns = [sheets.Column(name.capitalize(), str, numeric=False) for name in names]
    out.print(_table(columns, [[str(row[name] or "") for name in names] for row in map(listing, runs)]))


def _table(columns: Sequence[sheets.Column], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        justify = "right" if column.numeric else "left"
        table.add_column(column.title, justify=justify, overflow="fold", no_wrap=column.title == "Id")  # type: ignore[arg-type]
    for row in rows:
        cells = zip(columns, row, strict=False)
        table.add_row(
            *(plain(cell, _STYLES.get(cell, "") if c.title == "Verdict" else "") for c, cell in cells)
        )
    return table
