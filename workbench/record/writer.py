"""Writes a run as it is measured, so that whatever ends the process leaves a run that opens."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.errors import WorkbenchError
from workbench.record import folder as layout
from workbench.record.run import Run


class RunWriter:
    """Owns one new folder of the store. The run is `incomplete` until its meta says otherwise."""

    def __init__(self, store: Path, name: str, meta: Mapping[str, Any]) -> None:
        now = datetime.now(timezone.utc)
        self.id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self.folder = store / self.id
        self.meta: dict[str, Any] = {"status": "incomplete", "created": now.isoformat(), **meta}
        self._name = name
        self._tables: list[str] = []
        self._code: dict[str, dict[str, Any]] = {}
        self.update()

    def update(self, **meta: Any) -> None:
        """Changes the meta, and publishes the tables and code written so far."""
        self.meta.update(meta)
        manifest = {
            "format": layout.FORMAT_VERSION,
            "id": self.id,
            "name": self._name,
            "meta": self.meta,
            "tables": self._tables,
            "code": self._code,
        }
        _write(self.folder / layout.MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        _write(layout.table_path(self.folder, name), table.to_parquet(index=False))
        if name not in self._tables:
            self._tables.append(name)

    def write_code(self, subgraph: str, backend: str | None, text: str) -> None:
        """Stores a subgraph's FX text (`backend` None), or what a backend generated for it."""
        entry = self._entry(subgraph)
        if backend is None:
            entry["fx"] = self._write_text(text)
        else:
            entry["backends"][backend] = self._write_text(text)

    def write_blueprint(self, subgraph: str, blueprint: Mapping[str, Any]) -> None:
        """Stores what a repro script needs of a subgraph."""
        self._entry(subgraph)["blueprint"] = self._write_text(json.dumps(blueprint, indent=1))

    def _entry(self, subgraph: str) -> dict[str, Any]:
        return self._code.setdefault(subgraph, {"fx": None, "backends": {}})

    def _write_text(self, text: str) -> str:
        content = text.encode(errors="backslashreplace")
        # Named by content: equal texts are stored once, and no label has to be a valid file name.
        path = layout.code_path(self.folder, hashlib.sha256(content).hexdigest()[:16] + ".txt")
        if not path.exists():
            _write(path, content)
        return path.name

    def write_log(self, text: str) -> None:
        if text:
            _write(self.folder / layout.LOG, text.encode(errors="backslashreplace"))

    def open(self, keepsakes: object = None) -> Run:
        run = Run(self.folder)
        run._keepsakes = keepsakes  # noqa: SLF001
        return run


def _write(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise WorkbenchError(f"Can't write {path}: {error.strerror or error}") from error
