"""Describes a diff as findings: the likeliest causes first, then the totals, then the caveats."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from workbench.analysis.diff import outputs
from workbench.analysis.diff.by_name import Operators
from workbench.analysis.diff.names import canonical
from workbench.analysis.diff.side import Side
from workbench.analysis.steps import DATA_LOADING
from workbench.analysis.totals import time_column
from workbench.record.schema import Finding, records
from workbench.units import duration, listed, ratio, shortened, signed_percent, size

if TYPE_CHECKING:
    from workbench.analysis.diff import DiffTables

Row = Mapping[str, Any]
_NOTABLE_SHARE = 0.02
_MOST = 3
_CODES = {"step time": "step-time", "kernel time": "kernel-time", "peak memory": "peak-memory"}
_TIME_TITLES = {"step": "Step time", "graphs": "Time of the unsplit graphs", "parts": "Sum of parts"}
_CAUSES = {"data loading": "data-loading", "exposed communication": "communication"}


def derive(diff: DiffTables, operators: Operators, a: Side, b: Side) -> Iterator[Finding]:
    measures = {row["measure"]: row for row in records(diff.summary) if row["delta"] is not None}
    if a.times_graphs and "step time" in measures:
        measures["step time"]["measure"] = _TIME_TITLES["graphs"]
    unit = "a step" if a.step_count or b.step_count or not a.is_imported else "in the trace"
    scale_us = max((row["a"] for row in measures.values() if row["unit"] == "us"), default=0)
    if not diff.nodes.empty and not _without_nodes(diff):
        changes, overhead = list(_node_changes(diff)), list(_overhead_change(diff))
    else:
        overhead = []
        changes = [
            *(
                (m["delta"], _measure(m, code, unit))
                for name, code in _CAUSES.items()
                if (m := measures.get(name))
            ),
            *_op_changes(operators, a, b, unit),
        ]
        changes = [change for change in changes if abs(change[0]) > _NOTABLE_SHARE * scale_us]
    ranked = [finding for _, finding in sorted(changes, key=lambda change: -abs(change[0]))]
    results = outputs.compared(a, b)
    is_wrong = results is not None and results.severity == "error"
    yield from [results] if results and is_wrong else []
    yield from ranked[:1]
    for name, code in _CODES.items():
        if name == "step time" and diff.paired and (verdict := _paired_verdict(diff, a, b)):
            yield verdict
        elif name in measures:
            found = _measure(measures[name], code, unit)
            is_a_time = name == "step time" and not (a.is_imported and b.is_imported)
            yield (
                dataclasses.replace(found, message=found.message + outputs.caveat(results))
                if is_a_time
                else found
            )
    yield from ranked[1 : 2 * _MOST]
    yield from overhead
    yield from _memory_changes(diff) if not ranked else ()
    yield from _compiler_changes(diff)
    yield from [results] if results and not is_wrong else []
    yield from _caveats(diff, a, b)


def _more_or_less(delta: float, amount: str) -> str:
    return f"{amount} {'more' if delta > 0 else 'less'}"


def _measure(row: Row, code: str, unit: str) -> Finding:
    show, per = (size, "") if row["unit"] == "bytes" else (duration, f" {unit}")
    change = f"{_more_or_less(row['delta'], show(abs(row['delta'])))}{per}" if row["delta"] else "unchanged"
    share = f" ({signed_percent(row['delta'] / row['a'])})" if row["a"] and row["delta"] else ""
    title = row["measure"][0].upper() + row["measure"][1:]
    return Finding(code, "info", f"{title}: {change}, from {show(row['a'])} to {show(row['b'])}{share}.")


def _paired_verdict(diff: DiffTables, a: Side, b: Side) -> Finding | None:
    """Returns a verdict if one side is the baseline, since paired rounds compare only with that."""
    for label, other, row, base in ((diff.b, diff.a, b.total, a.total), (diff.a, diff.b, a.total, b.total)):
        if base["verdict"] == "baseline" and row["ratio"] is not None and label != other:
            time = time_column(row)
            message = (
                f"{_TIME_TITLES[row['basis']]}, in paired rounds: "
                f"{duration(row[time])} under {label} and {duration(base[time])} under {other}, a ratio of "
                f"{ratio(row['ratio'], row['ratio_low'], row['ratio_high'])}: {row['verdict']}."
            )
            return Finding("step-time", "info", message)
    return None


def _op_changes(operators: Operators, a: Side, b: Side, unit: str) -> Iterator[tuple[float, Finding]]:
    """Ranks operators by self time, so that a caller doesn't repeat the change of its callee.

    The data loader is left out, because it has its own finding.
    """
    if bool(a.step_count) != bool(b.step_count):
        return
    in_steps = operators.in_steps
    delta = in_steps["self_us_b"] / (b.step_count or 1) - in_steps["self_us_a"] / (a.step_count or 1)
    ops = operators.table.assign(delta=delta)
    ops = ops[ops["kind"].isin(["op", "kernel", "memcpy", "runtime"])]
    ops = ops[~ops["name"].str.match(DATA_LOADING).astype(bool)]
    for row in records(ops.loc[ops["delta"].abs().nlargest(_MOST).index]):
        note = {"added": ", and is new", "removed": ", and is gone"}.get(row["change"], "")
        amount = _more_or_less(row["delta"], duration(abs(row["delta"])))
        message = f"{shortened(row['name'], 100)} ({row['kind']}) takes {amount} self time {unit}{note}."
        yield row["delta"], Finding("op-changed", "info", message)


def _node_changes(diff: DiffTables) -> Iterator[tuple[float, Finding]]:
    """Yields the nodes whose time changed. The same change in repeated blocks is reported once."""
    alike = defaultdict(list)
    for row in records(diff.nodes.dropna(subset="nodes")):
        names = tuple(canonical(row[f"ops_{x}"] or "") for x in "ab")
        # A row with several nodes has the line of the slowest one. Noise can change that, so it isn't in the
        # key.
        place = None if "," in row["nodes"] else (row["file"], row["line"])
        alike[row["phase"], place, names].append(row)
    whole_us = diff.nodes["time_us_a"].sum()
    for (*_, names), rows in alike.items():
        row, delta_us = rows[0], sum(row["delta_us"] for row in rows)
        is_rewritten = names[0] != names[1]
        if not delta_us or abs(delta_us) < (0.002 if is_rewritten else 0.05) * whole_us:
            continue
        what = f"{_rewrite(row)}, which" if is_rewritten else _calls(row["ops_a"], row["calls_a"])
        where = f"In {row['module']}, {row['phase']}" if row["module"] else row["phase"].capitalize()
        places = f", summed over {len(rows)} such places" if len(rows) > 1 else ""
        effect = f"saves {duration(-delta_us)}" if delta_us < 0 else f"costs {duration(delta_us)} more"
        message = f"{where}: {what} {effect} a step{places}."
        code = "nodes-rewritten" if is_rewritten else "nodes-changed"
        yield delta_us, Finding(code, "info", message, None, row["file"], row["line"])


def _without_nodes(diff: DiffTables) -> list[str]:
    """Returns the labels of the sides that have work, none of which is attributed to a node."""
    tied = diff.nodes.dropna(subset="nodes")
    sides = (("a", diff.a), ("b", diff.b))
    return [
        label for x, label in sides if diff.nodes[f"time_us_{x}"].any() and not tied[f"time_us_{x}"].any()
    ]


def _overhead_change(diff: DiffTables) -> Iterator[Finding]:
    """Reports the change in work that belongs to no node.

    It is never ranked as a cause, because it includes the profiler's overhead and a wrapper for each
    subgraph.
    """
    delta_us = diff.nodes.loc[diff.nodes["nodes"].isna(), "delta_us"].sum()
    if abs(delta_us) > _NOTABLE_SHARE * diff.nodes["time_us_a"].sum():
        amount = _more_or_less(delta_us, duration(abs(delta_us)))
        message = f"Work that belongs to no node, such as a backend's wrappers, takes {amount} a step."
        hint = "The profiler's overhead inflates this, and an unsplit graph runs its wrappers only once."
        yield Finding("unattributed-changed", "info", message, hint)


def _rewrite(row: Row) -> str:
    before, after = (_calls(row[f"ops_{x}"], row[f"calls_{x}"]) for x in "ab")
    if row["ops_b"] is None:
        return f"{before} {'was' if row['calls_a'] == 1 else 'were'} removed"
    if row["ops_a"] is None:
        return f"{after} {'was' if row['calls_b'] == 1 else 'were'} added"
    return f"{before} became {after}"


def _calls(names: str | None, count: int) -> str:
    if names is None:
        return "work outside any operator"
    return shortened(names, 80) if count == 1 else f"{count} calls ({listed(names.split(', '), 110)})"


def _memory_changes(diff: DiffTables) -> Iterator[Finding]:
    for row in records(diff.memory[diff.memory["delta_bytes"] != 0].head(_MOST)):
        owner = " of ".join(filter(None, [row["category"], row["module"]])) or (
            "this line" if row["file"] else "an unknown line"
        )
        amount = _more_or_less(row["delta_bytes"], size(abs(row["delta_bytes"])))
        message = f"At the peak, {amount} is held for {owner}."
        yield Finding("memory-changed", "info", message, None, row["file"], row["line"])


def _compiler_changes(diff: DiffTables) -> Iterator[Finding]:
    for row in records(diff.breaks[diff.breaks["change"] != "changed"]):
        is_new = row["change"] == "added"
        message = f"A graph break is {'new' if is_new else 'gone'}: {row['reason'].rstrip('.')}."
        yield Finding(
            f"break-{row['change']}", "warning" if is_new else "info", message, None, row["file"], row["line"]
        )
    if more := int((diff.recompiles["times_b"] - diff.recompiles["times_a"]).sum()):
        message = f"{diff.b} has {_more_or_less(more, str(abs(more))).replace('less', 'fewer')} recompiles."
        yield Finding("recompiles-changed", "warning" if more > 0 else "info", message)


def _outside_steps_us(side: Side) -> float:
    """Returns the time of operators and kernels outside the steps, or 0 if it is a negligible share."""
    whole_us, inside_us = (
        ops.loc[ops["kind"].isin(["op", "kernel"]), "self_us"].sum() for ops in (side.ops, side.step_ops)
    )
    return float(whole_us - inside_us) if whole_us - inside_us > _NOTABLE_SHARE * whole_us else 0.0


def _caveats(diff: DiffTables, a: Side, b: Side) -> Iterator[Finding]:
    for label, side in ((diff.a, a), (diff.b, b)):
        if side.is_partial:
            yield Finding("partial", "warning", f"{label} is partial, so its totals are too low.")
        if not side.has_trace and (a.has_trace or b.has_trace or not side.is_imported):
            yield Finding("no-trace", "warning", f"{label} has no trace, so no operators are compared.")
        elif side.has_trace and not side.step_count:
            yield Finding(
                "no-steps", "warning", f"{label} has no step markers, so changes per step are unknown."
            )
        if not side.is_imported and side.total["status"] == "mismatch":
            yield Finding(
                "backend-mismatch", "error", f"{label} gives wrong values, so its speed doesn't count."
            )
        if label in _without_nodes(diff):
            message = (
                f"None of the work of {label} is attributed to nodes, so the nodes table shows no real "
                "saving or cost."
            )
            yield Finding("no-nodes", "warning", message, "Use the ops table instead.")
        if outside_us := _outside_steps_us(side):
            message = (
                f"{label} has {duration(outside_us)} of work outside its steps. It is included in the raw "
                "totals, but not in the changes per step."
            )
            yield Finding("outside-steps", "info", message)
    if left_out := sorted({subgraph for subgraph, _ in a.left_out | b.left_out}):
        message = (
            "Work that was traced on only one side is left out. This affects "
            f"{shortened(', '.join(left_out), 100)}."
        )
        yield Finding("left-out", "warning", message)
    if a.step_count and b.step_count and a.step_count != b.step_count:
        message = (
            f"The step counts differ: {a.step_count} against {b.step_count}, over all ranks. Changes are "
            "given per step, except for delta_us and the totals, which cover the whole trace."
        )
        yield Finding("per-step", "warning", message)
    if a.times_graphs != b.times_graphs and None not in (a.total["step_us"], b.total["step_us"]):
        whose = diff.a if a.times_graphs else diff.b
        message = (
            f"The time of {whose} covers only its unsplit graphs, so it can't be compared with a whole step."
        )
        yield Finding("basis-differs", "warning", message, "Record both runs in the same way.")
    if not diff.environment.empty:
        message = f"The environments differ in {', '.join(diff.environment['setting'])}."
        yield Finding("environment-differs", "warning", message)
    if diff.paired:
        message = (
            "The times of operators and nodes come from one traced execution, and include the profiler's "
            "overhead."
        )
        yield Finding(
            "traced-once",
            "info",
            message,
            "Judge speed by the paired rounds, and use these times to locate a change.",
        )
    else:
        message = (
            "This comparison is unpaired: the two sides were recorded separately, so a small change may be "
            "noise."
        )
        yield Finding("unpaired", "info", message)
