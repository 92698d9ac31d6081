"""Reads an SQLite file that came from outside, without writing anything or running a query that it holds."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.importers.limits import UnreadableError

MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 100
_STEPS_PER_BYTE = 50
"""A statement may take this many of SQLite's instructions for each byte of the file. Ours take under 5."""
_STEPS_BETWEEN_CHECKS = 10_000
_ALLOWED = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_PRAGMA)
_TYPES = {"integer": "a whole number", "real": "a fraction", "text": "text", "blob": "bytes", "null": "NULL"}


def damaged(cause: str) -> UnreadableError:
    return UnreadableError(f"the database is damaged: {cause}. Copy or export it again.")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Database]:
    """Yields the database. Any error of SQLite inside the block becomes an `UnreadableError`."""
    path = path.resolve()
    size_bytes = _checked_size(path)
    try:
        # With `immutable`, SQLite takes no lock and creates no journal beside the file.
        uri = f"{path.as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            yield Database(connection, size_bytes)
    except UnicodeDecodeError:
        raise damaged("the definition of its tables isn't valid text") from None
    except sqlite3.Error as error:
        if str(error) == "interrupted":
            raise KeyboardInterrupt from None  # SQLite discards an exception in its progress handler.
        if "disk is full" in str(error):
            raise UnreadableError(
                "there is no space for the temporary files in which it is sorted."
            ) from None
        # The rest of SQLite's message may quote the file.
        raise damaged(f'SQLite reports "{str(error).partition(" (")[0][:80]}"') from None


def _checked_size(path: Path) -> int:
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if not header.startswith(MAGIC):
        raise UnreadableError("it isn't an SQLite database." if header else "it is empty.")
    page_bytes, pages = int.from_bytes(header[16:18], "big"), int.from_bytes(header[28:32], "big")
    has_page_count = header[24:28] == header[92:96]
    expected_bytes = (2**16 if page_bytes == 1 else page_bytes) * pages if has_page_count else 0
    if size_bytes < max(expected_bytes, _HEADER_BYTES):
        whole = f" of {expected_bytes:,}" if expected_bytes else ""
        raise damaged(f"it is cut short, after {size_bytes:,}{whole} bytes")
    for journal in (Path(f"{path}-wal"), Path(f"{path}-journal")):
        if _holds_changes(journal):
            raise UnreadableError(
                f"a program is writing it, or was stopped while it did: {journal.name} lies beside it. "
                "Wait for that program, or export the report again."
            )
    return size_bytes


def _holds_changes(journal: Path) -> bool:
    try:
        with journal.open("rb") as file:
            return any(file.read(8))
    except OSError:
        return False


class Database:
    def __init__(self, connection: sqlite3.Connection, size_bytes: int) -> None:
        self._connection = connection
        self._most_checks = 100 + size_bytes * _STEPS_PER_BYTE // _STEPS_BETWEEN_CHECKS
        self._checks = 0
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        connection.set_authorizer(_authorize)
        connection.set_progress_handler(self._is_over_budget, _STEPS_BETWEEN_CHECKS)
        for setting in ("trusted_schema = OFF", "cell_size_check = ON", "ignore_check_constraints = ON"):
            list(self.rows(f"PRAGMA {setting}"))
        listed = self.rows("SELECT name, type, rootpage FROM sqlite_master WHERE type IN ('table', 'view')")
        self._is_stored = {str(name).lower(): kind == "table" and bool(page) for name, kind, page in listed}

    def has(self, table: str) -> bool:
        return table.lower() in self._is_stored

    def columns(self, table: str) -> set[str]:
        """Returns the names of a table's columns in lower case. A table that is absent has none."""
        if not self.has(table):
            return set()
        if not self._is_stored[table.lower()]:
            raise UnreadableError(
                f"{table} is a view or a virtual table, and Nsight Systems writes an ordinary table there."
            )
        described = list(self.rows(f"PRAGMA table_xinfo({table})"))
        if any(is_computed for *_, is_computed in described):
            raise UnreadableError(f"{table} has a computed column, and Nsight Systems writes none.")
        return {name.lower() for _, name, *_ in described}

    def count(self, table: str, most: int) -> int:
        """Counts a table's rows, and stops after one more than `most`."""
        return int(next(self.rows(f"SELECT count(*) FROM (SELECT 1 FROM {table} LIMIT {most + 1})"))[0])

    def check(self, table: str, types: Mapping[str, Sequence[str]]) -> None:
        """Checks a table's pages, and that each column holds only values of the given types of SQLite."""
        wrong = {column: f"typeof({column}) NOT IN ('{_listed(kinds)}')" for column, kinds in types.items()}
        found = ", ".join(f"typeof({column})" for column in types)
        for row in self.rows(f"SELECT {found} FROM {table} WHERE {' OR '.join(wrong.values())} LIMIT 1"):
            column, kind = next((c, kind) for c, kind in zip(types, row, strict=True) if kind not in types[c])
            raise damaged(f"{table}.{column} holds {_TYPES[kind]} in place of {_TYPES[types[column][0]]}")
        if next(self.rows(f"PRAGMA quick_check({table})")) != ("ok",):
            raise damaged(f"the table {table} fails SQLite's integrity check")

    def rows(self, query: str, *values: int) -> Iterator[tuple[Any, ...]]:
        self._checks = 0
        try:
            yield from self._connection.execute(query, values)
        except sqlite3.OperationalError:
            if self._checks > self._most_checks:
                raise damaged("reading it takes far more steps than a file of its size can need") from None
            raise

    def _is_over_budget(self) -> bool:
        self._checks += 1
        return self._checks > self._most_checks


def _listed(words: Sequence[str]) -> str:
    return "', '".join(words)


def _authorize(action: int, first: object, second: object, database: object, view: object) -> int:
    """Allows our own reading, and nothing that a view or a trigger of the file asks for."""
    return sqlite3.SQLITE_OK if action in _ALLOWED and view is None else sqlite3.SQLITE_DENY
