"""A diff in words: the likeliest causes first, then the totals, then how far to trust them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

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
    yield from ranked[:1]
    for name, code in _CODES.items():
        if name == "step time" and diff.paired and (verdict := _paired_verdict(diff, a, b)):
            yield verdict
        elif name in measures:
            yield _measure(measures[name], code, unit)
    yield from ranked[1 : 2 * _MOST]
    yield from overhead
    yield from _memory_changes(diff) if not ranked else ()
    yield from _compiler_changes(diff)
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
    """Paired rounds compare each backend with the baseline."""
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
    """By self time, so that a caller doesn't repeat its callee. The loader has a finding of its own."""
    if bool(a.step_count) != bool(b.step_count):
        return
    in_steps = operators.in_steps
    delta = in_steps["self_us_b"] / (b.step_count or 1) - in_steps["self_us_a"] / (a.step_count or 1)
    ops = operators.table.assign(delta=delta)
    ops = ops[ops["kind"].isin(["op", "kernel", "memcpy", "runtime"])]
    ops = ops[~ops["name"].str.match(DATA_LOADING).astype(bool)]
    for row in records(ops.loc[ops["delta"].abs().nlargest(_MOST).index]):
        fate = {"added": ", and is new", "removed": ", and is gone"}.get(row["change"], "")
        amount = _more_or_less(row["delta"], duration(abs(row["delta"])))
        message = f"{shortened(row['name'], 100)} ({row['kind']}) takes {amount} {unit} of its own{fate}."
        yield row["delta"], Finding("op-changed", "info", message)


def _node_changes(diff: DiffTables) -> Iterator[tuple[float, Finding]]:
    """Equal blocks are told once."""
    alike = defaultdict(list)
    for row in records(diff.nodes.dropna(subset="nodes")):
        names = tuple(canonical(row[f"ops_{x}"] or "") for x in "ab")
        # Of several nodes, the row has the line of the costliest, which noise can change.
        place = None if "," in row["nodes"] else (row["file"], row["line"])
        alike[row["phase"], place, names].append(row)
    whole_us = diff.nodes["time_us_a"].sum()
    for (*_, names), rows in alike.items():
        row, delta_us = rows[0], sum(row["delta_us"] for row in rows)
        is_rewritten = names[0] != names[1]
        if not delta_us or abs(delta_us) < (0.002 if is_rewritten else 0.05) * whole_us:
            continue
        before, after = (_calls(row[f"ops_{x}"], row[f"calls_{x}"]) for x in "ab")
        what = f"{before} became {after}, which" if is_rewritten else before
        where = f"In {row['module']}, {row['phase']}" if row["module"] else row["phase"].capitalize()
        places = f", over {len(rows)} such places" if len(rows) > 1 else ""
        effect = f"saves {duration(-delta_us)}" if delta_us < 0 else f"costs {duration(delta_us)} more"
        message = f"{where}: {what} {effect} a step{places}."
        code = "nodes-rewritten" if is_rewritten else "nodes-changed"
        yield delta_us, Finding(code, "info", message, None, row["file"], row["line"])


def _without_nodes(diff: DiffTables) -> list[str]:
    """The sides that have work, and none of it tied to a node."""
    tied = diff.nodes.dropna(subset="nodes")
    sides = (("a", diff.a), ("b", diff.b))
    return [
        label for x, label in sides if diff.nodes[f"time_us_{x}"].any() and not tied[f"time_us_{x}"].any()
    ]


def _overhead_change(diff: DiffTables) -> Iterator[Finding]:
    """Never ranked as a cause: it holds the profiler's own cost, and a wrapper for each piece of a graph."""
    delta_us = diff.nodes.loc[diff.nodes["nodes"].isna(), "delta_us"].sum()
    if abs(delta_us) > _NOTABLE_SHARE * diff.nodes["time_us_a"].sum():
        amount = _more_or_less(delta_us, duration(abs(delta_us)))
        message = f"Work that belongs to no node, such as a backend's wrappers, takes {amount} a step."
        hint = "Tracing inflates this, and an unsplit graph pays for its wrappers only once."
        yield Finding("unattributed-changed", "info", message, hint)


def _calls(names: str | None, count: int) -> str:
    if names is None:
        return "nothing"
    return shortened(names, 80) if count == 1 else f"{count} calls ({listed(names.split(', '), 110)})"


def _memory_changes(diff: DiffTables) -> Iterator[Finding]:
    for row in records(diff.memory[diff.memory["delta_bytes"] != 0].head(_MOST)):
        owner = " of ".join(filter(None, [row["category"], row["module"]])) or (
            "this line" if row["file"] else "no known line"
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
    """Of operators and kernels, if it is a notable share."""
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
            yield Finding("no-steps", "warning", f"{label} marks no steps, so changes per step are unknown.")
        if not side.is_imported and side.total["status"] == "mismatch":
            yield Finding(
                "backend-mismatch", "error", f"{label} gives wrong values. Fast and wrong is not faster."
            )
        if label in _without_nodes(diff):
            message = f"No work of {label} is tied to nodes, so a node's row shows no real saving or cost."
            yield Finding("no-nodes", "warning", message, "Go by the operators.")
        if outside_us := _outside_steps_us(side):
            message = (
                f"{label} has {duration(outside_us)} of work outside its steps. Only raw totals hold it."
            )
            yield Finding("outside-steps", "info", message)
    if left_out := sorted({subgraph for subgraph, _ in a.left_out | b.left_out}):
        message = f"What only one side has a trace of is left out, in {shortened(', '.join(left_out), 100)}."
        yield Finding("left-out", "warning", message)
    if a.step_count and b.step_count and a.step_count != b.step_count:
        message = (
            f"The step counts differ: {a.step_count} against {b.step_count}, over all ranks. "
            "Changes are per step. Only delta_us and the totals are raw."
        )
        yield Finding("per-step", "warning", message)
    if a.times_graphs != b.times_graphs and None not in (a.total["step_us"], b.total["step_us"]):
        whose = diff.a if a.times_graphs else diff.b
        message = f"The time of {whose} is that of its unsplit graphs, and doesn't compare with a whole step."
        yield Finding("basis-differs", "warning", message, "Make both runs in the same way.")
    if not diff.environment.empty:
        message = f"The environments differ in {', '.join(diff.environment['setting'])}."
        yield Finding("environment-differs", "warning", message)
    if diff.paired:
        message = (
            "The times of operators and nodes are those of one traced execution, with the profiler's cost."
        )
        yield Finding(
            "traced-once", "info", message, "Go by the paired rounds, and use these to locate a change."
        )
    else:
        message = (
            "This comparison is unpaired: the two were recorded separately, so a small change may be noise."
        )
        yield Finding("unpaired", "info", message)
