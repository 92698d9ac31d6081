"""Gathers the records of a log into one `Compile` for each attempt by a process to compile a frame."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from workbench.diagnostics import guard_text
from workbench.diagnostics.compile_times import Span, phase_of
from workbench.diagnostics.guard_text import FailedGuard
from workbench.diagnostics.source_lines import SourceLine, with_slashes
from workbench.diagnostics.values import Value
from workbench.importers.compile_log import entries, frame_values
from workbench.importers.compile_log.caches import Lookup, LookupReader
from workbench.importers.compile_log.records import Record

_AOT_GRAPHS = {
    "aot_inference_graph": "forward",
    "aot_forward_graph": "forward",
    "aot_backward_graph": "backward",
}
_TORCH_FOLDER = re.compile(r"(.*/torch)/(?:_dynamo|_inductor|_functorch|_export|fx)/")
_VERSION_IN_CODE = re.compile(rb"^# torch version: (\S{1,60})", re.MULTILINE)
_QUOTED_FRAME = re.compile(r'File "(.*)", line (\d{1,9}), in .*\n +(?!File ")(\S.*)')
_LONGEST_LINE, _LONGEST_REPORT = 2_000, 50_000
"""Dynamo's reports are shortened to these, because the patterns that read them can take quadratic time."""


@dataclass(eq=False)
class Compile:
    compile_id: str | None
    """AOTInductor and torch.export give none."""
    code: SourceLine | None = None
    """The function's file, its first line, and the name of its code object."""
    callers: list[SourceLine] = field(default_factory=list)
    all_callers: list[SourceLine] | None = None
    """The stack at a new dynamic size. Unlike `callers`, it lacks no frame."""
    has_started: bool = False
    attempt: int = 0
    metrics: entries.Metrics | None = None
    """It is None until the compile has ended."""
    break_reports: list[str] = field(default_factory=list)
    has_damaged_break: bool = False
    failed_guards: list[str] = field(default_factory=list)
    error_text: str = ""
    side_effects: str = ""
    values: dict[str, Value] = field(default_factory=dict)
    classes: dict[str, str | None] = field(default_factory=dict)
    """The classes of the variables that say whose function it is."""
    has_graph: bool = False
    graph: str | None = None
    aot_graphs: list[str] = field(default_factory=list)
    output_code: list[str] = field(default_factory=list)
    collectives: list[str] | None = None
    lookups: list[Lookup] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    later_spans: list[Span] = field(default_factory=list)
    backward_s: float | None = None
    autotune_s: float | None = None

    def guards(self) -> list[FailedGuard]:
        reason = self.metrics and self.metrics.recompile_reason
        return [guard_text.read(text) for text in self.failed_guards or ([bounded(reason)] if reason else [])]


