"""A selection that is made in Python, checked against the run and completed from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from workbench.errors import OptionError, unknown_name
from workbench.record.run import StoredRun, find_subgraph, is_distributed, require_backend
from workbench.record.schema import records

NOTHING = dict.fromkeys(
    ("run", "rank_id", "subgraph", "node", "nodes", "backend", "phase", "op", "file", "line")
)
_NARROWING = (("subgraph",), ("node",), ("nodes",), ("file", "line"))


def completed(given: Mapping[str, Any], earlier: Mapping[str, Any], run: StoredRun | None) -> dict[str, Any]:
    """In `{**earlier, "subgraph": other}`, the earlier node and line are left over, and are dropped."""
    for key in given.keys() - NOTHING.keys():
        raise unknown_name("part of a selection", key, NOTHING)
    found = {**NOTHING, **given}
    if run is None or found == NOTHING or found["run"] not in (None, run.id):
        return found
    is_stale = False
    for keys in _NARROWING:
        if is_stale and all(found[key] == earlier[key] for key in keys):
            found.update(dict.fromkeys(keys))
        is_stale |= any(found[key] not in (None, earlier[key]) for key in keys)
    if is_distributed(run):
        run = run.rank(found["rank_id"])
    require_backend(run, found["backend"])
    nodes = run.nodes
    if found["subgraph"] is not None:
        found["subgraph"] = find_subgraph(run, found["subgraph"])["subgraph"]
        nodes = nodes[nodes["subgraph"] == found["subgraph"]]
    if not isinstance(found["nodes"], list | tuple | None):
        raise OptionError(f"A selection's nodes are a list, not {found['nodes']!r}.")
    if names := list(dict.fromkeys(filter(None, [found["node"], *(found["nodes"] or ())]))):
        for name in set(names) - set(nodes["node"]):
            raise unknown_name("node", name, nodes["node"])
        node = records(nodes[nodes["node"] == names[0]])[0]
        found.update({key: node[key] for key in ("subgraph", "node", "file", "line")}, nodes=names)
    return {**found, "run": run.id, "rank_id": run.meta.get("rank_id", found["rank_id"] or 0)}
