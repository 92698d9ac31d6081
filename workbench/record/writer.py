"""Writes a run as it is measured, so that the run can be opened however the process ends."""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import parquet

from workbench.record import cells, files, schema
from workbench.record import folder as layout
from workbench.record.store import new_id

_ROWS_IN_A_GROUP = 2**16
_COMPACT = {"store_schema": False, "write_statistics": ["rank_id"]}
"""The statistics let a reader skip the rows of other ranks."""


class RunWriter:
    """Writes one new run folder in the store. The run is `incomplete` until its meta says otherwise.

    If the folder is one rank's part of a distributed run, `part` holds that run's id and the rank.
    """

    def __init__(
        self, store: Path, name: str, meta: Mapping[str, Any], part: tuple[str, int] | None = None
    ) -> None:
        now = datetime.now(timezone.utc)
        self.id = new_id() if part is None else part[0]
        self.folder = store / self.id if part is None else layout.part_path(store / self.id, part[1])
        self.meta: dict[str, Any] = {"status": "incomplete", "created": now.isoformat(), **meta}
        self.name = name
        self._tables: list[str] = []
        self._code: dict[str, dict[str, Any]] = {}
        self._snapshots: dict[str, str] = {}
        self._traces: list[dict[str, Any]] = []
        self._has_updates = False
        self._new_code: set[str] = set()
        """The subgraphs whose code has changed since it was last published."""
        self.update()

    def update(self, **meta: Any) -> None:
        """Changes the meta, and publishes the tables and code written so far."""
        self.meta.update(meta)
        manifest = {
            "format": layout.FORMAT_VERSION,
            "id": self.id,
            "name": self.name,
            "meta": self.meta,
            "tables": self._tables,
            "code": self._code,
            "traces": self._traces,
            "snapshots": self._snapshots,
            **({"updates": True} if self._has_updates else {}),
        }
        files.write(self.folder / layout.MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())
        self._new_code.clear()

    def append_meta(self, **meta: Any) -> None:
        """Like `update`, but takes a time that doesn't grow with the size of the run."""
        self.meta.update(meta)
        self._append({"meta": meta})

    def append_rows(self, result: str, rows: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        """Publishes new rows by table. They replace those that were appended for the same `result`."""
        rows = {name: [cells.in_row(dict(row)) for row in table] for name, table in rows.items()}
        self._append({"result": result, "rows": rows})

    def _append(self, update: dict[str, Any]) -> None:
        if self._new_code:
            update["code"] = {subgraph: self._code[subgraph] for subgraph in self._new_code}
        files.append(self.folder / layout.UPDATES, json.dumps(update).encode() + b"\n")
        self._new_code.clear()
        if not self._has_updates:
            self._has_updates = True
            self.update()

    def finish(self, **meta: Any) -> None:
        """Makes the last `update`. By now the tables must hold all the rows that were appended."""
        self._has_updates = False
        self.update(**meta)
        with files.reporting(path := self.folder / layout.UPDATES):
            path.unlink(missing_ok=True)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        table = cells.in_table(table)
        files.write(
            layout.table_path(self.folder, name), table.to_parquet(index=False, write_page_checksum=True)
        )
        if name not in self._tables:
            self._tables.append(name)

    @contextlib.contextmanager
    def table_in_parts(self, name: str) -> Iterator[Callable[[pd.DataFrame], None]]:
        """Writes a large table in parts. Yields a function that adds rows, whose text may be categorical."""
        empty = schema.to_arrow(name, pd.DataFrame())
        # Times and the numbers of events hardly repeat, so a dictionary of them would only cost time.
        repeating = [*schema.text_columns(name), "calls", "step", "line", "rank_id"]
        settings = {"write_page_checksum": True, "use_dictionary": repeating, **_COMPACT}
        with (
            files.creating(layout.table_path(self.folder, name)) as file,
            parquet.ParquetWriter(file, empty.schema, **settings) as stream,
        ):

            def add(rows: pd.DataFrame) -> None:
                rows = cells.in_table(rows)
                for first in range(0, len(rows), _ROWS_IN_A_GROUP):
                    stream.write_table(schema.to_arrow(name, rows.iloc[first : first + _ROWS_IN_A_GROUP]))

            yield add
        self._tables.append(name)

    def new_trace(self) -> contextlib.AbstractContextManager[files.Compressor]:
        """Opens a file for a Chrome trace. It becomes part of the run when it is passed to `list_trace`."""
        return files.compressing(layout.trace_path(self.folder, f"{len(self._traces)}.json.gz"))

    def list_trace(self, file: files.Compressor, backend: str, rank_id: int = 0, **details: Any) -> None:
        rank_id = self.meta.get("rank_id", rank_id)
        self._traces.append({"file": file.path.name, "backend": backend, "rank_id": rank_id, **details})

    def write_snapshot(self, backend: str, snapshot: Mapping[str, Any]) -> None:
        """Stores a memory snapshot as JSON, because a run must not contain pickles."""
        path = layout.snapshot_path(self.folder, f"{len(self._snapshots)}.json.gz")
        with files.compressing(path) as file:
            file.write(json.dumps(snapshot, default=str).encode())
        self._snapshots[backend] = path.name

    def write_code(self, subgraph: str, backend: str | None, text: str) -> None:
        """Stores a subgraph's FX text (`backend` None), or what a backend generated for it."""
        entry = self._entry(subgraph)
        if backend is None:
            entry["fx"] = self._write_text(cells.in_code(text))
        else:
            entry["backends"][backend] = self._write_text(cells.in_code(text))

    def write_blueprint(self, subgraph: str, blueprint: Mapping[str, Any]) -> None:
        """Stores what a repro script needs of a subgraph."""
        self._entry(subgraph)["blueprint"] = self._write_text(json.dumps(blueprint, indent=1))

    def _entry(self, subgraph: str) -> dict[str, Any]:
        self._new_code.add(subgraph)
        return self._code.setdefault(subgraph, {"fx": None, "backends": {}})

    def _write_text(self, text: str) -> str:
        content = text.encode(errors="backslashreplace")
        # Naming files by their content stores equal texts once, and no label has to be a valid file name.
        path = layout.code_path(self.folder, hashlib.sha256(content).hexdigest()[:16] + ".txt")
        if not path.exists():
            files.write(path, content)
        return path.name

    def write_log(self, text: str) -> None:
        if text:
            files.write(self.folder / layout.LOG, text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def all_or_nothing(store: Path, name: str, meta: Mapping[str, Any]) -> Iterator[RunWriter]:
    """Yields a writer whose run is moved into the store only if the block raises no exception."""
    is_new, staging = not store.exists(), store / f".staging-{secrets.token_hex(6)}"
    try:
        yield (writer := RunWriter(staging, name, meta))
        with files.reporting(store / writer.id):
            writer.folder.rename(store / writer.id)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):
                store.rmdir()  # This succeeds only if the store is empty.
