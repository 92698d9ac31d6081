"""Validates a selection that is set from Python, and fills in the rest of it from the run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from workbench.errors import OptionError, unknown_name
from workbench.record.run import StoredRun, find_subgraph, is_distributed, require_backend
from workbench.record.schema import records

EMPTY_SELECTION = dict.fromkeys(
    ("run", "rank_id", "subgraph", "node", "nodes", "backend", "phase", "op", "file", "line")
)
_COARSE_TO_FINE = (("subgraph",), ("node",), ("nodes",), ("file", "line"))


def complete_selection(
    given: Mapping[str, Any], earlier: Mapping[str, Any], run: StoredRun | None
) -> dict[str, Any]:
    """Returns `given` with all its keys filled in.

    When a coarser key changes, finer keys that still have their earlier values are dropped. For example,
    `{**earlier, "subgraph": other}` loses the earlier node and line.
    """
    for key in given.keys() - EMPTY_SELECTION.keys():
        raise unknown_name("part of a selection", key, EMPTY_SELECTION)
    found = {**EMPTY_SELECTION, **given}
    if run is None or found == EMPTY_SELECTION or found["run"] not in (None, run.id):
        return found
    is_stale = False
    for keys in _COARSE_TO_FINE:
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
        raise OptionError(f"A selection's nodes must be a list, not {found['nodes']!r}.")
    if names := list(dict.fromkeys(filter(None, [found["node"], *(found["nodes"] or ())]))):
        for name in set(names) - set(nodes["node"]):
            raise unknown_name("node", name, nodes["node"])
        node = records(nodes[nodes["node"] == names[0]])[0]
        found.update({key: node[key] for key in ("subgraph", "node", "file", "line")}, nodes=names)
    return {**found, "run": run.id, "rank_id": run.meta.get("rank_id", found["rank_id"] or 0)}
