"""Prints the results as a table, and writes them as JSON."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpu_check.runner import Result

_STYLES = {"pass": "green", "fail": "bold red", "skipped": "dim", "not judged": "yellow"}
_LOG_WIDTH = 150


def print_table(results: Sequence[Result]) -> None:
    texts = (Column(title, overflow="fold") for title in ("subject", "expected", "measured"))
    table = Table(Column("check", no_wrap=True), *texts, Column("verdict", no_wrap=True))
    for result in results:
        for row in result.rows:
            cells = map(Text, (result.part.check, row.subject, row.expected, row.measured))
            table.add_row(*cells, Text(row.verdict, _STYLES[row.verdict]))
        table.add_section()
    Console(width=None if sys.stdout.isatty() else _LOG_WIDTH).print(table)
    counts: Counter[str] = Counter(row.verdict for result in results for row in result.rows)
    print("Rows: " + ", ".join(f"{counts[verdict]} {verdict}" for verdict in _STYLES) + ".")
    for result in results:
        if result.has_failed:
            print(f"{result.part.name} failed. Its log is {result.log}")


def write_json(
    path: Path, about: Mapping[str, object], results: Sequence[Result], *, is_complete: bool
) -> None:
    document = {
        **about,
        "complete": is_complete,
        "passed": is_complete and not any(result.has_failed for result in results),
        "processes": [
            {"name": result.part.name, "duration_s": round(result.duration_s, 1), "log": result.log.name}
            for result in results
        ],
        "rows": [
            {"check": result.part.check, **dataclasses.asdict(row)}
            for result in results
            for row in result.rows
        ],
    }
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
