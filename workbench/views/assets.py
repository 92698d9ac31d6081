"""The scripts that draw the views: ours, and plotly's."""

from __future__ import annotations

import functools
import gzip
import re
from pathlib import Path

_APP = Path(__file__).parent / "app"
_HOSTS = ("widget.js", "report.js")
_MODULE_SYNTAX = re.compile(r"^import [^;]*;\n|^export ", re.MULTILINE)


def text_of(name: str) -> str:
    return (_APP / name).read_text(encoding="utf-8")


@functools.cache
def app_script() -> str:
    """The body of a function that returns `mount`.

    The files are modules, so that each says what it needs. They are joined without their imports, and so no
    two may define one name, and none may use another while it loads.
    """
    modules = (text_of(path.name) for path in sorted(_APP.glob("*.js")) if path.name not in _HOSTS)
    return '"use strict";\n' + "".join(_MODULE_SYNTAX.sub("", text) for text in modules) + "return mount;\n"


@functools.cache
def packed_plotly() -> bytes:
    from plotly.offline import get_plotlyjs

    return packed(get_plotlyjs().encode())


def packed(content: bytes) -> bytes:
    return gzip.compress(content, compresslevel=4, mtime=0)
