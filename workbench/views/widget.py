"""The notebook widget. Its state is a few kilobytes, and everything else is sent on request."""

from __future__ import annotations

import functools
import hashlib
import secrets
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.errors import WorkbenchError, describe
from workbench.views import assets, report, summary, terminal
from workbench.views.pages.first_page import first_page
from workbench.views.pages.site import Site, encoded
from workbench.views.pushed import first_documents
from workbench.views.selection import EMPTY_SELECTION, complete_selection
from workbench.views.subjects import Subject, without_live_state

_WIDGETS: weakref.WeakKeyDictionary[Subject, tuple[Workbench, object]] = weakref.WeakKeyDictionary()
_LIVE_WIDGETS: weakref.WeakValueDictionary[Path, Workbench] = weakref.WeakValueDictionary()
"""The widgets that showed a run while it was measured, by its folder, until that run asks for its widget."""


@functools.cache
def _send_plotly() -> bytes:
    return assets.gzipped_plotly()


@functools.cache
def _app() -> bytes:
    return encoded({"script": assets.app_script(), "style": assets.app_style()})


class Workbench(anywidget.AnyWidget):
    """The interactive views. `selection` is a dict of what is selected, which you can observe and set.

    >>> run.show().selection["subgraph"]
    >>> run.show().selection = {"subgraph": "g0.s1"}
    """

    _esm = assets.read_app_file("widget.js")
    _token = traitlets.Unicode().tag(sync=True)
    # While a cell runs, its kernel answers no request. These hold the answers that a live run needs.
    _scripts = traitlets.Dict().tag(sync=True)
    _pushed = traitlets.Dict().tag(sync=True)
    selection = traitlets.Dict(default_value=EMPTY_SELECTION).tag(sync=True)

    def __init__(self, site: Site, address: str, static: Callable[[], dict[str, str]]) -> None:
        """`address` names the first page. `static` returns the output to show when there is no kernel."""
        self._clicked: object = None
        self._run: AnalyzedRun | None = None
        super().__init__(_token=secrets.token_hex(6))
        self._outputs: list[Any] = []
        self._live_in_cell: int | None = None
        self._set_page(site, address, static)
        self._requests: dict[str, Callable[..., bytes]] = {
            "hello": self._hello,
            "app": lambda: assets.gzipped(_app()),
            "plotly": _send_plotly,
            "document": lambda address: assets.gzipped(self._site.document(address)),
            "export": self._export,
        }
        self.on_msg(self._handle_request)

    def _set_page(self, site: Site, address: str, static: Callable[[], dict[str, str]]) -> None:
        self._site, self._first_page, self._static = site, address, static
        if (exportable := site.exportables.get(address)) and isinstance(exportable.subject, AnalyzedRun):
            self._run = exportable.subject

    def open_live(self) -> None:
        """Displays the widget while the kernel is busy."""
        is_needed = not _send_plotly.cache_info().currsize  # The browser keeps it for all widgets.
        self._scripts = {
            kind: self._requests[kind]() for kind in (("app", "plotly") if is_needed else ("app",))
        }
        self._push(is_measuring=True)
        self._ipython_display_()
        self._live_in_cell = _cell_number()

    def turn_to(self, run: AnalyzedRun, *, is_measuring: bool) -> None:
        """Shows a newer state of a live run. After the last, this is the widget that the run has."""
        self._set_page(*_page_of(run, None))
        self._push(is_measuring=is_measuring)
        if not is_measuring:
            self._scripts, _LIVE_WIDGETS[run.path] = {}, self
            self._outputs[0].update(self._static_output(), raw=True)

    def shows(self, run: AnalyzedRun) -> bool:
        """It doesn't if the run has been renamed or tagged since."""
        return self._run is not None and (self._run.name, self._run.tags) == (run.name, run.tags)

    def remove(self) -> None:
        for output in self._outputs:
            output.update({"text/html": "", "text/plain": ""}, raw=True)
        self.close()

    def _push(self, *, is_measuring: bool) -> None:
        documents = first_documents(self._site, self._first_page)
        self._pushed = {
            "isMeasuring": is_measuring,
            "hello": self._hello(),
            **{f"document {address}": assets.gzipped(content) for address, content in documents.items()},
        }

    def set_state(self, sync_data: Mapping[str, Any]) -> None:
        self._clicked = sync_data.get("selection")
        super().set_state(sync_data)

    @traitlets.validate("selection")
    def _validate_selection(self, proposal: Mapping[str, Any]) -> dict[str, Any]:
        given: dict[str, Any] = proposal["value"]
        return given if given == self._clicked else complete_selection(given, self.selection, self._run)

    def _hello(self) -> bytes:
        version = hashlib.sha256(_app()).hexdigest()[:16]
        return assets.gzipped(encoded({"firstPage": self._first_page, "version": version}))

    def _export(self, address: str, source: bool) -> bytes:
        chosen = self._site.exportables[address]
        page = report.report_html(chosen.subject, source=source, plan=chosen.plan)
        return assets.gzipped(
            encoded({"name": report.default_file_name(chosen.subject, source=source), "html": page.decode()})
        )

    def _handle_request(self, _widget: object, message: Mapping[str, Any], _buffers: object) -> None:
        try:
            self.send({"id": message["id"]}, [self._requests[message["kind"]](*message["arguments"])])
        except Exception as error:  # An error raised here would reach only the front end's log.
            why = str(error) if isinstance(error, WorkbenchError) else describe(error)
            self.send({"id": message["id"], "error": units.printable(why)})

    def _ipython_display_(self) -> None:
        """Displays the summary as a separate output: a saved notebook ignores HTML in a widget's output."""
        live_in_cell, self._live_in_cell = self._live_in_cell, None
        if live_in_cell is not None and live_in_cell == _cell_number():  # This cell shows it already.
            return
        data, metadata = self._repr_mimebundle_()  # type: ignore[misc]
        can_change = {"display_id": True} if self._pushed.get("isMeasuring") else {}
        self._outputs = [
            display(self._static_output(), raw=True, **can_change),
            display({**data, "text/plain": ""}, metadata=metadata, raw=True, **can_change),
        ]

    def _static_output(self) -> dict[str, str]:
        static = self._static()
        return {**static, "text/html": f'<div class="wb-static-{self._token}">{static["text/html"]}</div>'}


def _cell_number() -> int | None:
    return getattr(get_ipython(), "execution_count", None)


def widget_of(subject: Subject, plan: object = None) -> Workbench:
    """Reuses one widget for each subject, so `selection` reflects a click wherever the subject is shown."""
    widget, its_plan = _WIDGETS.get(subject, (None, None))
    if widget is None and isinstance(subject, AnalyzedRun):
        widget = _LIVE_WIDGETS.pop(subject.path, None)
        if widget is not None and widget.shows(subject):
            _WIDGETS[subject] = widget, None
        else:
            widget = None
    if widget is None or widget.comm is None or (plan is not None and plan is not its_plan):
        # A widget lives as long as the kernel, so it must not keep a run's real inputs alive.
        widget = Workbench(*_page_of(without_live_state(subject), plan))
        _WIDGETS[subject] = widget, plan
    return widget


def _page_of(subject: Subject, plan: object) -> tuple[Site, str, Callable[[], dict[str, str]]]:
    def static() -> dict[str, str]:
        text = terminal.summary_text(subject) if isinstance(subject, AnalyzedRun) else repr(subject)
        return {"text/html": summary.summary_html(subject), "text/plain": text}

    site = Site(is_live=True)
    return site, first_page(site, subject, plan), static
