"""Loads dagre, the JavaScript library that lays out the drawn graph.

The layout runs in the browser, because a report must fold and unfold without Python. Netron's wheel holds a
build of dagre that is one file and needs nothing else.
"""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path

_NOTICE = "/*! dagre, as built by Netron. Copyright (c) Chris Pettitt and Lutz Roeder. MIT License. */\n"
_EXPORT = re.compile(r"^export const (\{[^}]*\blayout\b[^}]*\}) =", re.MULTILINE)


@functools.cache
def dagre_script() -> str | None:
    """The body of a function that returns dagre's `layout`, or None if no installed Netron provides it."""
    spec = importlib.util.find_spec("netron")
    if spec is None or spec.origin is None or not (path := Path(spec.origin).with_name("dagre.js")).exists():
        return None
    script, exports = _EXPORT.subn(r"const \1 =", path.read_text(encoding="utf-8"))
    return f'{_NOTICE}"use strict";\n{script}\nreturn layout;\n' if exports == 1 else None
