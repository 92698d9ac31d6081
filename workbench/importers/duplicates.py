"""Recognises a file that has been imported already."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workbench.record import store
from workbench.record.run import StoredRun

DIGEST = "import_digest"
"""The key of a run's meta that identifies the files that it was imported from."""
_BLOCK_BYTES = 2**20


def digest_of(
    files: Sequence[Path], names: Mapping[Path, str] | None = None, abandoned: threading.Event | None = None
) -> str | None:
    """Covers the files' names and contents. It is None for a pipe, which can be read only once."""
    digest = hashlib.sha256()
    try:
        for path in files:
            if not path.is_file():
                return None
            name = names[path] if names else path.name
            digest.update(os.fsencode(f"{name}\0{path.stat().st_size}\0"))
            with path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    if abandoned and abandoned.is_set():
                        return None
                    digest.update(block)
    except (OSError, ValueError):
        return None  # The importer says what is wrong with the file.
    return digest.hexdigest()


@contextlib.contextmanager
def digesting(files: Sequence[Path], names: Mapping[Path, str]) -> Iterator[Callable[[], str | None]]:
    """Computes `digest_of` in another thread. Yields a function that waits for the result."""
    abandoned = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(digest_of, files, names, abandoned).result
        finally:
            abandoned.set()


def stored_already(root: Path, name: str, digest: str | Callable[[], str | None] | None) -> Path | None:
    """Gives the folder of the run that `name` stands for, if it came from the same files, and says so.

    If `digest` is a function, it is called only if a run has that name.
    """
    newest = next((run for run in store.scan(root, StoredRun)[0] if run.name == name), None)
    if newest is None or (stored := newest.meta.get(DIGEST)) is None:
        return None
    if stored != (digest() if callable(digest) else digest):
        return None
    notice = f"{name!r} is stored already, as the run {newest.id}. To store it again, give it another name."
    print(notice, file=sys.stderr)
    return newest.path
