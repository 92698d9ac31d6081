"""Builds the tables and the code of one rank from the processes that logged them."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from workbench.diagnostics import source_lines
from workbench.diagnostics.cures.table import cures_table
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.source_lines import LoggedFiles, SourceLine
from workbench.importers.compile_log import caches, diagnosis, frame_traces, fx_text, phases
from workbench.importers.compile_log.compiles import Compile, Process
from workbench.importers.compile_log.fx_text import FxGraph
from workbench.record import schema
from workbench.record.schema import Finding
from workbench.record.writer import RunWriter

BACKENDS = ("aot_autograd", "inductor")
_WHOLE = "the whole graph, as Dynamo gave it"
_COLLECTIVE = re.compile(r"(\w+?)_?(?:\.default)?$")
_NO_COMPILES = Finding(
    "log-no-compiles",
    "warning",
    "The log has no compile, and no graph that is whole.",
    "Set TORCH_TRACE before the job starts, and let it run until it has called its compiled code.",
)


class RankTables:
    """Writes each graph's code as it is read, and collects the rows."""

    def __init__(self, writer: RunWriter, processes: Sequence[Process]) -> None:
        self._writer = writer
        self._rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._backends: set[str] = set()
        compiles = [logged for process in processes for logged in process.compiles]
        texts = {text: fx_text.read(text) for text in {logged.graph for logged in compiles} if text}
        graphs = {logged: texts[logged.graph] for logged in compiles if logged.graph}
        self._quoted = {place: code for process in processes for place, code in process.quoted.items()}
        for graph in texts.values():
            self._quoted |= {(line.file, line.line): code for line, code in graph.quoted.items() if code}
        folders = {folder for process in processes for folder in process.torch_folders()}
        with source_lines.of_another_process(LoggedFiles(folders, self._quoted)):
            traces: dict[Compile, FrameTrace] = {}
            for process in processes:
                traces |= frame_traces.traces_of(process.compiles, graphs)
            phases_s = {trace: phases.of_frame(logged) for logged, trace in traces.items()}
            for logged, trace in traces.items():
                self._add(logged, trace, graphs.get(logged), phases_s[trace])
            self._diagnosed = diagnosis.diagnose(list(traces.values()), phases_s)

    @property
    def backends(self) -> list[str]:
        return [backend for backend in BACKENDS if backend in self._backends]

    def tables(self, notes: Sequence[Finding]) -> dict[str, pd.DataFrame]:
        found, rows = self._diagnosed, dict(self._rows)
        rows["breaks"] = [dict(vars(row)) for row in found.breaks]
        rows["recompiles"] = [
            {**vars(each.row), "compile_id": each.trace.compile_id} for each in found.recompiles
        ]
        findings = [*found.findings, *notes, *caches.findings(rows.get("caches", ()))]
        if "frames" not in rows:
            findings.append(_NO_COMPILES)
        named = {(each.file, each.line) for each in findings} | {
            (row.get(file), row.get(line))
            for table in rows.values()
            for row in table
            for file, line in (("file", "line"), ("caller_file", "caller_line"))
        }
        rows["sources"] = [
            {"file": file, "line": line, "text": text.strip()}
            for (file, line), text in sorted(self._quoted.items())
            if (file, line) in named
        ]
        return {
            **{name: schema.make_table(name, table) for name, table in rows.items() if table},
            "cures": cures_table(findings),
            "findings": schema.findings_table(schema.by_severity(findings)),
        }

    def _add(
        self, logged: Compile, trace: FrameTrace, graph: FxGraph | None, phases_s: dict[str, float]
    ) -> None:
        where = trace.source
        if source_lines.is_machinery(where.file):  # For one of torch's own frames, the user's line says more.
            inner = (
                [line for line in graph.quoted if not source_lines.is_machinery(line.file)] if graph else []
            )
            where = next(iter(inner), None) or source_lines.innermost(trace.callers) or where
        function = trace.naming.function if trace.naming.is_wrapper else trace.source.function
        keys: dict[str, Any] = {"function": function, **_place(where), "graph": None}
        if logged.has_graph or logged.output_code:
            keys["graph"] = f"g{len(self._rows['graphs'])}"
            self._add_graph(logged, keys, graph, f"{function} (resumed)" if trace.is_resumed else function)
        backend = "inductor" if logged.output_code else "aot_autograd" if logged.aot_graphs else None
        for scope, times_s in (("capture", phases_s), ("backward", phases.of_backward(logged))):
            self._rows["compiles"] += [
                {**keys, "scope": scope, "backend": backend, "phase": phase, "compile_s": time_s}
                for phase, time_s in times_s.items()
            ]
        keys["compile_id"] = logged.compile_id
        self._rows["caches"] += [{**keys, **dataclasses.asdict(lookup)} for lookup in logged.lookups]
        self._rows["frames"].append(
            {
                **keys,
                "outcome": _outcome(logged, trace),
                "error": trace.failure and trace.failure.description,
                "program": graph and graph.program,
                "collectives": None if logged.collectives is None else _collectives(logged.collectives),
                "is_recompile": (logged.compile_id or "").rpartition("/")[2] not in ("", "0")
                and "/" in (logged.compile_id or ""),
                "restarts": logged.attempt,
                "triton_kernels": sum(code.count("@triton.jit") for code in logged.output_code)
                if logged.output_code
                else None,
                "compile_s": phases.total_s(logged),
                "backward_s": logged.backward_s,
                "autotune_s": logged.autotune_s,
            }
        )

    def _add_graph(self, logged: Compile, keys: Mapping[str, Any], graph: FxGraph | None, label: str) -> None:
        subgraph, count = f"{keys['graph']}.s0", len(graph.nodes) if graph else None
        ids = {"graph": keys["graph"], "subgraph": subgraph}
        self._rows["graphs"].append({**keys, "nodes": count})
        self._rows["subgraphs"].append(
            {
                **ids,
                "label": label,
                "reason": _WHOLE,
                "nodes": count,
                "fingerprint": graph and graph.fingerprint,
                "measured_as": subgraph,
                "file": keys["file"],
                "line": keys["line"],
            }
        )
        self._rows["nodes"] += [
            {**ids, "node": node.name, "target": node.target, **_place(node.source)}
            for node in (graph.nodes if graph else ())
        ]
        if logged.graph:
            self._writer.write_code(subgraph, None, logged.graph)
        for backend, texts in zip(BACKENDS, (logged.aot_graphs, logged.output_code), strict=True):
            if texts:
                self._backends.add(backend)
                self._writer.write_code(subgraph, backend, "\n\n".join(dict.fromkeys(texts)))


def _place(line: SourceLine | None) -> dict[str, Any]:
    is_known = line is not None and line.file != frame_traces.UNKNOWN.file
    return {"file": line.file, "line": line.line} if line and is_known else {"file": None, "line": None}


def _outcome(logged: Compile, trace: FrameTrace) -> str:
    if trace.limit_hit:
        return "limit"
    if trace.failure:
        return "failed"
    if logged.metrics is None and logged.compile_id:
        return "unfinished" if "/" in logged.compile_id else "no-graph"
    if trace.compiled_code is None and trace.break_reports:
        return "skipped"
    return "compiled" if logged.has_graph or logged.output_code else "no-graph"


def _collectives(operators: Sequence[str]) -> str:
    names = (name[1] if (name := _COLLECTIVE.search(each[-100:])) else "unknown" for each in operators)
    return ", ".join(name for name in names if name != "wait_tensor")
