"""The workbench as a notebook widget. Its state is a few kilobytes: all else is sent when it is asked for."""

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
from workbench.views.pages.front import front_page
from workbench.views.pages.site import Site, encoded
from workbench.views.selection import NOTHING, completed
from workbench.views.subjects import Subject, without_live_state

_WIDGETS: weakref.WeakKeyDictionary[Subject, tuple[Workbench, object]] = weakref.WeakKeyDictionary()


@functools.cache
def _app() -> bytes:
    return encoded({"script": assets.app_script(), "style": assets.text_of("workbench.css")})


class Workbench(anywidget.AnyWidget):
    """`selection` is a dict of what is selected. It can be observed, and set.

    >>> run.show().selection["subgraph"]
    >>> run.show().selection = {"subgraph": "g0.s1"}
    """

    _esm = assets.text_of("widget.js")
    _token = traitlets.Unicode().tag(sync=True)
    selection = traitlets.Dict(default_value=NOTHING).tag(sync=True)

    def __init__(self, site: Site, front: str, static: Callable[[], dict[str, str]]) -> None:
        """`static` gives the output that stands in for the widget where there is no kernel."""
        self._clicked: object = None
        self._run: AnalyzedRun | None = None
        super().__init__(_token=secrets.token_hex(6))
        self._site, self._front, self._static = site, front, static
        if front in site.exportables and isinstance(subject := site.exportables[front].subject, AnalyzedRun):
            self._run = subject
        self._requests: dict[str, Callable[..., bytes]] = {
            "hello": self._hello,
            "app": lambda: assets.packed(_app()),
            "plotly": assets.packed_plotly,
            "document": lambda address: assets.packed(site.document(address)),
            "export": self._export,
        }
        self.on_msg(self._answer)

    def set_state(self, sync_data: Mapping[str, Any]) -> None:
        self._clicked = sync_data.get("selection")
        super().set_state(sync_data)

    @traitlets.validate("selection")
    def _completed(self, proposal: Mapping[str, Any]) -> dict[str, Any]:
        given: dict[str, Any] = proposal["value"]
        return given if given == self._clicked else completed(given, self.selection, self._run)

    def _hello(self) -> bytes:
        version = hashlib.sha256(_app()).hexdigest()[:16]
        return assets.packed(encoded({"front": self._front, "version": version}))

    def _export(self, address: str, source: bool) -> bytes:
        chosen = self._site.exportables[address]
        page = report.report_html(chosen.subject, source=source, plan=chosen.plan)
        return assets.packed(
            encoded({"name": report.default_file_name(chosen.subject), "html": page.decode()})
        )

    def _answer(self, _widget: object, message: Mapping[str, Any], _buffers: object) -> None:
        try:
            self.send({"id": message["id"]}, [self._requests[message["kind"]](*message["arguments"])])
        except Exception as error:  # An error raised here would reach only the front end's log.
            why = str(error) if isinstance(error, WorkbenchError) else describe(error)
            self.send({"id": message["id"], "error": units.printable(why)})

    def _ipython_display_(self) -> None:
        """Two outputs, because a saved notebook ignores HTML that is in a widget's own."""
        static = self._static()
        hidden_when_live = f'<div class="wb-still-{self._token}">{static["text/html"]}</div>'
        display({**static, "text/html": hidden_when_live}, raw=True)
        data, metadata = self._repr_mimebundle_()  # type: ignore[misc]
        display({**data, "text/plain": ""}, metadata=metadata, raw=True)


def widget_of(subject: Subject, plan: object = None) -> Workbench:
    """One for each subject, so that `selection` is what was clicked wherever it was shown."""
    widget, its_plan = _WIDGETS.get(subject, (None, None))
    if widget is None or widget.comm is None or (plan is not None and plan is not its_plan):
        # A widget lives as long as the kernel. It must not keep a run's real inputs alive.
        shown, site = without_live_state(subject), Site(is_live=True)

        def static() -> dict[str, str]:
            text = terminal.summary_text(shown) if isinstance(shown, AnalyzedRun) else repr(shown)
            return {"text/html": summary.summary_html(shown), "text/plain": text}

        widget = Workbench(site, front_page(site, shown, plan), static)
        _WIDGETS[subject] = widget, plan
    return widget
