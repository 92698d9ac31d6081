"""Diffs everything besides the traces: totals, memory, code, graph breaks, recompiles and the environment."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pandas as pd

from workbench.analysis.diff import compile_logs
from workbench.analysis.diff.names import canonical
from workbench.analysis.diff.side import Side
from workbench.analysis.memory import alive, timeline
from workbench.analysis.steps import means
from workbench.errors import WorkbenchError
from workbench.record import cells
from workbench.record.schema import records

_ENVIRONMENT = ("device", "device_name", "threads", "platform", "world_size", "git_commit", "step")
# Comments in code hold paths, line numbers and counters, which can change while the code stays the same.
_COMMENT = re.compile(r"\s*#(?!\s*(include|pragma|if|else|endif|define)\b)")


def summary(a: Side, b: Side) -> pd.DataFrame:
    """Compares the totals. Times are for one step, or for the whole trace if it has no step markers."""
    first, second = _measures(a), _measures(b)
    rows = [(*key, first[key], second[key]) for key in first if (first[key], second[key]) != (None, None)]
    table = pd.DataFrame(rows, columns=["measure", "unit", "a", "b"]).astype({"a": "float64", "b": "float64"})
    table["delta"] = table["b"] - table["a"]
    if bool(a.step_count) != bool(b.step_count) and (a.is_imported or b.is_imported):
        table.loc[table["unit"] == "us", "delta"] = None  # One step can't be compared with a whole trace.
    if a.times_graphs != b.times_graphs or (a.run.id == b.run.id and not a.shares_rounds_with(b)):
        table.loc[table["measure"] == "step time", "delta"] = None
    return table


def _measures(side: Side) -> dict[tuple[str, str], float | None]:
    # A profiled run traces each subgraph once, however often a step calls it. Its `steps` table therefore
    # doesn't show how a real step's time is divided.
    mean = means(side.steps if side.lacks_graphs else side.steps[:0])
    self_us = side.step_ops.groupby("kind")["self_us"].sum() / (side.step_count or 1)

    def count(table: pd.DataFrame) -> int | None:
        return len(table) if side.has_graph_tables else None

    kernel_us = self_us.filter(["kernel", "cuda_graph"]).sum(min_count=1)
    cpu_kinds = ["op"] if side.has_gpu else ["op", "kernel"]
    step_us = mean["duration_us"] if side.is_imported else side.total["step_us"]
    return {
        ("step time", "us"): step_us if side.step_count or not side.is_imported else None,
        ("data loading", "us"): mean["data_loading_us"],
        ("kernel time", "us"): kernel_us if side.has_gpu and pd.notna(kernel_us) else None,
        ("operator time on the CPU", "us"): self_us.filter(cpu_kinds).sum() if side.has_trace else None,
        ("GPU compute", "us"): mean["compute_us"],
        ("GPU communication", "us"): mean["communication_us"],
        ("exposed communication", "us"): mean["exposed_communication_us"],
        ("GPU copies", "us"): mean["copy_us"],
        ("GPU idle", "us"): mean["idle_us"],
        ("peak memory", "bytes"): side.total["peak_bytes"],
        ("reserved memory", "bytes"): side.run.segments["reserved_bytes"].sum() or None,
        ("steps", "count"): (side.step_count or None) if side.lacks_graphs else None,
        ("graphs", "count"): count(side.run.graphs),
        ("graph breaks", "count"): count(side.run.breaks),
        ("recompiles", "count"): count(side.run.recompiles),
        **compile_logs.measures(side),
    }


def memory(a: Side, b: Side) -> pd.DataFrame:
    owner = ["category", "module", "file", "line"]
    has_both = all((side.run.memory["backend"] == side.backend).any() for side in (a, b))
    sizes = [
        alive(timeline(side.run.memory, side.backend) if has_both else side.run.memory[:0]).assign(
            side=f"size_bytes_{x}"
        )
        for x, side in (("a", a), ("b", b))
    ]
    sums = pd.concat(sizes).groupby([*owner, "side"], dropna=False)["size_bytes"].sum().unstack(fill_value=0)
    table = sums.reindex(columns=["size_bytes_a", "size_bytes_b"]).rename_axis(columns=None).reset_index()
    table = _with_moved_lines_matched(table) if a.run.id != b.run.id else table
    table["delta_bytes"] = table["size_bytes_b"] - table["size_bytes_a"]
    return table.sort_values("delta_bytes", key=abs, ascending=False, kind="stable", ignore_index=True)


def _with_moved_lines_matched(table: pd.DataFrame) -> pd.DataFrame:
    """Merges the rows of a line that an edit moved.

    If a new line holds exactly the bytes that another line of the same module no longer holds, the two are
    taken to be the same line.
    """
    alike = ["category", "module", "where", "size_bytes"]
    where = table["file"].map(cells.unnumbered, na_action="ignore")
    table = table.assign(size_bytes=table["size_bytes_a"] + table["size_bytes_b"], where=where)
    gone, new = (
        rows.assign(nth=rows.groupby(alike, dropna=False).cumcount()).reset_index()
        for rows in (table[table["size_bytes_b"] == 0], table[table["size_bytes_a"] == 0])
    )
    pairs = gone.merge(new, on=[*alike, "nth"], suffixes=("_gone", "_new"))
    table.loc[pairs["index_new"], "size_bytes_a"] = pairs["size_bytes"].to_numpy()
    return table.drop(pairs["index_gone"]).drop(columns=["size_bytes", "where"])


def environment(a: Side, b: Side) -> pd.DataFrame:
    first, second = _settings(a), _settings(b)
    keys = first.keys() & second.keys() if a.is_imported != b.is_imported else first.keys() | second.keys()
    rows = [
        (key, first.get(key), second.get(key)) for key in sorted(keys) if first.get(key) != second.get(key)
    ]
    return pd.DataFrame(rows, columns=["setting", "a", "b"], dtype=object)


def _settings(side: Side) -> dict[str, Any]:
    meta = side.run.meta
    nested = {f"{name}.{key}": value for name in ("versions", "options") for key, value in meta[name].items()}
    point = meta.get("benchmark", {}).get("point") or {}
    nested |= {f"sweep.{name}": value for name, value in point.items()}
    return {**{key: meta[key] for key in _ENVIRONMENT if key in meta}, **nested}


def breaks(a: Side, b: Side) -> pd.DataFrame:
    """Matches graph breaks by their text, because an edit changes line numbers."""
    return _counts(a, b, "breaks", ["reason", "code"], ["file", "line"], "hits")


def recompiles(a: Side, b: Side) -> pd.DataFrame:
    return _counts(a, b, "recompiles", ["function", "guard", "limit_hit"], [], "times")


def _counts(a: Side, b: Side, name: str, keys: list[str], shown: list[str], count: str) -> pd.DataFrame:
    found: dict[tuple[Any, ...], dict[str, Any]] = {}
    for letter, side in (("a", a), ("b", b)) if a.has_graph_tables and b.has_graph_tables else ():
        for row in records(getattr(side.run, name)):
            entry = found.setdefault(tuple(map(row.get, keys)), {f"{count}_a": 0, f"{count}_b": 0})
            entry.update({column: row[column] for column in keys + shown})
            entry[f"{count}_{letter}"] += 1 if row.get(count) is None else row[count]
    rows = [
        {**row, "change": "changed" if before and after else "added" if after else "removed"}
        for row in found.values()
        if (before := row[f"{count}_a"]) != (after := row[f"{count}_b"])
    ]
    return pd.DataFrame(rows, columns=[*keys, *shown, f"{count}_a", f"{count}_b", "change"])


def code(a: Side, b: Side) -> pd.DataFrame:
    # A log has whole graphs, which can't be matched with a profile's subgraphs.
    are_alike = a.has_graph_tables and b.has_graph_tables and a.lacks_graphs == b.lacks_graphs
    rows = list(_code_rows(a, b)) if are_alike else []
    return pd.DataFrame(rows, columns=["label", "subgraph_a", "subgraph_b", "what", "text"])


def _code_rows(a: Side, b: Side) -> Iterator[tuple[Any, ...]]:
    first, second = _by_label(a), _by_label(b)
    seen = set()
    for key in {**first, **second}:
        row_a, row_b = first.get(key, {}), second.get(key, {})
        if (pair := (row_a.get("fingerprint"), row_b.get("fingerprint"))) in seen:
            continue
        seen.add(pair)
        ids = row_a.get("subgraph"), row_b.get("subgraph")
        graphs = _lines(a, ids[0], None), _lines(b, ids[1], None)
        generated = _lines(a, ids[0], a.backend), _lines(b, ids[1], b.backend)
        texts = {"graph": graphs if pair[0] != pair[1] else None, "generated": generated}
        for what, both in texts.items():
            if both is None or both[0] is None or both[1] is None or (what == "generated" and both == graphs):
                continue
            if text := "\n".join(difflib.unified_diff(both[0], both[1], *Side.labels(a, b), lineterm="")):
                yield key[0], *ids, what, text


def _by_label(side: Side) -> dict[tuple[str, int], dict[str, Any]]:
    seen: Counter[str] = Counter()
    rows = {}
    for row in records(side.run.subgraphs):
        rows[row["label"], seen[row["label"]]] = row
        seen[row["label"]] += 1
    return rows


def _lines(side: Side, subgraph: str | None, backend: str | None) -> list[str] | None:
    """Returns the lines of code without comments and generated names, or None if the backend didn't run."""
    with contextlib.suppress(WorkbenchError):
        text = side.run.code(subgraph, backend) if subgraph else ""
        return [canonical(line) for line in text.splitlines() if line.strip() and not _COMMENT.match(line)]
    return None