class Process:
    """What one process has logged."""

    def __init__(self, strings: dict[int, str]) -> None:
        self.rank: int | None = None
        self.compiles: list[Compile] = []
        self.torch_version: str | None = None
        self.quoted: dict[tuple[str, int], str] = {}
        self._strings = strings
        self._latest: dict[str | None, Compile] = {}
        self._tensors: dict[tuple[int, int], entries.Tensor] = {}
        self._begun: dict[str, list[int]] = defaultdict(list)
        self._lookups = LookupReader()

    def torch_folders(self) -> set[str]:
        found = (_TORCH_FOLDER.match(with_slashes(name[:_LONGEST_LINE])) for name in self._strings.values())
        return {folder[1] for folder in found if folder}

    def add(self, record: Record) -> None:
        envelope, payload = record.envelope, record.payload
        if envelope.chromium_event:
            self._add_event(envelope, payload)
        elif envelope.describe_tensor:
            tensor = envelope.describe_tensor
            self._tensors[tensor.describer_id, tensor.id] = tensor
        elif (source := envelope.describe_source) and envelope.compile_id:
            if described := self._tensors.get((source.describer_id, source.id)):
                self._compile(envelope).values.update(frame_values.of_tensor(source.source, described))
        elif envelope.artifact:
            self._add_artifact(envelope, envelope.artifact.name, payload)
        elif envelope.dynamo_start:
            self._start(envelope, envelope.dynamo_start)
        elif envelope.create_symbol and envelope.compile_id:
            self._add_symbol(self._compile(envelope), envelope.create_symbol)
        elif envelope.compilation_metrics:
            self._end(self._compile(envelope, is_part_of_it=True), envelope.compilation_metrics)
        elif metrics := envelope.bwd_compilation_metrics or envelope.compilation_metrics_runtime:
            self._add_later_time(envelope, metrics)
        elif envelope.dynamo_output_graph or (envelope.exported_program and payload):
            self._set_graph(self._compile(envelope, is_part_of_it=True), payload)
        elif payload is not None:
            self._add_text(envelope, payload)

    def _compile(self, envelope: entries.Envelope, *, is_part_of_it: bool = False) -> Compile:
        """A record that `is_part_of_it` can't follow the compile's end. If it does, the id is used again."""
        compile_id = envelope.compile_id
        found = self._latest.get(compile_id)
        if found is None or (is_part_of_it and found.metrics is not None):
            found = self._new(compile_id)
        found.attempt = max(found.attempt, envelope.attempt or 0)
        return found

    def _new(self, compile_id: str | None) -> Compile:
        self.compiles.append(found := Compile(compile_id))
        self._latest[compile_id] = found
        return found

    def _start(self, envelope: entries.Envelope, start: entries.WithStack) -> None:
        found = self._compile(envelope, is_part_of_it=True)
        found = self._new(found.compile_id) if found.has_started else found
        found.has_started = True
        self._tensors.clear()
        found.callers = self._lines(start.stack)
        # In the first logs, the stack ended inside Dynamo and not at the compiled function.
        if found.callers and not _is_dynamos_entry(found.callers[-1]):
            found.code = found.callers.pop()

    def _lines(self, stack: list[entries.StackFrame]) -> list[SourceLine]:
        lines = []
        for frame in stack:
            file = self._strings.get(frame.filename, "<unknown>")
            lines.append(SourceLine(file, frame.line or 0, frame.name))
            if frame.loc:
                self.quoted[file, frame.line or 0] = frame.loc
        return lines

    def _add_symbol(self, found: Compile, symbol: entries.Symbol) -> None:
        found.values.update(frame_values.of_symbol(symbol))
        if found.all_callers is None:
            lines = self._lines(symbol.stack)
            found.all_callers = lines[
                : next((n for n, line in enumerate(lines) if _is_dynamos_entry(line)), 0)
            ]

    def _end(self, found: Compile, metrics: entries.Metrics) -> None:
        found.metrics = metrics
        if metrics.co_name and metrics.co_filename:
            found.code = SourceLine(metrics.co_filename, metrics.co_firstlineno or 0, metrics.co_name)
        self.torch_version = metrics.pytorch_version or self.torch_version

    def _add_later_time(self, envelope: entries.Envelope, metrics: entries.Metrics) -> None:
        if (found := self._latest.get(envelope.compile_id)) is None:
            return
        if envelope.bwd_compilation_metrics:
            time_us = metrics.backward_cumulative_compile_time_us
            if time_s := time_us / 1e6 if time_us else metrics.inductor_compile_time_s:
                found.backward_s = (found.backward_s or 0) + time_s
        elif metrics.runtime_triton_autotune_time_us:
            found.autotune_s = (found.autotune_s or 0) + metrics.runtime_triton_autotune_time_us / 1e6

    def _set_graph(self, found: Compile, payload: bytes | None) -> None:
        if found.compile_id:  # Dynamo may restart after its backend has compiled a graph.
            found.aot_graphs, found.output_code, found.collectives = [], [], None
        found.has_graph, found.graph = True, None if payload is None else _text(payload)

    def _add_event(self, envelope: entries.Envelope, payload: bytes | None) -> None:
        event = entries.decode(payload, entries.TimedEvent) if payload else None
        # The span "dynamo" also covers the logging after a compile, which torch's own total leaves out.
        if event is None or event.name == "dynamo" or (phase := phase_of(event.name)) is None:
            return
        begun, time_ns = self._begun[event.name], round(event.ts * 1000)
        if event.ph == "B":
            begun.append(time_ns)
        elif event.ph == "E" and begun:
            span = Span(phase, begun.pop(), time_ns)
            named = envelope.compile_id or (event.args and event.args.compile_id) or None
            last = self.compiles[-1] if self.compiles and self.compiles[-1].metrics is None else None
            if found := self._latest.get(named) or last:
                (found.spans if found.metrics is None else found.later_spans).append(span)

    def _add_text(self, envelope: entries.Envelope, payload: bytes) -> None:
        dump = envelope.graph_dump.name if envelope.graph_dump else ""
        if envelope.inductor_output_code or dump in ("inductor_aot_wrapper_code", "inductor_aot_kernel_code"):
            self._compile(envelope).output_code.append(_text(payload))
        elif envelope.dynamo_cpp_guards_str:
            found, guards = self._compile(envelope), _text(payload)
            subjects = {guard.subject for guard in found.guards() if guard.subject}
            known = {name: value for name, value in found.values.items() if str(value)}
            found.values |= frame_values.of_guards(guards, subjects) | known
            found.classes = {name: frame_values.class_of(guards, name) for name in ("self", "fn")}
        elif kind := next((kind for kind in _AOT_GRAPHS if getattr(envelope, kind)), None):
            self._compile(envelope).aot_graphs.append(f"# {_AOT_GRAPHS[kind]}\n{_text(payload)}")

    def _add_artifact(self, envelope: entries.Envelope, name: str, payload: bytes | None) -> None:
        if self._lookups.is_lookup(name):
            found = self._compile(envelope)
            found.lookups.append(self._lookups.read(name, payload, found.code, found.compile_id))
        elif payload is None:
            if name == "dynamo_graph_break_reason":
                self._compile(envelope).has_damaged_break = True
        elif name == "dynamo_graph_break_reason":
            self._compile(envelope).break_reports.append(self._report(payload))
        elif name == "dynamo_error":
            self._compile(envelope).error_text = self._report(payload[-_LONGEST_REPORT:])
        elif name == "dynamo_side_effects":
            self._compile(envelope).side_effects += self._report(payload) + "\n"
        elif name == "recompile_reasons":  # A single reason is plain text, although its encoding says JSON.
            reasons = entries.decode(payload, list[str]) if payload.startswith(b"[") else [_text(payload)]
            found = self._compile(envelope, is_part_of_it=True)
            found.failed_guards = [self._report(reason.encode()) for reason in reasons or ()]
        elif name == "inductor_collective_schedule":
            if (names := entries.decode(payload, list[str])) is not None:
                found = self._compile(envelope)
                found.collectives = [*(found.collectives or ()), *names]
        elif name == "before_pre_grad_graph" and envelope.compile_id is None:
            self._set_graph(self._compile(envelope, is_part_of_it=True), payload)
        elif name == "torch_version" and (version := entries.decode(payload, entries.TorchVersion)):
            self.torch_version = version.pytorch_version
        elif name == "fx_graph_runnable" and self.torch_version is None:
            in_code = _VERSION_IN_CODE.search(payload, 0, 20_000)
            self.torch_version = _text(in_code[1]) if in_code else None

    def _report(self, payload: bytes) -> str:
        text = bounded(_text(payload))
        self.quoted |= {(file, int(line)): code for file, line, code in _QUOTED_FRAME.findall(text)}
        return text


