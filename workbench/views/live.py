"""Shows a run in a notebook while it is measured."""

from __future__ import annotations

import time
from pathlib import Path

from workbench.analysis.run import AnalyzedRun
from workbench.errors import WorkbenchError
from workbench.views.pages import blocks
from workbench.views.pages.site import Site
from workbench.views.widget import Workbench

# A state of the run is skipped if drawing has taken more than this time, plus this share of the wait.
_FREE_S, _SHARE_OF_THE_WAIT = 3.0, 0.05


class LiveView:
    """One widget, which opens before there is a run, and is given each new state of it."""

    def __init__(self) -> None:
        site = Site(is_live=True)
        note = [blocks.note("The run has begun. Results appear here as soon as they are measured.")]
        page = blocks.page("Profiling", "", {"Summary": site.link(lambda: note)}, (), exports=False)
        self._widget = Workbench(site, site.link(lambda: page), lambda: {"text/html": "", "text/plain": ""})
        self._widget.open_live()
        self._start_s, self._drawing_s = time.perf_counter(), 0.0

    def update(self, folder: Path) -> None:
        start_s = time.perf_counter()
        if self._drawing_s <= _FREE_S + _SHARE_OF_THE_WAIT * (start_s - self._start_s):
            self._widget.turn_to(AnalyzedRun(folder), is_measuring=True)
            self._drawing_s += time.perf_counter() - start_s

    def close(self, folder: Path | None) -> None:
        """The widget stays as the run's own, unless no run was stored."""
        if folder is None:
            self._widget.remove()
            return
        try:
            self._widget.turn_to(AnalyzedRun(folder), is_measuring=False)
        except WorkbenchError:  # This must not replace an error that has ended the run.
            self._widget.remove()
