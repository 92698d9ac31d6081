"""A run whose tables and meta hold no code or paths. Views read those, so none has to know what to hide."""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path, PurePath
from typing import ClassVar

import pandas as pd

from workbench.analysis.diff import DiffTables, sides
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.headline import headline as headline_of_variants
from workbench.diagnostics.graph_breaks import own_words
from workbench.errors import WorkbenchError
from workbench.record import parts, places, schema
from workbench.record.run import StoredRun, has_variants
from workbench.views.privacy import columns, findings, meta, variants
from workbench.views.privacy.aliases import Aliases, may_be_a_path
from workbench.views.subjects import Subject, with_runs_reopened

HIDDEN = "This report leaves out code and paths."
_REWORDED = {"findings": ("message", "fix"), "recompiles": ("summary",)}


def without_source(subject: Subject) -> Subject:
    aliases = Aliases()

    class OfOneReport(RedactedRun):
        _aliases = aliases

    subject = with_runs_reopened(subject, OfOneReport)
    if not isinstance(subject, DiffTables):
        return subject
    renamed = (
        dataclasses.replace(side, backend=side.backend and aliases.name(side.backend))
        for side in sides(subject)
    )
    return DiffTables(*renamed)


class RedactedRun(AnalyzedRun):
    """Made by `without_source`. A distributed run joins parts that are redacted already."""

    _aliases: ClassVar[Aliases]

    def __init__(self, path: str | os.PathLike[str], *, _only_rank: int | None = None) -> None:
        super().__init__(path, _only_rank=_only_rank)
        self._original = StoredRun(path, _only_rank=_only_rank)
        stored = self._manifest["meta"]
        own = meta.redacted(stored, self._aliases)
        if has_variants(self):  # Its stored headline may quote swept names and values.
            self.meta = own
            own["headline"] = headline_of_variants(self.totals, self.sweep, own)
        elif headline := stored.get("headline"):
            own["headline"] = findings.sentence(headline, self._quoted) or self._aliases.private(headline)
        self.meta = own
        if self._parts:
            of_ranks = {rank_id: part.meta for rank_id, part in self._parts.items()}
            self.meta = parts.joined_meta({**self._manifest, "meta": own}, of_ranks)

    @property
    def recipe(self) -> str:
        raise WorkbenchError(HIDDEN)

    def code(self, subgraph: str, backend: str | None = None) -> str:
        raise WorkbenchError(HIDDEN)

    def trace_path(self, backend: str | None = None, rank_id: int | None = None) -> Path:
        raise WorkbenchError(HIDDEN)

    def _label(self, name: str, tags: tuple[str, ...]) -> None:
        shown = tuple(tag if meta.is_plain_name(tag) else self._aliases.private(tag) for tag in tags)
        super()._label(name if meta.is_plain_name(name) else self.id, shown)

    def _read_table(self, name: str) -> pd.DataFrame:
        if name == "sources":
            return schema.make_table(name)
        table, aliases = super()._read_table(name), self._aliases
        if self._parts:
            return table
        table = columns.redacted(name, table, aliases, keep=_REWORDED.get(name, ()))
        if name == "sweep":
            table = variants.redacted_sweep(table, self._swept_names, aliases)
        if name == "findings":
            unquote = variants.unquoting(self._original.sweep, self._swept_names, aliases)
            table = table.assign(**{key: table[key].map(unquote, "ignore") for key in _REWORDED[name]})
            rows = (findings.redacted(row, aliases, self._quoted) for row in schema.records(table))
            return schema.make_table(name, rows)
        if name == "recompiles":
            unquoted = table["summary"].map(lambda text: findings.without_quotes(text, aliases), "ignore")
            table = table.assign(summary=unquoted)
        return schema.conform(name, table)

    @property
    def _swept_names(self) -> list[str]:
        return list(self._original.meta.get("benchmark", {}).get("sweep", ()))

    @functools.cached_property
    def _quoted(self) -> dict[str, str]:
        """The hidden texts that the headline and the findings may quote, each with what replaces it."""
        run, aliases = self._original, self._aliases
        names = [*run.meta.get("backends", ()), *run.subgraphs["label"].dropna()]
        quoted = {name: aliases.name(name) for name in names if may_be_a_path(name)}
        for error in run.totals["error"].dropna():
            quoted[f": {error}"] = ": " + columns.rule_of("totals", "error")(aliases, error)
        for origin in filter(None, (trace.get("origin") for trace in self._manifest["traces"])):
            for template in ("In {},", "{} doesn't", "{} holds"):
                quoted[template.format(origin)] = template.format(aliases.file(origin))
        for row in schema.records(run.breaks):
            if reason := row["reason"]:
                quoted[f"({reason.rstrip('.')})"] = f"({aliases.private(reason)})"
                quoted[own_words(reason, row["detail"])] = aliases.private(reason)
            if subject := row["subject"]:
                quoted[f"`{subject}`"] = aliases.private(subject)
            if file := row["caller_file"]:
                line = row["caller_line"]
                for place in (places.written(file, line, parts=1), f"{PurePath(file).name}:{line}"):
                    quoted[f"from {place}"] = f"from {places.written(aliases.file(file), line)}"
        return quoted