def processes_in(records: Iterable[Record]) -> list[Process]:
    """A file usually has one process. Files that were joined have several, and their pids may be equal."""
    strings: dict[int, dict[int, str]] = defaultdict(dict)
    current: dict[int, Process] = {}
    found: dict[tuple[int, int | None], Process] = {}
    for record in records:
        pid, rank = record.pid, record.envelope.rank
        if interned := record.envelope.interned:
            strings[pid][interned[1]] = interned[0] or "<unknown>"
            continue
        if (process := current.get(pid)) is None or rank not in (None, process.rank):
            # A process has no rank until it has joined its process group.
            process = found.pop((pid, None), None) or found.get((pid, rank)) or Process(strings[pid])
            process.rank, found[pid, rank], current[pid] = rank, process, process
        process.add(record)
    return list(found.values())


def _is_dynamos_entry(line: SourceLine) -> bool:
    return with_slashes(line.file).endswith("/_dynamo/convert_frame.py")


def bounded(text: str) -> str:
    lines = (line[:_LONGEST_LINE] for line in text[:_LONGEST_REPORT].split("\n"))
    return re.sub(r"\n(?:[^\S\n]*\n){3,}", "\n\n\n", "\n".join(lines))


def _text(payload: bytes) -> str:
    return payload.decode(errors="replace")
