"""The Source tab: the code, with each line's time, memory, graph breaks and recompiles beside it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench import units
from workbench.analysis import line_costs, memory
from workbench.analysis.line_costs import Line, LineCosts
from workbench.analysis.run import AnalyzedRun
from workbench.diagnostics.source_lines import is_machinery, library_of
from workbench.record.places import FRAME
from workbench.record.run import is_profiled
from workbench.record.schema import OBSERVED, records
from workbench.views import sheets
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.privacy import HIDDEN, RedactedRun
from workbench.views.sheets.columns import PLACE, Column, Row, Sheet, amount, place, words

_COSTLIEST_LINES, _MOST_CALLED, _MOST_NAMES = 5, 6, 4
_CODES = {"break": "graph-break", "would recompile": "recompile", "recompile limit": "recompile-limit"}
"""The code of the finding that explains a mark, where it isn't the mark's label."""
_HOW_TIME_IS_COUNTED = (
    "Times are from the trace, with forward and backward added up, so they don't add up to the timed step. "
    "The time of a fused kernel is divided among its nodes in proportion to their eager times, or equally if "
    "those are unknown, and ≈ marks a line that has only a part of a kernel. ≥ marks a line of which some "
    "subgraphs weren't traced, and – one of which none was. A checkpointed region counts as the line that "
    "calls it, and a function with a graph break counts for the line that first called it."
)


@dataclass(frozen=True)
class _Measure:
    """A column beside the code."""

    title: str
    about: str
    costs: LineCosts
    show: Callable[[float], str]
    kind: str = "time"

    @functools.cached_property
    def _overall(self) -> float:
        return self.costs.overall

    def cell(self, line: Line, *, with_calls: bool) -> tuple[str, float]:
        """Returns the text, and the share of the whole column, which is drawn as a bar."""
        costs = self.costs
        value = (costs.total if with_calls else costs.own).get(line)
        if not value:
            return units.MISSING if line in costs.incomplete else "", 0
        sign = "≥" if line in costs.incomplete else "≈" if line in costs.divided else ""
        return sign + self.show(value), round(value / self._overall, 4)

    def cell_without_line(self) -> tuple[str, float]:
        value = sum(self.costs.without_line.values())
        return (self.show(value), round(value / self._overall, 4)) if value else ("", 0)


def source_view(run: AnalyzedRun) -> View:
    measures, marks = _measures(run), _marks(run)
    stacks = line_costs.node_stacks(run)
    lines = {line for stack in stacks.values() for line in stack}.union(
        marks, *(m.costs.total for m in measures)
    )
    if not lines and isinstance(run, RedactedRun):
        return [blocks.note(f"{HIDDEN} It names no line of source.")]
    if not lines:
        return [
            blocks.note(
                "This run names no line of source. To get costs by line, use wb.profile or %workbench, or "
                "record a trace with with_stack=True."
            )
        ]
    block = {
        "type": "source",
        "columns": [{"title": m.title, "about": m.about, "kind": m.kind} for m in measures],
        "withoutLine": [measure.cell_without_line() for measure in measures],
        "files": _files(run, lines, measures, marks, stacks),
        "hasCalls": any(m.costs.calls for m in measures),
    }
    has_replays = "imported" not in run.meta and any(measure.kind == "time" for measure in measures)
    return [
        *blocks.section(
            "Costliest lines", _costliest(run, measures), "These leave out the functions that a line calls."
        ),
        blocks.heading("Annotated source", _about(run, measures)),
        block,
        *blocks.section("What has no line", _without_line(measures)),
        *([blocks.heading("How time is counted", _HOW_TIME_IS_COUNTED)] if has_replays else []),
    ]


def _measures(run: AnalyzedRun) -> list[_Measure]:
    period = "over the recorded steps" if "job" in run.meta else "in a step"
    found = [
        _Measure(backend, f"Traced time under {backend}, {period}", costs, units.duration)
        for backend, costs in line_costs.times_by_line(run).items()
    ]
    if not found and (flops := line_costs.flops_by_line(run)).overall:
        found.append(_Measure("FLOPs", f"FLOPs {period}", flops, units.flops, "flops"))
    if len(run.memory):
        rows = memory.timeline(run.memory, memory.real_backend(run.memory))
        at_peak, allocated = line_costs.memory_by_line(run, rows)
        first = records(rows.head(1))[0]
        whose = "the real job" if first["backend"] == OBSERVED else first["backend"]
        whose = first["device"] if "imported" in run.meta else whose
        whose += ", as predicted" if first["source"] == "predicted" else ""
        found += [
            _Measure("At peak", f"Memory held at the peak of {whose}", at_peak, units.size, "memory"),
            _Measure(
                "Allocated", f"All allocations in the timeline of {whose}", allocated, units.size, "memory"
            ),
        ]
    return found


def _about(run: AnalyzedRun, measures: list[_Measure]) -> str:
    kinds = {measure.kind: measure for measure in reversed(measures)}
    parts = []
    if "time" in kinds:
        parts.append(
            f"Times are {'for the replay of all recorded steps' if 'job' in run.meta else 'per step'}."
        )
    elif is_profiled(run):
        is_to_come = run.meta["status"] != "complete"
        parts.append(
            "Times by line come when the run ends."
            if is_to_come
            else "Times by line need trace=True and a backend."
        )
    if any(measure.costs.divided for measure in measures):
        parts.append("≈ marks a line's share of a fused kernel.")
    if "flops" in kinds and kinds["flops"].costs.incomplete:
        parts.append("≥ and – mark lines with an operator whose FLOPs have no formula.")
    if "memory" in kinds:
        parts.append(f"Memory is that of {kinds['memory'].about.partition(' peak of ')[2]}.")
    if "imported" in run.meta and "time" in kinds:
        parts.append("A trace holds no source code, and files on this machine are never read in its place.")
        parts += run.findings.loc[run.findings["code"] == "function-lines", "message"].tolist()[:1]
    if measures and not any(measure.costs.calls for measure in measures):
        parts.append("Each line has only the costs of its own operations.")
    return " ".join([*parts, "Click a line for its details."])


def _marks(run: AnalyzedRun) -> dict[Line, list[dict[str, Any]]]:
    """A mark has a short `label`, which stands beside the code, and `details`."""
    marks: dict[tuple[Any, Any], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in records(run.breaks):
        why = (row["summary"] or row["reason"]).rstrip(".")
        cost = "" if row["cost_us"] is None else f" Time outside graphs: {units.duration(row['cost_us'])}."
        marks[row["file"], row["line"]]["break"].append(f"Graph break: {why}.{cost}")
        marks[row["caller_file"], row["caller_line"]]["break inside"].append(
            f"Graph break at {place(row)}: {why}."
        )
    for row in records(run.recompiles):
        label = (
            "recompile limit"
            if row["limit_hit"]
            else "would recompile"
            if row["observed"] is False
            else "recompile"
        )
        marks[row["file"], row["line"]][label].append(
            f"{label.capitalize()}: {row['summary'] or row['guard']}."
        )
    for row in records(run.findings):
        if row["code"] not in ("graph-break", "recompile", "recompile-limit"):
            marks[row["file"], row["line"]][row["code"]].append(row["message"])
    return {
        line: [
            {
                "label": label + (f" ×{len(texts)}" if texts[1:] else ""),
                "details": list(dict.fromkeys(texts))[:_MOST_CALLED],
            }
            for label, texts in by_label.items()
        ]
        for line, by_label in marks.items()
        if None not in line
    }


def _files(
    run: AnalyzedRun,
    lines: set[Line],
    measures: list[_Measure],
    marks: dict[Line, list[dict[str, Any]]],
    stacks: dict[tuple[str, str], line_costs.Stack],
) -> list[dict[str, Any]]:
    """The user's own files come first, and then the costliest."""
    findings: dict[Line, list[Row]] = defaultdict(list)
    for row in sheets.run.findings(run.findings):
        findings[row["file"], row["line"]].append(row)
    targets, modules = _called_nodes(stacks), _modules(run)
    main = next((measure for measure in measures if measure.costs.own), None)
    by_file: dict[str, dict[int, Any]] = defaultdict(dict)
    for line in sorted(lines):
        by_file[line[0]][line[1]] = {
            "cells": [measure.cell(line, with_calls=True) for measure in measures],
            "ownCells": [measure.cell(line, with_calls=False) for measure in measures],
            "marks": marks.get(line, []),
            "notes": _unexplained(marks.get(line, []), findings[line]),
            "findings": [{key: row[key] for key in ("severity", "message", "fix")} for row in findings[line]],
            "calls": _calls(main, line) if main else [],
            "modules": modules.get(line, ""),
            "selects": targets.get(line, {}),
        }
    functions: dict[str, dict[int, str]] = defaultdict(dict)
    for row in records(run.sources.dropna(subset="function").drop_duplicates(["file", "function"])):
        functions[row["file"]][row["line"]] = row["function"]
    if "imported" in run.meta:  # A trace names its Python frames as in "model.py(12): forward".
        frames = run.ops.loc[run.ops["kind"] == "python", "name"].dropna().unique()
        for frame in filter(None, map(FRAME.fullmatch, frames)):
            functions[frame[1]][int(frame[2])] = frame[3]
    own: dict[str, float] = defaultdict(float)
    for (file, _), value in main.costs.own.items() if main else ():
        own[file] += value
    files = [
        {
            "file": file,
            "isOwn": library_of(file) is None and not is_machinery(file),
            "about": f"{main.show(own[file])} on its own lines ({main.title})" if main and own[file] else "",
            "functions": functions[file],
            "lines": annotated,
        }
        for file, annotated in by_file.items()
    ]
    return sorted(files, key=lambda entry: (not entry["isOwn"], -own[str(entry["file"])]))


