"""A cursor over a stream of JSON, which keeps only as much text in memory as it needs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from workbench.importers.chrome_trace import limits

_SPACE = re.compile(r"[ \t\r\n]*")
_STRING = re.compile(r'"(?:[^"\\]+|\\.)*"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_FIRST_WINDOW = 2**12
_CACHED_BYTES = 2**16
"""Arrays of this size stay in the processor's cache."""
_LONGEST_TOKEN = 16
# The parser is used only to find where a value ends, so it leaves numbers as text.
_parse = json.JSONDecoder(strict=False, parse_int=str, parse_float=str).raw_decode


class Cursor:
    """Gives text as Latin-1, one character per byte, so that all bytes pass through unchanged."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = memoryview(b"")
        self._at = 0
        self.position = 0

    def view(self, length: int) -> memoryview:
        """Returns the next `length` bytes without copying them, or fewer at the end of the file."""
        if (lacking := length - (len(self._buffer) - self._at)) > 0:
            chunks = []
            while lacking > 0 and (chunk := next(self._chunks, None)) is not None:
                chunks.append(chunk)
                lacking -= len(chunk)
            if chunks:
                self._buffer, self._at = memoryview(b"".join([self._buffer[self._at :], *chunks])), 0
        return self._buffer[self._at : self._at + length]

    def peek(self, length: int) -> str:
        return str(self.view(length), "latin-1")

    def take(self, length: int) -> bytes:
        taken = bytes(self.view(length))
        self._at += len(taken)
        self.position += len(taken)
        return taken

    def windows(self) -> Iterator[tuple[str, bool]]:
        """Yields ever longer text from the cursor on, each with whether it reaches the end of the file."""
        length = _FIRST_WINDOW
        while length <= limits.ITEM_BYTES:
            window = self.peek(length)
            yield window, len(window) < length
            length *= 4
        raise limits.exceeded(f"one event or value in it is longer than {limits.ITEM_BYTES >> 20} MiB")

    def next_character(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        if (character := self.peek(1)) not in " \t\r\n":
            return character
        for window, is_last in self.windows():
            spaces = _SPACE.match(window).end()  # type: ignore[union-attr]
            if spaces < len(window) or is_last:
                self.take(spaces)
                break
        return self.peek(1)

    def value_length(self) -> int | None:
        """Returns the length of the JSON value at the cursor, or None if it is invalid or truncated."""
        for window, is_last in self.windows():
            try:
                end = _parse(window)[1]
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(window) - _LONGEST_TOKEN
                if is_last or not ran_out:
                    break
            except RecursionError:
                raise _too_deep() from None
            else:
                if is_last or end < len(window) - _LONGEST_TOKEN:
                    refuse_deep(window[:end])
                    return end
        return None


def may_be_deep(text: bytes) -> bool:
    """Tests quickly for nesting beyond the limit. It may overestimate, as it counts brackets in strings."""
    if len(text) > _FIRST_WINDOW and _depth_bound(text) <= limits.JSON_DEPTH:
        return False
    steps = np.frombuffer(text.translate(_DEPTH_STEPS, _NOT_BRACKETS), np.int8)
    return len(steps) > limits.JSON_DEPTH and int(steps.cumsum(dtype=np.int32).max()) > limits.JSON_DEPTH


def _depth_bound(text: bytes) -> int:
    """Counts the brackets in each block of 64 bytes, as if those that open came before those that close."""
    whole = len(text) // 64 * 64
    codes, opening, closing = np.frombuffer(text, np.uint8, whole), [], []
    for first in range(0, whole, _CACHED_BYTES):
        curly = codes[first : first + _CACHED_BYTES] | 0x20  # This turns square brackets into curly ones.
        opening.append(np.packbits(curly == ord("{")))
        closing.append(np.packbits(curly == ord("}")))
    opened, closed = (_count_bits(np.concatenate(bits).view(np.uint64)) for bits in (opening, closing))
    return int((np.cumsum(opened - closed) + closed).max()) + len(text) - whole


def _count_bits(words: NDArray[np.uint64]) -> NDArray[np.int32]:
    if hasattr(np, "bitwise_count"):  # It is new in numpy 2.
        return np.asarray(np.bitwise_count(words), np.int32)
    return np.asarray(np.unpackbits(words.view(np.uint8)).reshape(-1, 64).sum(axis=1), np.int32)


def refuse_deep(text: str) -> None:
    if text.count("[") + text.count("{") > limits.JSON_DEPTH:  # noqa: SIM102
        if may_be_deep(_STRING.sub("", text).encode("latin-1")):
            raise _too_deep()


def _too_deep() -> Exception:
    return limits.exceeded(f"its JSON is nested more than {limits.JSON_DEPTH} levels deep")
