"""Parses the Python frames of a trace, and tells model code from the code that only runs it.

A trace comes from another machine, so a frame is judged by its text alone, and no file is opened.
"""

from __future__ import annotations

import enum
import functools
import re
import sys
from typing import NamedTuple

from workbench.record.places import FRAME

# The profiler cuts the entries of sys.path off the front of a file's name, but its older releases don't.
_INSTALLED = re.compile(r"^.*(?:/(?:site|dist)-packages|/lib/python\d\.\d+t?|/Python\d+/Lib)/")
_FRAMEWORK = re.compile(
    r"^(?:torch|functorch|triton|typing_extensions\.py$|workbench(?!/demo\.py$))(?:/|$)|^<frozen "
    r"|/torch/(?:_\w+|amp|autograd|cuda|distributed|fx|nn|optim|profiler)/|/torch/(?:_\w+|functional)\.py$"
    r"|/torch/utils/(?:_\w+\.py$|checkpoint\.py$|data/)|/workbench/(?:compat|watch|measure)/"
)
_GENERATED = re.compile(r"^<(?!ipython-input|stdin>|python-input)|torchinductor_|(?:^|/)c[a-z2-7]{51}\.py$")
_NOT_IN_THE_STANDARD_LIBRARY = ("forward", "<module>")
"""A user's file may be named like a standard module, such as ``profile.py``. These functions give it away."""


class Origin(enum.IntEnum):
    """Whose code a frame runs. A higher value makes a better source line."""

    NONE = 0
    FRAMEWORK = 1
    """torch, Triton or the standard library."""
    GENERATED = 2
    MODEL = 3


class Frame(NamedTuple):
    file: str | None
    line: int
    origin: Origin


NO_FRAME = Frame(None, -1, Origin.NONE)


def parse_frames(texts: list[str]) -> list[Frame]:
    """Parses texts such as ``model.py(12): forward``. A built-in function or a module gives `NO_FRAME`."""
    matches = [FRAME.fullmatch(text) if "): " in text else None for text in texts]
    own = {match[1] for match in matches if match and match[3] in _NOT_IN_THE_STANDARD_LIBRARY}
    return [
        Frame(match[1], int(match[2]), _origin(match[1], match[1] in own)) if match else NO_FRAME
        for match in matches
    ]


def best_frame(stack: str) -> Frame:
    """Returns the innermost frame of the best origin, from frames that are listed innermost first."""
    return max(parse_frames(stack.split(";")), key=lambda frame: frame.origin)


@functools.lru_cache(maxsize=4096)
def _origin(file: str, has_own_functions: bool) -> Origin:
    whole = file.replace("\\", "/")
    path = _INSTALLED.sub("", whole)
    if _FRAMEWORK.search(path):
        return Origin.FRAMEWORK
    if _GENERATED.search(path):
        return Origin.GENERATED
    is_standard = path.partition("/")[0].removesuffix(".py") in sys.stdlib_module_names
    if is_standard and (path != whole or not has_own_functions):
        return Origin.FRAMEWORK
    return Origin.MODEL
