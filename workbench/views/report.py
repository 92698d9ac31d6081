"""Writes the report: all views in one HTML file, which needs no kernel and makes no network request."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.views.subjects import Subject

# Smaller documents aren't compressed, so that the user can search the file to see what it reveals.
_LARGEST_PLAIN_BYTES = 200_000


def default_file_name(subject: Subject, *, source: bool = True) -> str:
    from workbench.views.privacy import without_source
    from workbench.views.summary import title

    name = title(subject if source else without_source(subject))
    return (re.sub(r"[^\w.-]+", "-", name).strip(".-")[:60] or "report") + ".html"


def report_html(subject: Subject, *, source: bool, plan: object = None) -> bytes:
    from markupsafe import Markup

    from workbench.views import assets, summary
    from workbench.views.pages.first_page import first_page
    from workbench.views.pages.site import Site
    from workbench.views.privacy import without_source

    def embedded(content: bytes) -> tuple[str, Markup]:
        if len(content) > _LARGEST_PLAIN_BYTES:
            return "application/gzip", Markup(base64.b64encode(assets.gzipped(content)).decode())
        return "application/json", Markup(content.decode().replace("<", "\\u003c"))

    subject, site = subject if source else without_source(subject), Site(is_live=False)
    page = summary.templates().get_template("report.html")
    return page.render(
        title=summary.title(subject),
        summary=Markup(summary.summary_html(subject)),
        first_page=first_page(site, subject, plan),
        documents=[(address, *embedded(content)) for address, content in site.all_documents()],
        plotly=Markup(base64.b64encode(assets.gzipped_plotly()).decode()),
        style=Markup(assets.app_style()),
        app=Markup(assets.app_script()),
        host=Markup(assets.read_app_file("report.js")),
    ).encode(errors="replace")


def write_report(subject: Subject, path: Path, *, source: bool, plan: object = None) -> Path:
    page, path = report_html(subject, source=source, plan=plan), path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    except OSError as error:
        raise WorkbenchError(f"Can't write the report to {path}: {error.strerror}") from error
    return path
