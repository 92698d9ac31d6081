"""Parses stack traces, and tells the user's code apart from that of libraries, torch and Python."""

from __future__ import annotations

import re
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1]) + "/"
_COMPAT = _PACKAGE + "compat/"
_DEMO_MODEL = _PACKAGE + "demo.py"
ROUTING_FILE = _COMPAT + "dynamo/routing.py"
"""The file whose frames lie between the callers of a compiled function and Dynamo."""
_REPLAY = _PACKAGE + "watch/sample_tracing.py", "replayed_call"
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + "/", "<frozen")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/(\w+)")


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    function: str


def function_name(code_name: str) -> str:
    """The user's name for a function, or for the part of it that resumes after a break."""
    while resumed := _RESUMED.fullmatch(code_name):
        code_name = resumed[1]
    return code_name


def current_stack() -> list[SourceLine]:
    """The frames that are running, outermost first."""
    return [
        SourceLine(frame.f_code.co_filename, line, function_name(frame.f_code.co_name))
        for frame, line in traceback.walk_stack(sys._getframe(1))  # noqa: SLF001
    ][::-1]


def inside_the_replay(stack: Sequence[SourceLine]) -> list[SourceLine]:
    """Drops the frames that led to a sample's replay, if there are any. The real call had others."""
    starts = (n + 1 for n, frame in enumerate(stack) if (frame.file, frame.function) == _REPLAY)
    return list(stack[max(starts, default=0) :])


def frames_in(text: str) -> list[SourceLine]:
    """The frames of a formatted traceback, outermost first."""
    return [SourceLine(file, int(line), function_name(name)) for file, line, name in _FRAME.findall(text)]


def parse_stack(text: str) -> list[SourceLine]:
    """Like `frames_in`, but leaves out torch's own frames unless there are no others."""
    frames = frames_in(text)
    return [frame for frame in frames if not is_torch_file(frame.file)] or frames


def is_torch_file(file: str) -> bool:
    """Whether the file is part of the loaded torch, or of the workbench's patches to it."""
    folders = (f"{folder}/" for folder in getattr(sys.modules.get("torch"), "__path__", ()))
    return file.startswith((*folders, _COMPAT))


def library_of(file: str) -> str | None:
    """The installed package that the file belongs to."""
    return names[-1] if (names := _INSTALLED.findall(file)) else None


def is_machinery(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and library_of(file) is None
    return is_standard or is_torch_file(file) or (file.startswith(_PACKAGE) and file != _DEMO_MODEL)


def innermost(stack: Sequence[SourceLine]) -> SourceLine | None:
    """The last line that is the user's or a library's."""
    return next((frame for frame in reversed(stack) if not is_machinery(frame.file)), None)


def innermost_own(stack: Sequence[SourceLine]) -> SourceLine | None:
    """The last line of the user's own code. If all of it is installed, a library's line counts too."""
    return innermost([frame for frame in stack if library_of(frame.file) is None]) or innermost(stack)


def calling_line() -> SourceLine | None:
    """The line that called into torch or the workbench."""
    for frame, line in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "workbench", "contextlib"):
            return SourceLine(frame.f_code.co_filename, line, function_name(frame.f_code.co_name))
    return None
