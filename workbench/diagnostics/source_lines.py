"""Parses stack traces, and tells the user's code apart from that of libraries, torch and Python."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_COMPAT = str(_PACKAGE / "compat")
_DEMO_MODEL = str(_PACKAGE / "demo.py")
ROUTING_FILE = str(_PACKAGE / "compat" / "dynamo" / "routing.py")
"""The file whose frames lie between the callers of a compiled function and Dynamo."""
_REPLAY = str(_PACKAGE / "watch" / "sample_tracing.py"), "replayed_call"
_ON_WINDOWS = re.compile(r"[A-Za-z]:[/\\]|\\\\")
_FRAME = re.compile(r'^\s*File "(.*)", line (\d{1,9}), in (.*)$', re.MULTILINE)
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/(\w+)")
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3\.\d+t?/|/[Pp]ython3\d*/[Ll]ib/")


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class LoggedFiles:
    """What a log tells of the files of the process that wrote it."""

    torch_folders: Collection[str]
    quoted: Mapping[tuple[str, int], str]
    """The lines that it quotes, by file and number."""


_logged = contextvars.ContextVar[LoggedFiles | None]("logged_files", default=None)


@contextlib.contextmanager
def of_another_process(files: LoggedFiles) -> Iterator[None]:
    """Inside, paths are those of a log. A local file with the same path may be any file, so none is read."""
    token = _logged.set(files)
    try:
        yield
    finally:
        _logged.reset(token)


def lines_of(file: str) -> list[str]:
    return linecache.getlines(file) if _logged.get() is None else []


def text_at(file: str, line: int) -> str:
    """The line's code, without its indentation. It is empty if it is unknown."""
    logged = _logged.get()
    return (linecache.getline(file, line) if logged is None else logged.quoted.get((file, line), "")).strip()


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


def with_slashes(text: str) -> str:
    """Turns the separators of Windows paths into slashes. It does so on any system, as runs get copied."""
    return text.replace("\\", "/")


@functools.lru_cache(maxsize=4096)
def _comparable(path: str) -> str:
    """Windows ignores the case of a path, and Python doesn't always report the same one."""
    return with_slashes(path).lower() if _ON_WINDOWS.match(path) else path


def _is_inside(file: str, folder: str) -> bool:
    return _comparable(file).startswith(f"{_comparable(folder)}/")


def is_torch_file(file: str) -> bool:
    """Whether the file is part of the loaded or the logged torch, or of the workbench's patches to it."""
    if (logged := _logged.get()) is not None:
        folders = (*logged.torch_folders, _COMPAT)
        return library_of(file) == "torch" or any(_is_inside(file, folder) for folder in folders)
    folders = getattr(sys.modules.get("torch"), "__path__", ())
    return any(_is_inside(file, folder) for folder in (*folders, _COMPAT))


def library_of(file: str) -> str | None:
    """The installed package that the file belongs to."""
    return names[-1] if (names := _INSTALLED.findall(with_slashes(file))) else None


def is_machinery(file: str) -> bool:
    is_with_python = (
        _is_inside(file, _STANDARD_LIBRARY)
        if _logged.get() is None
        else _ANY_STANDARD_LIBRARY.search(with_slashes(file)) is not None
    )
    is_standard = file.startswith("<frozen") or (is_with_python and not library_of(file))
    is_ours = _is_inside(file, str(_PACKAGE)) and _comparable(file) != _comparable(_DEMO_MODEL)
    return is_standard or is_ours or is_torch_file(file)


def is_workbench_driver(file: str) -> bool:
    """Whether the file is of the workbench's own code that runs a step, and not of its patches to torch."""
    return _is_inside(file, str(_PACKAGE)) and is_machinery(file) and not is_torch_file(file)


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