def _unexplained(marks: list[dict[str, Any]], findings: list[Row]) -> list[str]:
    """The details of the marks that no finding on the same line explains."""
    codes = {row["code"] for row in findings}
    labels = ((mark["label"].partition(" ×")[0], mark["details"]) for mark in marks)
    return [text for label, texts in labels if _CODES.get(label, label) not in codes for text in texts]


def _modules(run: AnalyzedRun) -> dict[Line, str]:
    """Says in which modules each line's own operations run, as one `forward` may serve many."""
    names: dict[Line, list[str]] = defaultdict(list)
    for row in records(run.nodes[["file", "line", "module"]].dropna().drop_duplicates()):
        names[row["file"], row["line"]].append(row["module"])
    return {
        line: f"Its operations run in {units.counted(len(found), 'module')}: {units.listed(found, 160)}"
        for line, found in names.items()
    }


def _called_nodes(stacks: dict[tuple[str, str], line_costs.Stack]) -> dict[Line, dict[str, Any]]:
    """A line that has no node of its own selects those that it calls, in the first subgraph that has any."""
    with_own_nodes = {stack[-1] for stack in stacks.values() if stack}
    found: dict[Line, dict[str, Any]] = {}
    for (subgraph, node), stack in stacks.items():
        for line in set(stack) - with_own_nodes:
            if found.setdefault(line, {"subgraph": subgraph, "nodes": []})["subgraph"] == subgraph:
                found[line]["nodes"].append(node)
    return found


