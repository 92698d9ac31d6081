"""Builds the `sources` table: the code around each line that a run refers to, as it was during the run."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import pandas as pd

from workbench import units
from workbench.record.schema import make_table

_QUOTED = re.compile(r"^ *# File: (.*?):(\d+) in .*?, code: (.*)$", re.MULTILINE)
_IN_A_FUNCTION, _OUTSIDE = 60, 2
"""The most lines to keep on each side of a line. The rest of the user's script stays out of reports."""
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")


def quoted_lines(graph: str) -> dict[tuple[str, int], str]:
    """Returns the source code that FX code quotes, by file and line. This includes checkpointed regions."""
    return {(file, int(line)): code for file, line, code in _QUOTED.findall(graph)}


def sources_table(tables: Mapping[str, pd.DataFrame], more: Iterable[tuple[str, int]] = ()) -> pd.DataFrame:
    named: dict[str, set[int]] = defaultdict(set)
    for file, line in more:
        named[file].add(line)
    for table in tables.values():
        for columns in (["file", "line"], ["caller_file", "caller_line"]):
            if columns[0] in table:
                for file, line in table[columns].dropna().drop_duplicates().itertuples(index=False):
                    named[file].add(int(line))
    return make_table("sources", (row for file, lines in named.items() for row in _rows(file, lines)))


def _rows(file: str, named: Iterable[int]) -> Iterator[dict[str, object]]:
    lines = linecache.getlines(file)  # linecache also has the cells of a notebook.
    functions = _functions("".join(lines))
    kept: set[int] = set()
    # A library's function is kept whole. Its docstring alone can be longer than the limit.
    reach = len(lines) if _INSTALLED.search(file) else _IN_A_FUNCTION
    for line in named:
        around = [(first, last) for first, last in functions if first <= line <= last]
        first, last = max(around, default=(line - _OUTSIDE, line + _OUTSIDE))
        kept.update(range(max(first, line - reach, 1), min(last, line + reach) + 1))
    names = {
        line: name for (first, last), name in sorted(functions.items()) for line in range(first, last + 1)
    }
    for line in sorted(line for line in kept if line <= len(lines)):
        text = units.printable(lines[line - 1].rstrip("\r\n"))
        yield {"file": file, "line": line, "text": text, "function": names.get(line)}


@functools.lru_cache(maxsize=32)
def _functions(text: str) -> dict[tuple[int, int], str]:
    """Returns the qualified name of each function, by its first and last line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already warned about invalid escapes in this file.
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found, pending = {}, list[tuple[ast.AST, str]]([(tree, "")])
    while pending:
        node, name = pending.pop()
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            name = f"{name}.{node.name}" if name else node.name
            if not isinstance(node, ast.ClassDef):
                found[node.lineno, node.end_lineno or node.lineno] = name
        pending += [(child, name) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return found
