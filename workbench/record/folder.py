"""Defines where each file lies in a run's folder, and how it is read. See docs/format.md."""

from __future__ import annotations

import gzip
import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError
from workbench.record import schema

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
LABELS = "labels.json"
LOG = "log.txt"
UPDATES = "updates.jsonl"

_REQUIRED = {"id": str, "name": str, "meta": dict, "tables": list, "code": dict}


def table_path(folder: Path, table: str) -> Path:
    return folder / "tables" / f"{table}.parquet"


def code_path(folder: Path, file_name: str) -> Path:
    # A manifest may be untrusted, so the files that it names are looked up only in this folder.
    return folder / "code" / Path(file_name).name


def trace_path(folder: Path, file_name: str) -> Path:
    return folder / "traces" / Path(file_name).name


def snapshot_path(folder: Path, file_name: str) -> Path:
    return folder / "snapshots" / Path(file_name).name


def part_path(folder: Path, rank_id: int) -> Path:
    return folder / "ranks" / str(rank_id)


def damaged(path: Path, cause: object) -> WorkbenchError:
    return WorkbenchError(f"Can't read {path}: {cause}")


def read_json(path: Path) -> Any:
    try:
        # Given bytes, json detects UTF-8, UTF-16 and a byte-order mark by itself.
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise damaged(path, error) from error


def read_table(folder: Path, name: str, rank_id: int | None = None) -> pd.DataFrame:
    """With a `rank_id`, only that rank's rows are ever in memory."""
    import pandas as pd
    import pyarrow

    path = table_path(folder, name)
    try:
        only = None if rank_id is None else [("rank_id", "==", rank_id)]
        return schema.conform(name, pd.read_parquet(path, filters=only, page_checksum_verification=True))
    except (OSError, ValueError, TypeError, pyarrow.ArrowException) as error:
        raise damaged(path, error) from error


def read_snapshot(folder: Path, file_name: str) -> Any:
    path = snapshot_path(folder, file_name)
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise damaged(path, error) from error


def read_labels(folder: Path) -> dict[str, Any]:
    """Reads the name and tags that the user set later.

    They are kept outside the manifest, because a run in progress keeps rewriting that.
    """
    path = folder / LABELS
    labels = read_json(path) if path.exists() else {}
    if not isinstance(labels, dict) or not isinstance(tags := labels.get("tags", []), list):
        raise damaged(path, "it holds no name and tags")
    if not all(isinstance(text, str) for text in (labels.get("name", ""), *tags)):
        raise damaged(path, "its name and tags aren't strings")
    return labels


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json(path)
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise damaged(path, "it isn't the manifest of a run")
    if manifest["format"] > FORMAT_VERSION:
        raise WorkbenchError(
            f"{path} is of format {manifest['format']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dynamo-workbench to open it."
        )
    for key, kind in _REQUIRED.items():
        if not isinstance(manifest.get(key), kind):
            raise damaged(path, f"its {key!r} is missing or malformed")
    for key in ("status", "created"):
        if not isinstance(manifest["meta"].get(key), str):
            raise damaged(path, f"its {key!r} is missing or malformed")
    traces = manifest.setdefault("traces", [])
    if not isinstance(traces, list) or not all(map(_is_trace_entry, traces)):
        raise damaged(path, "its 'traces' is malformed")
    parts = manifest.get("parts", [])
    if not isinstance(parts, list) or not all(type(rank_id) is int for rank_id in parts):
        raise damaged(path, "its 'parts' is malformed")
    return manifest


def _is_trace_entry(entry: object) -> bool:
    fields = {"file": str, "backend": str, "rank_id": int}
    return isinstance(entry, dict) and all(isinstance(entry.get(key), kind) for key, kind in fields.items())
