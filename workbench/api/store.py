"""Lists and loads the stored runs."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

from workbench.api.run import Run
from workbench.record import store as run_store
from workbench.record.run import StoredRun
from workbench.record.store import LISTED, StorePath, listing, scan

if TYPE_CHECKING:
    import pandas as pd


def runs(store: StorePath = None) -> pd.DataFrame:
    """The stored runs, newest first. A run that can't be read is left out, with a warning."""
    import pandas as pd

    found, errors = scan(store, StoredRun)
    for error in errors:
        warnings.warn(str(error), stacklevel=2)
    table = pd.DataFrame([listing(run) for run in found], columns=[*LISTED, "tags"])
    return table.assign(created=pd.to_datetime(table["created"], utc=True, format="ISO8601", errors="coerce"))


def load(name_or_id: str | os.PathLike[str], store: StorePath = None) -> Run:
    """The run with this id, else the newest with this name, else the one in this folder."""
    return run_store.load(name_or_id, store, Run)
