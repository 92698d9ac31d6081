"""Reads a file as chunks of UTF-8, even if it is compressed or has another encoding."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterator

from workbench.importers import GZIP_MAGIC
from workbench.importers.chrome_trace import limits
from workbench.importers.chrome_trace.damage import Damage

CHUNK_BYTES = 2**20
_TOO_LARGE = f"it holds more than {limits.TEXT_BYTES >> 30} GiB of text"


def utf8_chunks(file: io.BufferedReader, damage: Damage) -> Iterator[bytes]:
    if os.fstat(file.fileno()).st_size > limits.TEXT_BYTES:
        raise limits.exceeded(_TOO_LARGE)
    is_gzip = file.peek(2)[:2] == GZIP_MAGIC
    chunks = _decompressed(file, damage) if is_gzip else iter(lambda: file.read(CHUNK_BYTES), b"")
    first = next(chunks, b"")
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        # The chunks aren't decoded here, so that a bad byte affects only the event that contains it.
        return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    texts = codecs.iterdecode(itertools.chain([first], chunks), encoding, errors="replace")
    return (text.encode() for text in texts)


def _decompressed(file: io.BufferedReader, damage: Damage) -> Iterator[bytes]:
    most = min(max(limits.EXPANSION * os.fstat(file.fileno()).st_size, limits.ITEM_BYTES), limits.TEXT_BYTES)
    pending, total = bytearray(), 0
    with gzip.GzipFile(fileobj=file) as stream:
        try:
            # Unlike read, read1 loses no data when the stream is truncated.
            while chunk := stream.read1(CHUNK_BYTES):
                pending += chunk
                total += len(chunk)
                if total > most:
                    too_compressed = f"it expands to more than {limits.EXPANSION} times its size"
                    raise limits.exceeded(_TOO_LARGE if total > limits.TEXT_BYTES else too_compressed)
                if len(pending) >= CHUNK_BYTES:
                    yield bytes(pending)
                    pending.clear()
        except EOFError:
            damage.bad_stream = "the gzip stream is cut short"
        except (gzip.BadGzipFile, zlib.error) as error:
            damage.bad_stream = f"the gzip stream is damaged ({error})"
    yield bytes(pending)
