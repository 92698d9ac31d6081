"""Says in words what the search for a backend's fault has found, from its rows of the table `faults`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from workbench import units
from workbench.record import places
from workbench.record.schema import Finding

Row = Mapping[str, Any]
_MOST_NAMED = 6
_STAGES = {
    "dynamo": ("Dynamo: the step goes wrong even if its graphs run eagerly", ""),
    "aot-autograd": ("AOTAutograd", ""),
    "decompositions": ("the decompositions", "without the decomposition of"),
    "graph-passes": ("Inductor's graph passes, before code generation", "without"),
    "cuda-graphs": ("CUDA graphs", ""),
    "code-generation": ("code generation", "with eager's kernel for"),
}
_WITHOUT_NODES = {
    "any-graph": "No node is at fault: the backend does the same on a graph that has no operator.",
    "not-repeated": "It didn't happen again when the graph was compiled anew, so no node can be named.",
    "outside-graphs": "No graph shows it by itself, on the inputs of its first call.",
    "out-of-time": "The search for the node ran out of time before it had narrowed anything down.",
}
_CUSTOM = (
    "If that is a custom operator, check it with torch.library.opcheck first: a compiler relies on the "
    "strides of its fake kernel, and on the writes that it declares."
)
_MORE_TIME = "To search for longer, raise search_s, and budget_s if you have set it."


def with_fault(finding: Finding, error: str, rows: Sequence[Row]) -> Finding:
    """Completes a finding that says only who went wrong where: with `error`, and with the search's `rows`."""
    if not rows:
        return dataclasses.replace(finding, message=f"{finding.message}: {error}")
    fault, result = rows[-1], rows[-1]["result"]
    fixes = [_MORE_TIME] if result == "out-of-time" else []
    if fault["node"] is None:
        sentences = [_ended(error), _WITHOUT_NODES[result]]
    elif result == "out-of-time":
        sentences = [_ended(error), _how_far(rows)]
    else:
        sentences = [_ended(error)] if fault["status"] == "failed" else []
        sentences += [_nodes(rows), *([_size(fault)] if fault["status"] == "mismatch" else [])]
        if fault["file"] is not None:
            finding = dataclasses.replace(finding, file=fault["file"], line=fault["line"])
    if fault["stage"] in _STAGES:
        sentences.append(_stage(fault))
    elif fault["stage"] == "unknown":
        sentences.append("The search couldn't tell at which stage it starts, or had no time left for that.")
    if fault["stage"] in ("aot-autograd", "code-generation") and any(map(_is_custom, rows)):
        fixes.append(_CUSTOM)
    if fault["node"] is not None:
        fixes.append(
            f"{repro_call(fault)} writes just {'these nodes' if rows[1:] else 'this node'} as a script."
        )
    fix = " ".join(filter(None, [*fixes, finding.fix])) or None
    return dataclasses.replace(finding, message=f"{finding.message}: {' '.join(sentences)}", fix=fix)


def _is_custom(row: Row) -> bool:
    return str(row["target"]).endswith(".default") and not str(row["target"]).startswith("aten.")


def repro_call(fault: Row) -> str:
    return f"run.write_repro({fault['subgraph']!r}, {fault['backend']!r}, 'repro.py', minimal=True)"


def _ended(text: str) -> str:
    return text if text.endswith((".", "…")) else f"{text}."


def _named(row: Row) -> str:
    place = f" at {places.written(row['file'], row['line'], parts=1)}" if row["file"] else ""
    notes = [f"in {row['module']}"] if row["module"] else []
    if row["caller_file"]:
        notes.append(f"called from {places.written(row['caller_file'], row['caller_line'], parts=1)}")
    return f"`{row['target']}`{place}" + (f" ({', '.join(notes)})" if notes else "")


def _nodes(rows: Sequence[Row]) -> str:
    start = "The failure is in" if rows[0]["status"] == "failed" else "the fault is in"
    start += " the backward pass of" if rows[0]["phase"] == "backward" else ""
    if len(rows) == 1:
        return f"{start} {_named(rows[0])}."
    names = [_named(row) for row in rows[:_MOST_NAMED]]
    if len(rows) > _MOST_NAMED:
        names.append(f"{len(rows) - _MOST_NAMED} more")
    if rows[0]["result"] == "not-separable":
        return (
            f"{start} one or more of {len(rows)} nodes that couldn't be checked apart: {units.joined(names)}."
        )
    return f"{start} {len(rows)} nodes, and shows only if they are compiled together: {units.joined(names)}."


def _size(fault: Row) -> str:
    return f"With eager's inputs there, {_ended(fault['error'])}"


def _how_far(rows: Sequence[Row]) -> str:
    span = f"from {_named(rows[0])} to {_named(rows[-1])}" if rows[1:] else _named(rows[0])
    return (
        f"The search ran out of time after {units.counted(rows[0]['compiles'], 'compile')}. It had narrowed "
        f"this down to {units.counted(len(rows), 'node')} of {rows[0]['subgraph']}, {span}."
    )


def _stage(fault: Row) -> str:
    stage, without = _STAGES[fault["stage"]]
    cure = f", and is gone {without} {fault['stage_detail']}" if fault["stage_detail"] else ""
    return f"It starts in {stage}{cure}."
