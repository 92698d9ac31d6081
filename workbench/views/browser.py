"""``browse``: a widget that lists the stored runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workbench import units
from workbench.analysis.comparison import ComparisonTable
from workbench.analysis.diff import DiffTables, sides_between
from workbench.analysis.run import AnalyzedRun
from workbench.errors import WorkbenchError
from workbench.record import labels, store
from workbench.record.store import StorePath
from workbench.views import assets
from workbench.views.pages import blocks
from workbench.views.pages.first_page import first_page
from workbench.views.pages.site import Site, encoded
from workbench.views.sheets.columns import Sheet, words
from workbench.views.summary import Summary
from workbench.views.widget import Workbench

_ROWS_WITHOUT_A_KERNEL = 20


def browse(store: StorePath = None) -> Workbench:
    """Filter the stored runs, open one, diff two or compare many. Rename, tag and delete them."""
    return _Browser(store)


class _Browser(Workbench):
    def __init__(self, folder: StorePath) -> None:
        self._root: Path = store.locate(folder)
        site = Site(is_live=True)
        tabs = {"Runs": site.link(lambda: [{"type": "runs"}])}
        address = site.link(
            lambda: blocks.page("Stored runs", units.printable(self._root), tabs, (), exports=False)
        )
        super().__init__(site, address, self._static_listing)
        actions: dict[str, Callable[..., Any]] = {
            "runs": self._listing,
            "open": self._open,
            "rename": lambda key, name: labels.rename(self._runs([key])[0], name),
            "tag": self._tag,
            "delete": self._delete,
        }
        for kind, act in actions.items():
            self._requests[kind] = lambda *given, act=act: assets.gzipped(encoded(act(*given)))

    def _listing(self) -> dict[str, Any]:
        found, errors = store.scan(self._root, AnalyzedRun)
        rows = [{**store.listing(run), "tags": run.tags, "key": run.path.name} for run in found]
        return {"rows": rows, "errors": [*map(str, errors)]}

    def _runs(self, keys: Sequence[str]) -> list[AnalyzedRun]:
        """Finds runs by folder name, since a copied run keeps its id. Only runs in the store are found."""
        listed = {run.path.name: run for run in store.scan(self._root, AnalyzedRun)[0]}
        if gone := [key for key in keys if key not in listed]:
            raise WorkbenchError(f"The run {gone[0]} is no longer in the store.")
        return [listed[key] for key in keys]

    def _open(self, how: str, keys: Sequence[str]) -> str:
        runs = self._runs(keys)
        if how == "diff":
            older, newer = sorted(runs, key=lambda run: run.meta["created"])
            return first_page(self._site, DiffTables(*sides_between(older, newer, ())))
        return first_page(self._site, ComparisonTable(runs) if how == "compare" else runs[0])

    def _tag(self, keys: Sequence[str], tags: Sequence[str]) -> None:
        """Replaces the tags of a single run. With several runs, adds the tags to those that each has."""
        for run in self._runs(keys):
            labels.tag(run, tags if len(keys) == 1 else [*run.tags, *tags])

    def _delete(self, keys: Sequence[str]) -> None:
        for run in self._runs(keys):
            labels.delete(run)

    def _static_listing(self) -> dict[str, str]:
        found = store.scan(self._root, AnalyzedRun)[0]
        columns = [words(name.capitalize(), name) for name in ("name", "tags", "id", "status", "headline")]
        sheet = Sheet.of(columns, [store.listing(run) for run in found[:_ROWS_WITHOUT_A_KERNEL]])
        count = units.counted(len(found), "stored run")
        return {"text/html": Summary("newest first", count, tables=[sheet]).html(), "text/plain": count}
