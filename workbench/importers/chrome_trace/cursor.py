"""A cursor over a stream of JSON, which keeps only as much text in memory as it needs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

import numpy as np

from workbench.importers.chrome_trace import limits

_SPACE = re.compile(r"[ \t\r\n]*")
_STRING = re.compile(r'"(?:[^"\\]+|\\.)*"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_FIRST_WINDOW = 2**12
_LONGEST_TOKEN = 16
# The parser is used only to find where a value ends, so it leaves numbers as text.
_parse = json.JSONDecoder(strict=False, parse_int=str, parse_float=str).raw_decode


class Cursor:
    """Decodes the stream as Latin-1, one character per byte, so that all bytes pass through unchanged."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._text = ""
        self._at = 0
        self.position = 0

    def peek(self, length: int) -> str:
        """Returns the next `length` characters, or fewer at the end of the file."""
        if (lacking := length - (len(self._text) - self._at)) > 0:
            chunks = []
            while lacking > 0 and (chunk := next(self._chunks, None)) is not None:
                chunks.append(chunk.decode("latin-1"))
                lacking -= len(chunk)
            if chunks:
                self._text, self._at = "".join([self._text[self._at :], *chunks]), 0
        return self._text[self._at : self._at + length]

    def take(self, length: int) -> bytes:
        taken = self.peek(length)
        self._at += len(taken)
        self.position += len(taken)
        return taken.encode("latin-1")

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
    steps = np.frombuffer(text.translate(_DEPTH_STEPS, _NOT_BRACKETS), np.int8)
    return len(steps) > limits.JSON_DEPTH and int(steps.cumsum(dtype=np.int32).max()) > limits.JSON_DEPTH


def refuse_deep(text: str) -> None:
    if text.count("[") + text.count("{") > limits.JSON_DEPTH:  # noqa: SIM102
        if may_be_deep(_STRING.sub("", text).encode("latin-1")):
            raise _too_deep()


def _too_deep() -> Exception:
    return limits.exceeded(f"its JSON is nested more than {limits.JSON_DEPTH} levels deep")
