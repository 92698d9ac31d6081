"""Removes source code and paths from a run, for a report that is written with ``source=False``."""

from __future__ import annotations

import re
from collections.abc import Callable

import pandas as pd

from workbench.analysis.run import AnalyzedRun
from workbench.errors import WorkbenchError
from workbench.record import schema

HIDDEN = "This report leaves out code and paths."
_PART = r"""[^\s'"()<>,/\\]"""
_SUBPATH = rf"(?:[/\\]+{_PART}+)"
# A path is a word with two slashes, or with one slash and a file suffix. It may continue after spaces, as in
# "My Projects/a.py".
_PATH = re.compile(
    rf"(?<!{_PART})(?:{_PART}*{_SUBPATH}{{2,}}|{_PART}*{_SUBPATH}\.[A-Za-z]{_PART}*"
    rf"|{_PART}+\.py(?::\d+|(?=\(\d)))"
    rf"(?:(?: {_PART}+){{1,3}}{_SUBPATH}+)*(?:\(\d+\))?"
)
_LOCATION_COLUMNS = {"file", "line", "caller_file", "caller_line", "frames"}
_BLANKED_COLUMNS = {*_LOCATION_COLUMNS, "detail", "guard", "argument", "old", "new"}
_FREE_TEXT_COLUMNS = {"error", "message", "fix", "reason", "summary", "name", "op", "activity"}
# These findings put the names and values of the user's variables in backticks.
_QUOTING_FINDINGS = ("recompile", "recompile-limit", "recompiled-before")
_QUOTED = re.compile(r"`[^`]*`")


class RedactedRun(AnalyzedRun):
    """A run whose tables have no code or paths. Views read those tables, so none has to know what to hide."""

    def code(self, subgraph: str, backend: str | None = None) -> str:
        raise WorkbenchError(HIDDEN)

    def _read_table(self, name: str) -> pd.DataFrame:
        if name == "sources":
            return schema.make_table(name)
        table = super()._read_table(name)
        table = table.assign(
            **dict.fromkeys((_BLANKED_COLUMNS | ({"code"} if name == "breaks" else set())) & set(table))
        )
        if "kind" in table and "name" in table:  # Python frames stay, as the operators' parents.
            table["name"] = table["name"].mask(table["kind"] == "python", "Python")
        for column in _FREE_TEXT_COLUMNS & set(table):
            table[column] = _replaced(table[column], lambda text: _PATH.sub("[path]", text))
        for column in {"findings": ("message", "fix"), "recompiles": ("summary",)}.get(name, ()):
            unquoted = _replaced(table[column], lambda text: _QUOTED.sub("[hidden]", text))
            table[column] = (
                table[column].mask(table["code"].isin(_QUOTING_FINDINGS), unquoted)
                if "code" in table
                else unquoted
            )
        return schema.conform(name, table)


def _replaced(texts: pd.Series, change: Callable[[str], str]) -> pd.Series:
    return texts.map({text: change(text) for text in texts.dropna().unique()}).astype(texts.dtype)
