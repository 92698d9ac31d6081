"""Renames, tags and deletes stored runs."""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Iterable

from workbench.errors import OptionError
from workbench.record import files
from workbench.record import folder as layout
from workbench.record.run import StoredRun


def rename(run: StoredRun, name: str) -> None:
    if not name.strip():
        raise OptionError("A run's name can't be empty.")
    _write(run, name=name.strip())


def tag(run: StoredRun, tags: Iterable[str]) -> None:
    """Replaces the run's tags."""
    _write(run, tags=list(dict.fromkeys(filter(None, map(str.strip, tags)))))


def _write(run: StoredRun, **changes: object) -> None:
    labels = {**layout.read_labels(run.path), **changes}
    files.write(run.path / layout.LABELS, json.dumps(labels, indent=1).encode())


def delete(run: StoredRun) -> None:
    """Deletes a run.

    It first leaves the store in one rename, so that nobody opens a half-deleted run. If the run is a symbolic
    link, only the link is removed.
    """
    trash = run.path.with_name(f".deleted-{secrets.token_hex(6)}")
    try:
        with files.reporting(run.path):
            trash.mkdir()
            run.path.rename(trash / run.path.name)
    finally:
        shutil.rmtree(trash, ignore_errors=True)
