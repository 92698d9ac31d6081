"""Runs without their source: what a report is made from under ``source=False``."""

from __future__ import annotations

import re
from collections.abc import Callable

import pandas as pd

from workbench.analysis.run import AnalyzedRun
from workbench.errors import WorkbenchError
from workbench.record import schema

HIDDEN = "This report leaves out code and paths."
_PART = r"""[^\s'"()<>,/\\]"""
_DEEPER = rf"(?:[/\\]+{_PART}+)"
# A word with two slashes, or with one and a suffix; then more of it after spaces, as in "My Projects/a.py".
_PATH = re.compile(
    rf"(?<!{_PART})(?:{_PART}*{_DEEPER}{{2,}}|{_PART}*{_DEEPER}\.[A-Za-z]{_PART}*|{_PART}+\.py(?::\d+|(?=\(\d)))"
    rf"(?:(?: {_PART}+){{1,3}}{_DEEPER}+)*(?:\(\d+\))?"
)
_PLACES = {"file", "line", "caller_file", "caller_line", "frames"}
_BLANKED = {*_PLACES, "detail", "guard", "argument", "old", "new"}
_SEARCHED = {"error", "message", "fix", "reason", "summary", "name", "op", "activity"}
# These findings put the names and values of the user's variables in backticks.
_QUOTING = ("recompile", "recompile-limit", "recompiled-before")
_QUOTED = re.compile(r"`[^`]*`")


class BareRun(AnalyzedRun):
    """Whatever is derived from it is clean too, so no view has to know what to hide."""

    def code(self, subgraph: str, backend: str | None = None) -> str:
        raise WorkbenchError(HIDDEN)

    def _read_table(self, name: str) -> pd.DataFrame:
        if name == "sources":
            return schema.make_table(name)
        table = super()._read_table(name)
        table = table.assign(
            **dict.fromkeys((_BLANKED | ({"code"} if name == "breaks" else set())) & set(table))
        )
        if "kind" in table and "name" in table:  # The frames stay, as parents of the operators.
            table["name"] = table["name"].mask(table["kind"] == "python", "Python")
        for column in _SEARCHED & set(table):
            table[column] = _replaced(table[column], lambda text: _PATH.sub("[path]", text))
        for column in {"findings": ("message", "fix"), "recompiles": ("summary",)}.get(name, ()):
            unquoted = _replaced(table[column], lambda text: _QUOTED.sub("[hidden]", text))
            table[column] = (
                table[column].mask(table["code"].isin(_QUOTING), unquoted) if "code" in table else unquoted
            )
        return schema.conform(name, table)


def _replaced(texts: pd.Series, change: Callable[[str], str]) -> pd.Series:
    return texts.map({text: change(text) for text in texts.dropna().unique()}).astype(texts.dtype)
