"""The notebook widget. Its state is a few kilobytes, and everything else is sent on request."""

from __future__ import annotations

import functools
import hashlib
import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import anywidget
import traitlets
from IPython.display import display

from workbench import units
from workbench.analysis.run import AnalyzedRun
from workbench.errors import WorkbenchError, describe
from workbench.views import assets, report, summary, terminal
from workbench.views.pages.first_page import first_page
from workbench.views.pages.site import Site, encoded
from workbench.views.selection import EMPTY_SELECTION, complete_selection
from workbench.views.subjects import Subject, without_live_state

_WIDGETS: weakref.WeakKeyDictionary[Subject, tuple[Workbench, object]] = weakref.WeakKeyDictionary()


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
    selection = traitlets.Dict(default_value=EMPTY_SELECTION).tag(sync=True)

    def __init__(self, site: Site, address: str, static: Callable[[], dict[str, str]]) -> None:
        """`address` names the first page. `static` returns the output to show when there is no kernel."""
        self._clicked: object = None
        self._run: AnalyzedRun | None = None
        super().__init__(_token=secrets.token_hex(6))
        self._site, self._first_page, self._static = site, address, static
        if (exportable := site.exportables.get(address)) and isinstance(exportable.subject, AnalyzedRun):
            self._run = exportable.subject
        self._requests: dict[str, Callable[..., bytes]] = {
            "hello": self._hello,
            "app": lambda: assets.gzipped(_app()),
            "plotly": assets.gzipped_plotly,
            "document": lambda address: assets.gzipped(site.document(address)),
            "export": self._export,
        }
        self.on_msg(self._handle_request)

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
        static = self._static()
        hidden_when_live = f'<div class="wb-static-{self._token}">{static["text/html"]}</div>'
        display({**static, "text/html": hidden_when_live}, raw=True)
        data, metadata = self._repr_mimebundle_()  # type: ignore[misc]
        display({**data, "text/plain": ""}, metadata=metadata, raw=True)


def widget_of(subject: Subject, plan: object = None) -> Workbench:
    """Reuses one widget for each subject, so `selection` reflects a click wherever the subject is shown."""
    widget, its_plan = _WIDGETS.get(subject, (None, None))
    if widget is None or widget.comm is None or (plan is not None and plan is not its_plan):
        # A widget lives as long as the kernel, so it must not keep a run's real inputs alive.
        shown, site = without_live_state(subject), Site(is_live=True)

        def static() -> dict[str, str]:
            text = terminal.summary_text(shown) if isinstance(shown, AnalyzedRun) else repr(shown)
            return {"text/html": summary.summary_html(shown), "text/plain": text}

        widget = Workbench(site, first_page(site, shown, plan), static)
        _WIDGETS[subject] = widget, plan
    return widget
