"""Whose code a line is: the user's own, a library's, or that of Python, torch and the workbench."""

from __future__ import annotations

import re
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

from workbench.compat.graph_meta import SourceLine, function_name, is_torchs

_PACKAGE = str(Path(__file__).parents[1]) + "/"
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + "/", "<frozen")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/(\w+)")


def library_of(file: str) -> str | None:
    """The installed package that the file belongs to."""
    return names[-1] if (names := _INSTALLED.findall(file)) else None


def is_machinery(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and library_of(file) is None
    return is_standard or is_torchs(file) or (file.startswith(_PACKAGE) and not file.endswith("/demo.py"))


def innermost(stack: Sequence[SourceLine]) -> SourceLine | None:
    """The last line that is the user's or a library's."""
    return next((frame for frame in reversed(stack) if not is_machinery(frame.file)), None)


def innermost_own(stack: Sequence[SourceLine]) -> SourceLine | None:
    """The last line that is the user's. Where all their code is installed, the last that is anybody's."""
    return innermost([frame for frame in stack if library_of(frame.file) is None]) or innermost(stack)


def calling_line() -> SourceLine | None:
    """The line that called into torch or the workbench."""
    for frame, line in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "workbench", "contextlib"):
            return SourceLine(frame.f_code.co_filename, line, function_name(frame.f_code.co_name))
    return None
