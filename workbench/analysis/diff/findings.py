"""Describes a diff as findings: the likeliest causes first, then the totals, then the caveats."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.analysis.diff import compile_logs, outputs
from workbench.analysis.diff.causes import Causes, is_beyond_margin
from workbench.analysis.diff.side import Side
from workbench.analysis.totals import time_column
from workbench.record.schema import Finding, records
from workbench.record.statistics import FEWEST_EXECUTIONS
from workbench.units import counted, duration, ratio, shortened, signed_percent, size

if TYPE_CHECKING:
    from workbench.analysis.diff import DiffTables

Row = Mapping[str, Any]
_NOTABLE_SHARE = 0.02
_NOTABLE_SHIFT = 0.1
_MOST = 3
_CODES = {"step time": "step-time", "kernel time": "kernel-time", "peak memory": "peak-memory"}
_TIME_TITLES = {"step": "Step time", "graphs": "Time of the unsplit graphs", "parts": "Sum of parts"}
_CAUSES = {"data loading": "data-loading", "exposed communication": "communication"}


def derive(diff: DiffTables, causes: Causes, without_nodes: list[str], a: Side, b: Side) -> Iterator[Finding]:
    """`without_nodes` has the letters of the sides whose work is attributed to no node."""
    measures = {row["measure"]: row for row in records(diff.summary) if row["delta"] is not None}
    if a.times_graphs and "step time" in measures:
        measures["step time"]["measure"] = _TIME_TITLES["graphs"]
    unit = "a step" if a.step_count or b.step_count or not a.is_imported else "in the trace"
    rows = records(causes.table)
    ranked = [_cause(row, unit) for row in rows if row["rank"]]
    unranked = [_cause(row, unit) for row in rows if _is_notable_without_spread(row, causes.step_us)]
    results = outputs.compared(a, b)
    is_wrong = results is not None and results.severity == "error"
    yield from [results] if results and is_wrong else []
    yield from ranked[:1] or _nothing_ranked(rows)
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
    yield from _shifts(causes)
    yield from [*ranked[1:], *unranked][: 2 * _MOST - 1]
    yield from _overhead_change(causes)
    yield from _memory_changes(diff) if not (ranked or unranked) else ()
    yield from _compiler_changes(diff)
    yield from compile_logs.findings(a, b, diff)
    yield from [results] if results and not is_wrong else []
    yield from _unknown_spread(diff, rows, a, b)
    yield from _caveats(diff, without_nodes, a, b)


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
            times = f"{duration(row[time])} under {label} and {duration(base[time])} under {other},"
            message = (
                f"{_TIME_TITLES[row['basis']]}, in paired rounds: "
                f"{times if a.shares_rounds_with(b) else f'from {other} to {label},'} a ratio of "
                f"{ratio(row['ratio'], row['ratio_low'], row['ratio_high'])}: {row['verdict']}."
            )
            return Finding("step-time", "info", message)
    return None


def _cause(row: Row, unit: str) -> Finding:
    is_only_time, delta_us = row["change"] in ("slower", "faster"), row["delta_us"]
    if is_only_time:
        effect = f" by {duration(abs(delta_us))}"
    elif row["change"] in ("more calls", "fewer calls"):
        effect = f", and they take {_more_or_less(delta_us, duration(abs(delta_us)))}"
    else:
        effect = (
            f", which saves {duration(-delta_us)}" if delta_us < 0 else f", which costs {duration(delta_us)}"
        )
    places = f", summed over {row['places']} such places" if (row["places"] or 1) > 1 else ""
    trust = f"margin {duration(row['margin_us'])}" if row["rank"] else "spread unknown"
    text = f"{row['description']}{effect} {unit}{places} ({trust})."
    if row["nodes"] is None:
        message = text[0].upper() + text[1:]
        if row["kind"] in _CAUSES:
            return Finding(_CAUSES[row["kind"]], "info", message)
        return Finding("op-changed", "info", message)
    where = f"In {row['module']}, {row['phase']}" if row["module"] else row["phase"].capitalize()
    code = "nodes-changed" if is_only_time else "nodes-rewritten"
    return Finding(code, "info", f"{where}: {text}", None, row["file"], row["line"])


def _is_notable_without_spread(row: Row, step_us: float) -> bool:
    """Other calls are a fact however they were timed, but a time alone has to be large."""
    least = _NOTABLE_SHARE if row["change"] in ("slower", "faster", "same") else _NOTABLE_SHARE / 10
    return row["margin_us"] is None and abs(row["delta_us"]) > least * step_us


def _nothing_ranked(rows: Sequence[Row]) -> Iterator[Finding]:
    if known := [row for row in rows if row["margin_us"] is not None]:
        what = "node" if known[0]["nodes"] else "operator or kernel"
        which = "" if len(known) == len(rows) else " whose spread is known"
        message = (
            f"No {what}{which} changed its time by more than its margin, which is what chance can explain. "
            f"The widest margin is {duration(max(row['margin_us'] for row in known))}."
        )
        hint = "A change within its margin may still be real. A quieter machine narrows the margins."
        yield Finding("within-spread", "info", message, hint)


def _shifts(causes: Causes) -> Iterator[Finding]:
    for shift in causes.shifts:
        if abs(shift.factor - 1) > _NOTABLE_SHIFT:
            message = (
                f"The work on the {'GPU' if shift.is_of_gpu else 'CPU'} that both sides share typically "
                f"takes {shift.factor:.2f} times as long, over {shift.rows} rows. Only changes beyond that "
                "are ranked."
            )
            hint = "Look for a common cause, such as other sizes, threads or hardware, or a busy machine."
            yield Finding("all-shifted", "info", message, hint)


def _unknown_spread(diff: DiffTables, rows: Sequence[Row], a: Side, b: Side) -> Iterator[Finding]:
    if not (unknown := [row for row in rows if row["margin_us"] is None]):
        return
    reasons, fixes = [], []
    for column, label, side in (("executions_a", diff.a, a), ("executions_b", diff.b, b)):
        fewest = min(row[column] or FEWEST_EXECUTIONS for row in unknown)
        if fewest < FEWEST_EXECUTIONS and side.lacks_graphs:
            reasons.append(f"{label} has {counted(fewest, 'step') if side.step_count else 'no step markers'}")
            fixes.append(f"Trace at least {FEWEST_EXECUTIONS} steps, and better 6.")
        elif fewest < FEWEST_EXECUTIONS and side.timings["spread_us"].isna().all():
            reasons.append(f"{label} stores too few traced executions")
            fixes.append("Profile it again.")
    why = " and ".join(dict.fromkeys(reasons)) or "some subgraphs were traced too few times"
    which = "the changes" if len(unknown) == len(rows) else f"{len(unknown)} of the {len(rows)} rows"
    message = f"The spread is unknown, because {why}. So {which} may be noise, and aren't ranked."
    yield Finding("spread-unknown", "warning", message, " ".join(dict.fromkeys(fixes)) or None)


def _overhead_change(causes: Causes) -> Iterator[Finding]:
    """Reports the change in work that belongs to no node.

    It is never ranked as a cause, because it includes the profiler's overhead and a wrapper for each
    subgraph.
    """
    row = causes.unattributed
    if row is None or abs(row["delta_us"]) <= _NOTABLE_SHARE * causes.step_us:
        return
    if row["margin_us"] is None or is_beyond_margin(row):
        amount = _more_or_less(row["delta_us"], duration(abs(row["delta_us"])))
        message = f"Work that belongs to no node, such as a backend's wrappers, takes {amount} a step."
        hint = "The profiler's overhead inflates this, and an unsplit graph runs its wrappers only once."
        yield Finding("unattributed-changed", "info", message, hint)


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
        ops.loc[ops["kind"].isin(["op", "kernel", "cuda_graph"]), "self_us"].sum()
        for ops in (side.ops, side.step_ops)
    )
    return float(whole_us - inside_us) if whole_us - inside_us > _NOTABLE_SHARE * whole_us else 0.0


def _caveats(diff: DiffTables, without_nodes: list[str], a: Side, b: Side) -> Iterator[Finding]:
    for letter, label, side in (("a", diff.a, a), ("b", diff.b, b)):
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
        if letter in without_nodes:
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
        counts = diff.causes[["executions_a", "executions_b"]].melt()["value"].dropna().tolist() or [1]
        fewest = "" if min(counts) == max(counts) else f"{min(counts)} to "
        what = "operators" if a.lacks_graphs else "operators and nodes"
        message = (
            f"The times of {what} come from {fewest}{counted(max(counts), 'traced execution')}, "
            "and include the profiler's overhead."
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
