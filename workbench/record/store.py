"""The store: a folder with one folder for each run."""

from __future__ import annotations

import os
import secrets
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from workbench.errors import OptionError, WorkbenchError, unknown_name
from workbench.record.files import as_path
from workbench.record.folder import MANIFEST
from workbench.record.run import AnyRun, StoredRun

StorePath = str | os.PathLike[str] | None
LISTED = ["id", "name", "created", "status", "device", "backends", "headline"]


def locate(store: StorePath = None) -> Path:
    return Path(store or os.environ.get("WORKBENCH_STORE") or "workbench-runs").expanduser().absolute()


def require_writable(store: Path) -> None:
    """Raises an error if a run can't be written to the store, before any work is done."""
    nearest = next(path for path in (store, *store.parents) if path.exists())
    if not nearest.is_dir():
        raise OptionError(f"The store {store} can't be used: {nearest} isn't a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise OptionError(f"The store {store} can't be used: no permission to write in {nearest}.")


def scan(store: StorePath, kind: type[AnyRun]) -> tuple[list[AnyRun], list[WorkbenchError]]:
    """Returns the runs that can be opened, newest first, and the error for each run that can't."""
    found, errors = [], []
    for manifest in locate(store).glob(f"*/{MANIFEST}"):
        try:
            found.append(kind(manifest.parent))
        except WorkbenchError as error:
            errors.append(error)
    return sorted(found, key=lambda run: run.meta["created"], reverse=True), errors


def listing(run: StoredRun) -> dict[str, Any]:
    row = {"id": run.id, "name": run.name, **{key: run.meta.get(key) for key in LISTED[2:]}}
    return {**row, "backends": ",".join(row["backends"] or ()), "tags": ",".join(run.tags)}


def load(name_or_id: str | os.PathLike[str], store: StorePath, kind: type[AnyRun]) -> AnyRun:
    """Loads the run with this id, or else the newest with this name, or else the one in this folder."""
    wanted, root = os.fspath(name_or_id), locate(store)
    if Path(wanted).name == wanted and _holds_run(root / wanted):
        return kind(root / wanted)
    found, errors = scan(root, kind)
    for run in found:
        if wanted in (run.id, run.name):
            return run
    if _holds_run(folder := as_path(wanted)):
        return kind(folder)
    notes = "".join(f" {error}" for error in errors)
    if not found:
        raise OptionError(f"Unknown run {wanted!r}: the store {root} holds no runs.{notes}")
    raise OptionError(f"{unknown_name('run', wanted, (run.name for run in found))}{notes}")


def _holds_run(folder: Path) -> bool:
    # Unlike Path.is_file, this returns False for an invalid file name instead of raising an error.
    return os.path.isfile(folder / MANIFEST)  # noqa: PTH113


def new_id() -> str:
    return f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
