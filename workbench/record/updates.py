"""Reads the updates that a run appends while it is measured. See docs/format.md.

Rewriting the tables and the manifest after every comparison would take time in proportion to their size. So
each new result is appended to a separate file as one line of JSON, and applied when the run is read.
"""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.record import folder as layout
from workbench.record import schema

if TYPE_CHECKING:
    import pandas as pd

Rows = list[dict[str, Any]]
_KEYS = {
    "timings": ("subgraph", "backend", "phase"),
    "compiles": ("scope", "backend", "graph", "subgraph"),
    "contrasts": ("kind", "graph", "backend"),
}
"""The rows of an update replace the stored rows that have the same values in these columns."""


def apply_to_manifest(folder: Path, manifest: dict[str, Any]) -> dict[str, Rows]:
    """Updates the manifest's meta and code in place, and returns the new rows of each table."""
    path = folder / layout.UPDATES
    if not manifest.get("updates"):
        return {}
    results: dict[str, dict[str, Rows]] = {}
    try:
        # A process that is killed while it writes leaves an unfinished last line, which is skipped.
        for update in map(json.loads, path.read_bytes().split(b"\n")[:-1]):
            manifest["meta"].update(update.get("meta", {}))
            manifest["code"].update(update.get("code", {}))
            if "rows" in update:
                results[update["result"]] = update["rows"]
        new_rows = {name: [row for rows in results.values() for row in rows.get(name, ())] for name in _KEYS}
        for name, rows in new_rows.items():
            if any(row.keys() - schema.TABLES[name].keys() for row in rows):
                raise ValueError(f"it has rows that don't belong in {name}")
    except FileNotFoundError:  # The run has ended since its manifest was read.
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise layout.damaged(path, error) from error
    return {name: rows for name, rows in new_rows.items() if rows}


def apply_to_table(name: str, table: pd.DataFrame, new_rows: Rows) -> pd.DataFrame:
    stored: dict[object, Rows] = defaultdict(list)
    updated: dict[object, Rows] = defaultdict(list)
    for groups, rows in ((stored, schema.records(table)), (updated, new_rows)):
        for row in rows:
            groups[tuple(map(row.get, _KEYS[name]))].append(row)
    return schema.make_table(name, (row for rows in (stored | updated).values() for row in rows))
