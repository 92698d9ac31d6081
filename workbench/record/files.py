"""Writes files atomically, so that a file appears complete or not at all."""

from __future__ import annotations

import collections
import contextlib
import os
import secrets
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    import gzip

_BLOCK_BYTES = 2**19


def as_path(given: str | os.PathLike[str]) -> Path:
    """Expands `~`, because no shell does that for the arguments of an IPython magic.

    Unlike pathlib, it leaves `~name` as it is if there is no such user.
    """
    return Path(os.path.expanduser(given))  # noqa: PTH111


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkbenchError(f"Can't write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def creating(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with reporting(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write(path: Path, content: bytes) -> None:
    with creating(path) as file:
        file.write(content)


def append(path: Path, content: bytes) -> None:
    """This is the only write that isn't atomic: a killed process may leave only a part of `content`."""
    with reporting(path), path.open("ab") as file:
        file.write(content)


class Compressor:
    """Writes gzip from another thread, so that it costs the caller little time."""

    def __init__(self, path: Path, stream: gzip.GzipFile, thread: ThreadPoolExecutor) -> None:
        self.path = path
        self._stream, self._thread = stream, thread
        self._buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._pending: collections.deque[Future[int]] = collections.deque()

    def write(self, content: bytes) -> None:
        self._buffer.append(content)
        self._buffered_bytes += len(content)
        if self._buffered_bytes >= _BLOCK_BYTES:
            self.flush(leave=2)

    def flush(self, leave: int = 0) -> None:
        self._pending.append(self._thread.submit(self._stream.write, b"".join(self._buffer)))
        self._buffer, self._buffered_bytes = [], 0
        with reporting(self.path):
            while len(self._pending) > leave:
                self._pending.popleft().result()


@contextlib.contextmanager
def compressing(path: Path) -> Iterator[Compressor]:
    from isal import igzip  # It writes ordinary gzip, four times as fast as zlib.

    with (
        creating(path) as file,
        igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream,
        ThreadPoolExecutor(1) as thread,
    ):
        yield (compressor := Compressor(path, stream, thread))
        compressor.flush()