def _calls(measure: _Measure, line: Line) -> list[dict[str, Any]]:
    called = sorted(measure.costs.calls.get(line, {}).items(), key=lambda pair: -pair[1])[:_MOST_CALLED]
    return [
        {"file": file, "line": number, "text": measure.show(value), "under": measure.title}
        for (file, number), value in called
    ]


def _costliest(run: AnalyzedRun, measures: list[_Measure]) -> Sheet:
    main = next((measure.costs.own for measure in measures if measure.costs.own), dict[Line, float]())
    texts = {(row["file"], row["line"]): row["text"] for row in records(run.sources)}
    lines = sorted((line for line in main if main[line]), key=lambda line: -main[line])[:_COSTLIEST_LINES]

    def column(measure: _Measure) -> Column:
        return Column(
            measure.title,
            lambda row: measure.cell((row["file"], row["line"]), with_calls=False)[0],
            value=lambda row: measure.costs.own.get((row["file"], row["line"])),
        )

    rows = [
        {"file": line[0], "line": line[1], "text": units.shortened((texts.get(line) or "").strip(), 70)}
        for line in lines
    ]
    return Sheet.of([PLACE, *map(column, measures), words("Code", "text")], rows)


def _without_line(measures: list[_Measure]) -> Sheet:
    rows = []
    for measure in measures:
        parts = sorted(measure.costs.without_line.items(), key=lambda pair: -pair[1])
        if total := sum(value for _, value in parts):
            names = (
                f"{units.shortened(name, 50)} {measure.show(value)}"
                for name, value in parts[:_MOST_NAMES]
                if value
            )
            share = total / measure.costs.overall
            rows.append(
                {
                    "about": measure.about,
                    "amount": measure.show(total),
                    "share": share,
                    "parts": ", ".join(names),
                }
            )
    columns = [
        words("Of", "about"),
        Column("Amount", lambda row: row["amount"]),
        amount("Share", "share", lambda share: f"{share:.1%}"),
        words("Largest parts", "parts"),
    ]
    return Sheet.of(columns, rows)
