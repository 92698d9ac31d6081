"""Scans a Chrome trace of any size for its metadata and its events, which it yields in batches.

A batch is cut where an event seems to end. If the batch then parses, the guess was right, because no JSON
value ends inside a string or an open bracket. Otherwise its events are read one at a time, and only those
that fail are repaired. So a valid file is never reinterpreted.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from workbench.importers.chrome_trace.cursor import Cursor, may_be_deep, refuse_deep
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.event import Event, decode_events, event_from
from workbench.importers.chrome_trace.limits import UnreadableError
from workbench.importers.chrome_trace.repair import repaired
from workbench.importers.files import CHUNK_BYTES

_OPENING = r'\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)"\s*:'
_BETWEEN_EVENTS = re.compile(rf"\}}(?=\s*,\s*{_OPENING})".encode())
_END_OF_BROKEN = re.compile(
    rf'\}}(?=[\s,]*{_OPENING})|.(?=\{{\s*"ph"\s*:)|(?P<last>\}}(?=[\s,]*\]))', re.DOTALL
)
_PHASE = re.compile(r'"ph"\s*:')
_KEY = re.compile(r'"([^"\\]{0,256}|(?:[^"\\]|\\.){0,256})"\s*:\s*')
_NEXT_KEY = re.compile(r'"traceEvents"\s*:|\n {0,2}"[^"\n]{1,80}"\s*:')
_TAIL = 2**15
_MOST_TRIES = 8
_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)


class Scanner:
    """Passes a valid copy of the trace to `keep` in chunks. `metadata` is complete after the last batch."""

    def __init__(self, chunks: Iterator[bytes], damage: Damage, keep: Callable[[bytes], object]) -> None:
        self.metadata: dict[str, Any] = {}
        self._cursor, self._damage, self._keep = Cursor(chunks), damage, keep
        self._separator = b""

    def batches(self) -> Iterator[list[Event]]:
        first = self._cursor.next_character()
        if first not in ("[", "{"):
            empty = self._damage.bad_stream or "it is empty"
            raise UnreadableError(
                f"it isn't JSON: it starts with {self._cursor.take(24)!r}." if first else f"{empty}."
            )
        self._keep(b'{"traceEvents": [\n')
        yield from self._array() if first == "[" else self._object()
        self._keep(b"\n]" + (b"," + msgspec.json.encode(self.metadata)[1:] if self.metadata else b"}"))
        if self._cursor.next_character():
            if _PHASE.search(self._cursor.peek(4 * CHUNK_BYTES)):
                self._damage.cut = "more events follow the end of the trace"
            else:
                self._damage.metadata += 1

    def _object(self) -> Iterator[list[Event]]:
        cursor, found = self._cursor, False
        cursor.take(1)
        while (character := cursor.next_character()) not in ("}", ""):
            if character == ",":
                cursor.take(1)
            elif (key := _KEY.match(cursor.peek(_TAIL))) is None:
                self._skip_member(b"")
            elif cursor.take(key.end()) and cursor.next_character() == "[" and _names_events(key[1]):
                found = True
                yield from self._array()
            else:
                self._member(f'"{key[1]}":'.encode("latin-1"))
        if not found:
            keys = ", ".join(list(self.metadata)[:5]) or "none"
            why = (
                "it ends before its events"
                if not character
                else f"it has no traceEvents list (its keys: {keys})"
            )
            raise UnreadableError(f"it isn't a profiler trace: {why}.")
        if not character and self._damage.cut is None:
            self._damage.metadata += 1
        cursor.take(1)

    def _member(self, key: bytes) -> None:
        if (length := self._cursor.value_length()) is None:
            self._skip_member(key)
            return
        raw = b"{" + key + self._cursor.take(length) + b"}"
        try:
            self.metadata.update(msgspec.json.decode(raw))
        except _ERRORS:
            self._damage.metadata += 1
            self.metadata.update(repaired(raw) or {})

    def _skip_member(self, key: bytes) -> None:
        self._damage.metadata += 1
        for window, is_last in self._cursor.windows():
            if (following := _NEXT_KEY.search(window, 1)) or is_last:
                length = following.start() if following else len(window.rstrip().removesuffix("}")) or 1
                refuse_deep(window[:length])
                self.metadata.update(repaired(b"{" + key + self._cursor.take(length) + b"}") or {})
                self.metadata.pop("traceEvents", None)
                return

    def _array(self) -> Iterator[list[Event]]:
        cursor, singly_until, broken = self._cursor, 0, False
        singles: list[Event] = []
        cursor.take(1)
        while character := cursor.next_character():
            if character == ",":
                cursor.take(1)
                continue
            # After a broken event, a bracket may belong to that event and not end the list.
            if character == "]" and not (broken and _PHASE.search(cursor.peek(_TAIL))):
                cursor.take(1)
                break
            if cursor.position >= singly_until:
                yield singles
                singles = []
                if (batch := self._batch()) is not None:
                    yield batch
                    broken = False
                    continue
                singly_until = cursor.position + CHUNK_BYTES
            if (broken and character != "{") or (length := cursor.value_length()) is None:
                broken = True
                singles += self._broken()
            elif character == "{":
                singles += self._single(cursor.take(length))
            else:
                cursor.take(length)
                self._damage.dropped += 1
        else:
            self._damage.cut = "it ends in the middle of its events"
        yield singles

    def _batch(self) -> list[Event] | None:
        window = self._cursor.view(CHUNK_BYTES)
        for end in _last_boundaries(window):
            raw = b"".join([b"[", window[:end], b"]"])
            with contextlib.suppress(*_ERRORS):
                # msgspec checks the encoding only of what it reads, and the copy must be valid throughout.
                if (raw.isascii() or raw.decode()) and not may_be_deep(raw):
                    events = decode_events(raw)
                    self._copy_event(self._cursor.take(end))
                    return events
        return None

    def _single(self, raw: bytes) -> list[Event]:
        try:
            raw.decode()
            events = self._valid(raw)
        except _ERRORS:
            if not (events := self._repair(raw)):
                self._damage.dropped += 1
            return events
        self._copy_event(raw)
        return events

    @staticmethod
    def _valid(raw: bytes) -> list[Event]:
        try:
            return decode_events(b"[" + raw + b"]")
        except msgspec.ValidationError:
            return [event_from(msgspec.json.decode(raw))]

    def _broken(self) -> list[Event]:
        """Repairs or drops what lies between here and the next event, or the end of the list."""
        for window, is_last in self._cursor.windows():
            ends, reaches_next = [], False
            for match in _END_OF_BROKEN.finditer(window):
                ends.append(match.end())
                if reaches_next := match["last"] is None:
                    break
            if reaches_next or is_last:
                break
        refuse_deep(window[: ends[-1]] if ends else window)
        tried = ends[: _MOST_TRIES - 1] + ends[_MOST_TRIES - 1 :][-1:]
        for end in sorted(tried, key=lambda end: abs(window.count("{", 0, end) - window.count("}", 0, end))):
            if events := self._repair(window[:end].encode("latin-1")):
                self._cursor.take(end)
                return events
        self._cursor.take(ends[-1] if ends else len(window))
        self._damage.dropped += bool(ends)
        return []

    def _repair(self, raw: bytes) -> list[Event]:
        if (fields := repaired(raw)) is None or "ph" not in fields:
            return []
        self._damage.repaired += 1
        self._copy_event(msgspec.json.encode(fields))
        return [event_from(fields)]

    def _copy_event(self, raw: bytes) -> None:
        self._keep(self._separator)
        self._keep(raw)
        self._separator = b",\n"


def _last_boundaries(window: memoryview) -> list[int]:
    """Gives the last two places where an event seems to end, the later one first."""
    for tail in (_TAIL // 16, _TAIL):
        ends = [match.end() for match in _BETWEEN_EVENTS.finditer(window, max(len(window) - tail, 0))]
        if len(ends) >= 2:
            break
    return ends[::-1][:2]


def _names_events(key: str) -> bool:
    """Whether the key is "traceEvents". It is given as the file spells it, which may include escapes."""
    return list(repaired(f'{{"{key}": 0}}'.encode("latin-1")) or ()) == ["traceEvents"]
