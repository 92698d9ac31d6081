"""Decides which rank each file of a folder belongs to."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from workbench import units
from workbench.importers import files
from workbench.record.schema import Finding

_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d{1,9})(?!\d)", re.IGNORECASE)
# Inside a JSON string, and so in a quoted text, each quotation mark follows a backslash.
_IN_RECORD = re.compile(rb', "rank": (\d{1,9}), "(?:frame_id|compiled_autograd_id|stack|has_payload)"')


def named_in(file: Path) -> int | None:
    found = _IN_NAME.search(file.name) or _IN_NAME.fullmatch(file.parent.name)
    return int(found[1]) if found else None


def recorded_in(file: Path) -> tuple[int | None, bool]:
    """Reads only as far as the first record with a rank. Also says whether a compile began up to there."""
    tail, has_compile = b"", False
    for chunk in files.utf8_chunks(file, lambda why: None):
        text, tail = tail + chunk, chunk[-100:]
        has_compile = has_compile or b'{"dynamo_start"' in text or b'{"compilation_metrics"' in text
        if found := _IN_RECORD.search(text):
            return int(found[1]), has_compile
    return None, has_compile


def assign(recorded: Mapping[Path, int | None]) -> dict[int, list[Path]]:
    """The records decide, unless several files have the same rank in them and their names differ."""
    claims = Counter(recorded.values())
    found: dict[int, list[Path]] = defaultdict(list)
    unknown: list[Path] = []
    for file, own in recorded.items():
        named = named_in(file)
        rank = named if named is not None and (own is None or claims[own] > 1) else own
        (unknown if rank is None else found[rank]).append(file)
    free = (rank for rank in itertools.count() if rank not in found)
    for file in unknown:
        found[next(free)].append(file)
    return dict(sorted(found.items()))


def notes(rank: int, recorded: Mapping[Path, int | None], *, is_alone: bool) -> Iterator[Finding]:
    """`recorded` has the files that were taken for `rank`."""
    for file, own in recorded.items():
        name, named = units.printable(file.name), named_in(file)
        if None not in (own, named) and own != named:
            message = (
                f"A log's name says rank {named} and its records say rank {own}, so it may be from another "
                f"job. It is treated as rank {rank}: the file is {name}."
            )
            yield Finding("log-rank", "warning", message, "Give each job a TORCH_TRACE folder of its own.")
        elif own is None and named is None and not is_alone:
            message = (
                f"A log records no rank, so it is treated as rank {rank}. It may instead be from another run "
                f"of the same script: the file is {name}."
            )
            yield Finding("log-rank", "info", message)


def several_processes(rank: int, count: int) -> Sequence[Finding]:
    message = (
        f"{count:,} processes logged compiles as rank {rank}, as happens when a job restarts or is run "
        "again. The compiles of all of them are listed and added up."
    )
    fix = "To see one process, import its file alone. Give each job a TORCH_TRACE folder of its own."
    return [Finding("log-rank", "warning", message, fix)] if count > 1 else []
