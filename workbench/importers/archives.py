"""Gives what the user has named as a file or a folder, also if it is an archive or a pipe."""

from __future__ import annotations

import contextlib
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from workbench.errors import WorkbenchError
from workbench.importers import files, limits
from workbench.importers.limits import UnreadableError

_EMPTY_ZIP = b"PK\x05\x06"
_TAR_MAGIC = slice(257, 262), b"ustar"


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """An archive or a pipe is copied to a temporary folder, and errors inside still name `path`."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, path.name or "input")
        try:
            found = _unpack(path, copy)
        except UnreadableError as error:
            raise WorkbenchError(f"Can't import {path}: {error}") from None
        except (*files.DAMAGE, tarfile.TarError, EOFError, ValueError) as error:
            cause = getattr(error, "strerror", None) or f"it can't be unpacked ({error})"
            raise WorkbenchError(f"Can't import {path}: {cause}.") from error
        try:
            yield found
        except WorkbenchError as error:
            error.args = (str(error).replace(str(copy), str(path)),)
            raise


def _unpack(path: Path, copy: Path) -> Path:
    if path.is_dir():
        return path
    if not path.is_file():
        with path.open("rb") as pipe, copy.open("wb") as out:
            _copy(pipe, out, 0, 0)
        return copy
    with path.open("rb") as file:
        is_zip = file.read(4) in (files.ZIP_MAGIC, _EMPTY_ZIP)
    if not is_zip and next(files.chunks(path, lambda why: None), b"")[_TAR_MAGIC[0]] != _TAR_MAGIC[1]:
        return path
    copy.mkdir()
    total, written = 0, list[Path]()
    for name, content in (_in_zip if is_zip else _in_tar)(path):
        if len(written) >= limits.FILES:
            raise limits.exceeded(f"it holds more than {limits.FILES:,} files")
        # Only a member's plain parts are kept, so nothing is written outside the folder.
        parts = PureWindowsPath(name).parts
        target = copy.joinpath(*(part for part in parts if part not in ("..", PureWindowsPath(name).anchor)))
        target.parent.mkdir(parents=True, exist_ok=True)
        with content, target.open("wb") as out:
            total = _copy(content, out, total, path.stat().st_size)
        written.append(target)
    if len(written) == 1:
        return written[0]
    while len(inside := list(copy.iterdir())) == 1 and inside[0].is_dir():  # It holds the job's one folder.
        copy = inside[0]
    return copy


def _copy(source: IO[bytes], target: IO[bytes], total: int, stored_bytes: int) -> int:
    while chunk := source.read(files.CHUNK_BYTES):
        limits.check_size(total := total + len(chunk), stored_bytes)
        target.write(chunk)
    return total


def _in_zip(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with files.zip_archive(path) as archive:
        members = files.members_of(archive)
        if any(member.filename.endswith("/data.pkl") for member in members[:1]):
            raise UnreadableError("it was written by torch.save, and isn't a trace, a log or a snapshot.")
        limits.check_size(sum(member.file_size for member in members), path.stat().st_size)
        for member in members:
            yield member.filename, files.open_member(archive, member)


def _in_tar(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with files.plain_file(path) as plain, tarfile.open(plain, "r:") as archive:
        for member in archive:
            if member.isfile() and not files.is_hidden(member.name) and (file := archive.extractfile(member)):
                yield member.name, file
