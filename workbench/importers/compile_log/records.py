"""Splits a log into records, and checks each payload against its digest.

A record is a line with a prefix and a JSON object. Its payload is the lines after it that start with a tab::

    V0718 15:30:01.875000 1337 torch/_dynamo/utils.py:1900] {"artifact": {...}, "has_payload": "<MD5>"}
    <tab>the payload's first line
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from workbench.importers import limits
from workbench.importers.compile_log import entries
from workbench.importers.compile_log.damage import Damage

RECORD_BYTES = 256 * 2**20
NESTING = 100
_PREFIX = re.compile(rb"[VIWEC]\d{4} [\d:.]{8,18} +(\d{1,20}) [^\]\n]{1,500}:\d{1,9}\] (?=\{)")
_CUT_PREFIX = re.compile(rb"V(?:\d{0,4}|\d{4} [^{]{0,600})")
_BLOCK_END = re.compile(rb"\n(?=[^\t])")
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_LARGEST_PID = 2**32
"""In early 2024 the prefix held the id of the thread, which is larger."""


@dataclass(slots=True)
class Record:
    pid: int
    envelope: entries.Envelope
    payload: bytes | None = None
    """It is None if the record has none, or if it is damaged."""


def read(chunks: Iterable[bytes], damage: Damage) -> Iterator[Record]:
    """Other output may stand between two records, or between the lines of a payload."""
    waiting: Record | None = None
    lines: list[bytes] = []
    waiting_bytes = 0
    is_line_cut = is_ended = is_crlf = False
    for block in _blocks(chunks):
        if is_ended := block.endswith(b"\n"):  # Only the last block keeps its line end.
            block = block[:-1]
        first, _, rest = block.partition(b"\n")
        if prefix := _PREFIX.search(first):
            is_crlf = first.endswith(b"\r")
        if is_crlf:
            rest = rest.replace(b"\r\n", b"\n").removesuffix(b"\r")
        if prefix is None:
            is_line_cut = bool(damage.records and not (rest or is_ended) and _CUT_PREFIX.fullmatch(first))
            damage.other_lines += bool(first.strip()) and not is_line_cut
            if waiting is None:
                damage.other_lines += _count_lines(rest)
            elif rest:
                lines.append(rest)
                _check_size(waiting_bytes := waiting_bytes + len(rest))
            continue
        if waiting is not None:
            yield _completed(waiting, lines, damage)
        waiting, envelope = None, _envelope(first[prefix.end() :])
        is_line_cut = envelope is None and not (rest or is_ended or b"\r" in first[:-1])
        if envelope is None:
            damage.malformed += not is_line_cut
            continue
        damage.records += 1
        record = Record(pid if (pid := int(prefix[1])) < _LARGEST_PID else 0, envelope)
        if envelope.has_payload is None:
            damage.other_lines += _count_lines(rest)
            yield record
        elif rest and _is_whole(payload := _text_of(rest), record):
            record.payload = payload
            yield record
        else:
            waiting, lines, waiting_bytes = record, [rest] if rest else [], len(rest)
    if waiting is not None:
        yield _completed(waiting, lines, damage)
        if waiting.payload is None and not is_ended:
            damage.failed_digests -= 1
            damage.note_cut("the last record's payload is incomplete")
    if is_line_cut:
        damage.note_cut("the last record ends in the middle of its line")


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields each line that doesn't start with a tab, together with the following lines that do."""
    pending: list[bytes] = []
    pending_bytes, carried = 0, b""
    for chunk in chunks:
        # What a line end means depends on the next byte, so the last byte waits for the next chunk.
        *ended, rest = _BLOCK_END.split(carried + chunk)
        if ended:
            _check_size(pending_bytes + len(ended[0]))
            ended[0] = b"".join([*pending, ended[0]])
            yield from ended
            pending, pending_bytes = [], 0
        pending.append(rest[:-1])
        carried = rest[-1:]
        _check_size(pending_bytes := pending_bytes + len(pending[-1]))
    yield b"".join([*pending, carried])


def _check_size(size_bytes: int) -> None:
    if size_bytes > RECORD_BYTES:
        raise limits.exceeded(f"one of its records is longer than {RECORD_BYTES >> 20} MiB")


def _envelope(text: bytes) -> entries.Envelope | None:
    if text.count(b"[") + text.count(b"{") > NESTING:
        brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
        depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
        if any(depth > NESTING for depth in depths):
            raise limits.exceeded(f"the JSON of a record is nested more than {NESTING} levels deep")
    return entries.decode(text, entries.Envelope)


def _count_lines(text: bytes) -> int:
    return sum(bool(line.strip()) for line in text.split(b"\n")) if text else 0


def _text_of(lines: bytes) -> bytes:
    return lines[1:].replace(b"\n\t", b"\n")


def _is_whole(payload: bytes, record: Record) -> bool:
    return hashlib.md5(payload, usedforsecurity=False).hexdigest() == record.envelope.has_payload


def _completed(record: Record, parts: list[bytes], damage: Damage) -> Record:
    """Finds the payload in lines that other output has interrupted, or followed with tabs of its own."""
    lines = b"\n".join(parts).split(b"\n")
    digest = hashlib.md5(usedforsecurity=False)
    for count, line in enumerate(lines, 1):
        digest.update(line[1:] if count == 1 else b"\n" + line[1:])
        if digest.hexdigest() == record.envelope.has_payload:
            record.payload = _text_of(b"\n".join(lines[:count]))
            damage.other_lines += _count_lines(b"\n".join(lines[count:]))
            return record
    damage.failed_digests += 1
    return record
