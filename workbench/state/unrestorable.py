"""Notices changes to the values that can't be put back, such as iterators and open files."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import operator
import os
import queue
import socket
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench.state.saved import CONTAINERS

_THREADS = (threading.Thread,)
_RESOURCES = (
    *_THREADS,
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    io.IOBase,
    socket.socket,
)
_LARGEST_SUMMED_BYTES = 256 * 2**20
_DEEPEST = 4
_MOST_REFERENTS = 1000


class Watched(NamedTuple):
    kind: str
    """What the value is, as in "an iterator"."""
    has_changed: Callable[[], bool]


def watch(value: Any, attributes: dict[str, Any], *, is_users: bool) -> Watched | None:
    """Gives None for a value that may be put back through its attributes.

    Putting back the attributes of a library's iterator, or of an object that another thread or process works
    with, would leave it at odds with the part that has moved on.
    """
    kind = type(value)
    if issubclass(kind, io.IOBase):
        is_console = any(
            value is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        )
        return _comparing("a file", lambda: None if is_console else _position_in_file(value))
    if issubclass(kind, queue.Queue | queue.SimpleQueue):
        return _comparing("a queue", lambda: (value.qsize(), getattr(value, "unfinished_tasks", 0)))
    if issubclass(kind, np.ndarray):
        is_summed = value.flags.c_contiguous and value.nbytes <= _LARGEST_SUMMED_BYTES
        can_change = value.flags.writeable and not issubclass(kind, np.memmap) and value.dtype.kind in "biufc"
        return _comparing("a large array", lambda: can_change and is_summed and zlib.crc32(value))
    if issubclass(kind, CONTAINERS):
        return None
    if hasattr(kind, "__next__") and not is_users:
        held: list[Any] = []  # They stay alive, so that no new object gets one of their ids.
        return _comparing("an iterator", lambda: list(_position(value, held, _DEEPEST)))
    if any(issubclass(type(each), _THREADS if is_users else _RESOURCES) for each in attributes.values()):
        return _comparing(f"a {kind.__name__}", lambda: _numbers_in(attributes))
    return None


def length_of(container: Any) -> Watched:
    return _comparing(f"a very long {type(container).__name__}", container.__len__)


def _comparing(kind: str, read: Callable[[], object]) -> Watched:
    earlier = read()
    return Watched(kind, lambda: read() != earlier)


def _numbers_in(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in list(attributes.items()) if type(value) in (int, bool, str)}


def _position_in_file(file: Any) -> object:
    # A text file refuses tell() while it is iterated over, and a pipe has no position at all.
    for read in (lambda: file.tell(), lambda: ("iterated", os.lseek(file.fileno(), 0, os.SEEK_CUR))):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return read()
    return None


def _position(iterator: Any, held: list[Any], depth: int) -> Iterator[object]:
    """Yields whatever shows how far an iterator has come, without advancing it."""
    kind = type(iterator)
    if issubclass(kind, io.IOBase):
        yield _position_in_file(iterator)
        return
    if kind is itertools.count:
        yield repr(iterator)
    elif kind is types.GeneratorType:
        yield iterator.gi_frame and iterator.gi_frame.f_lasti
    elif kind.__module__ in ("builtins", "itertools", "collections", "_collections"):
        yield operator.length_hint(iterator, -1)
    attributes = getattr(iterator, "__dict__", {})
    yield _numbers_in(attributes)
    referents = [*attributes.values()] or gc.get_referents(iterator)
    for referent in referents[:_MOST_REFERENTS]:
        held.append(referent)
        yield len(referent) if type(referent) is list else id(referent)
        if depth and hasattr(type(referent), "__next__"):
            yield from _position(referent, held, depth - 1)
        elif depth and type(referent) is tuple:  # zip and map keep their iterators in one
            inner = (each for each in referent[:_MOST_REFERENTS] if hasattr(type(each), "__next__"))
            yield [list(_position(each, held, depth - 1)) for each in inner]
