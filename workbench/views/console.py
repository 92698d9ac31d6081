"""Basic terminal output and the list of runs. It doesn't import pandas, so that listing is quick.

All text is passed to rich as `Text`, so that brackets in a name are never read as markup.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from workbench.record.run import StoredRun
from workbench.record.store import listing

STYLES = {"faster": "green", "error": "red", "warning": "yellow", "info": "cyan"}
STYLES |= dict.fromkeys(("slower", "mismatch", "failed", "oom"), "red")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 160


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, highlight=False, force_jupyter=False)
    if not made.is_terminal:
        made.width = max(made.width, _PIPE_WIDTH)
    return made


def plain(text: str, style: str = "") -> Text:
    """Text that is printed literally, with control characters shown as escapes."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), style)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title, is_number in zip(titles, numeric or [False] * len(titles), strict=True):
        no_wrap = is_number or title == "Id"
        made.add_column(
            plain(title), justify="right" if is_number else "left", overflow="fold", no_wrap=no_wrap
        )
    for row in rows:
        cells = zip(titles, row, strict=True)
        made.add_row(
            *(plain(cell, STYLES.get(cell, "") if title == "Verdict" else "") for title, cell in cells)
        )
    return made


def print_listing(out: Console, runs: Sequence[StoredRun]) -> None:
    tags = ["tags"] if any(run.tags for run in runs) else []
    names = ("id", "name", *tags, "status", "device", "headline")
    rows = [[str(row[name] or "") for name in names] for row in map(listing, runs)]
    out.print(table([name.capitalize() for name in names], rows))
