"""Recognises a file that has been imported already."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.record import store
from workbench.record.run import StoredRun

DIGEST = "import_digest"
"""The key of a run's meta that identifies the files that it was imported from."""
_BLOCK_BYTES = 2**20


def digest_of(files: Sequence[Path]) -> str | None:
    """Covers the files' names and contents. It is None for a pipe, which can be read only once."""
    digest = hashlib.sha256()
    try:
        for path in files:
            if not path.is_file():
                return None
            digest.update(os.fsencode(f"{path.name}\0{path.stat().st_size}\0"))
            with path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    digest.update(block)
    except (OSError, ValueError):
        return None  # The importer says what is wrong with the file.
    return digest.hexdigest()


def stored_already(root: Path, name: str, digest: str | None) -> Path | None:
    """Gives the folder of the run that `name` stands for, if it came from the same files, and says so."""
    newest = next((run for run in store.scan(root, StoredRun)[0] if run.name == name), None)
    if digest is None or newest is None or newest.meta.get(DIGEST) != digest:
        return None
    notice = f"{name!r} is stored already, as the run {newest.id}. To store it again, give it another name."
    print(notice, file=sys.stderr)
    return newest.path
