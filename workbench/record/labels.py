"""What a person changes about a stored run: its name, its tags, and whether it is there."""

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
    """Replaces its tags."""
    _write(run, tags=list(dict.fromkeys(filter(None, map(str.strip, tags)))))


def _write(run: StoredRun, **changes: object) -> None:
    labels = {**layout.read_labels(run.path), **changes}
    files.write(run.path / layout.LABELS, json.dumps(labels, indent=1).encode())


def delete(run: StoredRun) -> None:
    """It leaves the store by one rename, so nobody opens half of it. Of a link, only the link goes."""
    bin_ = run.path.with_name(f".deleted-{secrets.token_hex(6)}")
    try:
        with files.reporting(run.path):
            bin_.mkdir()
            run.path.rename(bin_ / run.path.name)
    finally:
        shutil.rmtree(bin_, ignore_errors=True)
