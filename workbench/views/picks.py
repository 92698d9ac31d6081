"""What a row, a bar or an event stands for. To select it is to select that in every view."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def pick(row: Mapping[str, Any], *, folded: bool = False) -> dict[str, Any]:
    """`folded` says that the row also stands for the subgraphs that are equal to its own."""
    nodes = row.get("node") or row.get("nodes")
    # Of a diff's row: its line is the first side's.
    is_gone = "removed" in (row.get("change"), str(row.get("code")).removeprefix("break-"))
    is_gone |= row.get("size_bytes_b") == 0
    found = {
        **{key: row.get(key) for key in ("subgraph", "phase", "backend", "module", "file", "line")},
        "nodes": nodes.split(",") if isinstance(nodes, str) else None,
        "op": row.get("name") if "kind" in row else None,
        "folded": (folded and "subgraph" in row) or None,
        "gone": is_gone or None,
    }
    if found["subgraph"] and not found["nodes"]:  # A piece's first line says little. Its costliest is shown.
        found.update(file=None, line=None)
    return {key: value for key, value in found.items() if value is not None}
