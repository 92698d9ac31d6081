"""Loads the JavaScript and CSS that draw the views: the files in `app/`, and plotly.js."""

from __future__ import annotations

import functools
import gzip
import re
from pathlib import Path

_APP = Path(__file__).parent / "app"
_HOST_SCRIPTS = ("widget.js", "report.js")
_MODULE_SYNTAX = re.compile(r"^import [^;]*;\n|^export ", re.MULTILINE)


def read_app_file(name: str) -> str:
    return (_APP / name).read_text(encoding="utf-8")


@functools.cache
def app_script() -> str:
    """The app's JavaScript, as the body of a function that returns `mount`.

    The files are ES modules, so that each declares what it needs, but they are concatenated with their
    imports removed. So two files must not define the same top-level name, and a file must not use another
    file's names while it loads.
    """
    modules = (
        read_app_file(path.name) for path in sorted(_APP.glob("*.js")) if path.name not in _HOST_SCRIPTS
    )
    return '"use strict";\n' + "".join(_MODULE_SYNTAX.sub("", text) for text in modules) + "return mount;\n"


@functools.cache
def app_style() -> str:
    """`workbench.css`, and then the style sheets of single views."""
    names = sorted(
        (path.name for path in _APP.glob("*.css")), key=lambda name: (name != "workbench.css", name)
    )
    return "".join(map(read_app_file, names))


@functools.cache
def gzipped_plotly() -> bytes:
    from plotly.offline import get_plotlyjs

    return gzipped(get_plotlyjs().encode())


def gzipped(content: bytes) -> bytes:
    return gzip.compress(content, compresslevel=4, mtime=0)
