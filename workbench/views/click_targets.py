"""A click target is the subgraph, nodes, operator or source line behind a table row, bar or event.

Clicking the row, bar or event selects its target in every view.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def click_target(row: Mapping[str, Any], *, folded: bool = False) -> dict[str, Any]:
    """`folded` means that the row also covers every subgraph that is identical to its own."""
    nodes = row.get("node") or row.get("nodes")
    # In a diff, a row that only the first side has refers to that side's source line.
    is_gone = "removed" in (row.get("change"), str(row.get("code")).removeprefix("break-"))
    is_gone |= row.get("size_bytes_b") == 0
    found = {
        **{key: row.get(key) for key in ("subgraph", "phase", "backend", "module", "file", "line")},
        "nodes": nodes.split(",") if isinstance(nodes, str) else None,
        "op": row.get("name") if "kind" in row else None,
        "folded": (folded and "subgraph" in row) or None,
        "gone": is_gone or None,
    }
    # A subgraph's first line says little, so it is left out and the page shows the costliest line instead.
    if found["subgraph"] and not found["nodes"]:
        found.update(file=None, line=None)
    return {key: value for key, value in found.items() if value is not None}
