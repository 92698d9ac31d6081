"""Reads a file as it has arrived: plain, or compressed by gzip, zstd, bzip2, xz or zip."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import json
import lzma
import os
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from workbench.importers import limits
from workbench.importers.limits import UnreadableError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 2**18
"""So much text and its events fit in the processor's cache, and reuse memory without page faults."""
ZIP_MAGIC = b"PK\x03\x04"
DAMAGE = (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
"""What the libraries raise for a damaged stream."""
OnDamage = Callable[[str], None]
"""Is told why a compressed stream ends early. What came before is still read."""


def members_of(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [member for member in archive.infolist() if not (member.is_dir() or is_hidden(member.filename))]


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(name).parts if part != "..")


@contextlib.contextmanager
def zip_archive(file: io.BufferedReader | Path) -> Iterator[zipfile.ZipFile]:
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise UnreadableError(f"the zip archive is cut short or damaged ({error}).") from None
    with archive:
        yield archive


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.flag_bits & 1:
        raise UnreadableError("the zip archive needs a password. Unpack it first.")
    try:
        return archive.open(member)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise UnreadableError(f"the zip archive can't be read ({error}). Try to unpack it first.") from None


@contextlib.contextmanager
def _only_member(file: io.BufferedReader) -> Iterator[Any]:
    with zip_archive(file) as archive:
        if len(members := members_of(archive)) != 1:
            raise UnreadableError(f"it is a zip archive of {len(members):,} files. Import it by itself.")
        with open_member(archive, members[0]) as member:
            yield member


_FORMATS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"\x28\xb5\x2f\xfd": ("zstd", zstd.open),
    b"\x50\x2a\x4d\x18": ("zstd", zstd.open),  # pzstd starts with a frame that readers skip.
    b"BZh": ("bzip2", bz2.open),
    b"\xfd7zXZ\x00": ("xz", lzma.open),
    ZIP_MAGIC: ("zip", _only_member),
}


def _format_of(file: io.BufferedReader) -> tuple[str, Callable[[Any], Any]] | None:
    return next((found for magic, found in _FORMATS.items() if file.peek(8).startswith(magic)), None)


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return _format_of(file) is not None


def refuse(why: str) -> None:
    """The `OnDamage` of a format of which a part is of no use."""
    raise UnreadableError(f"{why}.")


def chunks(path: Path, on_damage: OnDamage) -> Generator[bytes, None, None]:
    """Yields the file's content, decompressed. Raises OSError, or UnreadableError past a limit."""
    with path.open("rb") as file:
        limits.check_size(stored_bytes := os.fstat(file.fileno()).st_size, stored_bytes)
        if (compression := _format_of(file)) is None:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
            return
        name, decompressing = compression
        pending, total = bytearray(), 0
        with decompressing(file) as stream:
            try:
                # Unlike read, read1 loses no data when the stream is truncated.
                while chunk := stream.read1(CHUNK_BYTES):
                    pending += chunk
                    limits.check_size(total := total + len(chunk), stored_bytes)
                    if len(pending) >= CHUNK_BYTES:
                        yield bytes(pending)
                        pending.clear()
            except EOFError:
                on_damage(f"the {name} stream is cut short")
            except DAMAGE as error:
                on_damage(f"the {name} stream is damaged ({error})")
        yield bytes(pending)


def utf8_chunks(path: Path, on_damage: OnDamage) -> Iterator[bytes]:
    """Like `chunks`, for text that may have a byte-order mark or be in UTF-16."""
    with contextlib.closing(chunks(path, on_damage)) as content:
        first = next(content, b"")
        encoding = json.detect_encoding(first)
        if encoding.startswith("utf-8"):
            # The chunks aren't decoded here, so that a bad byte affects only the record that contains it.
            yield from itertools.chain([first.removeprefix(codecs.BOM_UTF8)], content)
        else:
            texts = codecs.iterdecode(itertools.chain([first], content), encoding, errors="replace")
            yield from (text.encode() for text in texts)


@contextlib.contextmanager
def plain_file(path: Path) -> Iterator[Path]:
    """Gives the file itself or, if it is compressed, a temporary copy that isn't."""
    if not is_compressed(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        with (copy := Path(scratch, "plain")).open("wb") as out:
            out.writelines(chunks(path, refuse))
        yield copy
