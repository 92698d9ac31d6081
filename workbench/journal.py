"""Keeps the stored run, and the person who waits for it, up to date with the work."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import pandas as pd
import torch

from workbench import environment, tabulate, units
from workbench.analysis import findings
from workbench.analysis.headline import headline
from workbench.analysis.memory import memory_findings
from workbench.backends.backend import Backend
from workbench.chatter import Chatter
from workbench.company import Company
from workbench.compat.graph_meta import example_value
from workbench.dynamo.captured import Capture
from workbench.errors import OtherRankError, RankLostError, WorkbenchError, describe
from workbench.keepsakes import Keepsakes
from workbench.measure.correctness import default_rtol
from workbench.measure.traced import why_not_recorded
from workbench.memory_ledger import MemoryLedger
from workbench.options import Options
from workbench.rank_ledger import rank_table
from workbench.record import schema, store
from workbench.record.run import Run
from workbench.record.sources import quoted_lines, sources_table
from workbench.record.writer import RunWriter
from workbench.split.blueprint import blueprint
from workbench.split.subgraphs import Subgraph
from workbench.tracebook import store_traces


class Progress(Protocol):
    def show(self, activity: str, done: int, total: int) -> None:
        """`total` is 0 until the number of comparisons is known."""

    def close(self, farewell: str | None) -> None: ...


class Journal:
    def __init__(
        self,
        options: Options,
        backends: Mapping[str, Backend],
        progress: Progress,
        chatter: Chatter,
        memory: MemoryLedger,
        company: Company,
    ) -> None:
        self._store = store.locate(options.store)
        store.require_writable(self._store)
        self.run: Run | None = None
        """Set once the work has ended, in whatever way, if there was anything to store."""
        self._options, self._backends, self._progress, self._chatter = options, backends, progress, chatter
        self._memory, self._company = memory, company
        self._start_s = time.perf_counter()
        self._position = (0, 0)
        self._writer: RunWriter | None = None
        self._ledger: tabulate.Ledger | None = None
        self.tables: dict[str, pd.DataFrame] = {}
        self._stored: dict[str, pd.DataFrame] = {}
        self._noted: list[schema.Finding] = []
        self._quoted: set[tuple[str, int]] = set()

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Marks the run `complete` if the work inside ends well, and else says what stopped it."""
        farewell = None
        try:
            with self._company.kept(self._note_stop):
                try:
                    with self._company.explaining_losses():
                        yield
                except BaseException as error:
                    with contextlib.suppress(WorkbenchError):
                        self._note_stop(error)
                        self._finish()
                    if self.run is not None:
                        farewell = f"What was measured is stored as the incomplete run {self.run.id}."
                    raise
                self._finish(status="complete", activity=None)
        finally:
            self._progress.close(farewell)

    def _note_stop(self, error: BaseException) -> None:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        meta: dict[str, object] = {
            "stopped_by": "it was interrupted" if is_interrupt else f"it ended on {describe(error)}"
        }
        if isinstance(error, OtherRankError) and error.loss is not None:
            error = error.loss
        if isinstance(error, RankLostError):
            meta = {
                "stopped_by": f"{units.ranks_named(error.ranks)} {error.why}",
                "lost": {"ranks": error.ranks, "why": error.why},
            }
            if self._writer is None:  # Even so, a run must say which rank was lost.
                self._open(self._company.purpose or "capture", "unknown", torch.device("cpu"))
        if self._writer is not None:
            self._writer.update(**meta)

    def _open(self, default_name: str, step: str, device: torch.device) -> None:
        meta = {
            "step": step,
            "activity": "running the code",
            "backends": list(self._backends),
            "backend_names": {label: backend.name for label, backend in self._backends.items()},
            "backend_scripts": {
                label: backend.script and dataclasses.asdict(backend.script)
                for label, backend in self._backends.items()
            },
            "options": self._options.recorded(),
            **environment.describe_device(device),
            **environment.describe_software(),
        }
        self._writer = self._company.new_writer(self._store, self._options.name or default_name, meta)

    def begin(self, capture: Capture, default_name: str, step: str, device: torch.device) -> None:
        self._open(default_name, step, device)
        self._noted += [*capture.findings, *self._company.findings()]
        if self._options.trace and self._backends and (cause := why_not_recorded(device)):
            message = f"No trace is stored, because {cause}. It receives the ranges."
            self._noted.append(schema.Finding("no-trace", "info", message))
        self.tables = {
            name: schema.make_table(name) for name in ("subgraphs", "timings", "totals", "contrasts")
        }
        self.tables.update(tabulate.capture_tables(capture))
        self._write(
            {**self.tables, "findings": tabulate.findings_table(findings.derive(self.tables, self._noted))}
        )

    def announce(self, activity: str) -> None:
        """Stored before the work starts, so that a backend that kills the process is named."""
        if self._writer is not None:
            self._writer.update(activity=activity)
        self._progress.show(activity, *self._position)

    def note(self, found: Iterable[schema.Finding]) -> None:
        self._noted += found

    def count(self, done: int, total: int) -> None:
        self._position = (done, total)

    def record_split(self, ledger: tabulate.Ledger) -> None:
        assert self._writer is not None
        texts: dict[object, str] = {}
        for subgraph in ledger.partition.subgraphs:
            if subgraph.piece not in texts:
                texts[subgraph.piece] = subgraph.piece.module.print_readable(print_output=False)
                self._quoted.update(quoted_lines(texts[subgraph.piece]))
            self._writer.write_code(subgraph.id, None, texts[subgraph.piece])
            if self._backends:  # a repro script is for one of them
                self._writer.write_blueprint(subgraph.id, _blueprint(subgraph))
        self._noted += ledger.partition.findings
        self._ledger = ledger
        self._write(tabulate.split_tables(ledger.partition))
        self._write({"sources": sources_table(self.tables, self._quoted)})
        self.record_measurements(ledger, {})

    def record_measurements(self, ledger: tabulate.Ledger, startup_s: Mapping[str, float]) -> None:
        assert self._writer is not None
        for fingerprint, replay in ledger.partition.replays.items():
            for backend, outcome in ledger.by_fingerprint.get(fingerprint, {}).items():
                if outcome.code is not None:
                    self._writer.write_code(replay.subgraph.id, backend, outcome.code)
                    outcome.code = None
        self._writer.meta["backend_startup_s"] = dict(startup_s)
        self._write(ledger.tables(self.tables, self._noted))

    def _write(self, tables: Mapping[str, pd.DataFrame]) -> None:
        assert self._writer is not None
        self.tables.update(tables)
        for name, table in tables.items():
            stored = self._stored.get(name)
            if not (table.empty if stored is None else table.equals(stored)):
                self._writer.write_table(name, table)
                self._stored[name] = table
        self._writer.update(headline=headline(self.tables["totals"], len(self.tables["graphs"])))

    def _record_traces_and_memory(self, ledger: tabulate.Ledger, writer: RunWriter) -> None:
        memory, events = self._memory, store_traces(ledger, writer)
        eager = (
            events.get(label)
            for label, backend in self._backends.items()
            if backend.name in ("eager", "dynamo-eager")
        )
        histories = memory.histories()
        tables = {
            "nodes": memory.with_costs(self.tables["nodes"], ledger.partition, next(eager, None)),
            "memory": tabulate.memory_table(histories, writer.meta["device"]),
            "totals": memory.with_peaks(self.tables["totals"], histories),
            **memory.tables(),
        }
        for backend, snapshot in memory.snapshots.items():
            writer.write_snapshot(backend, snapshot)
        if self._options.snapshot and not memory.snapshots:
            message = "No snapshot is stored: it needs a whole step on CUDA, and memory=True."
            memory.findings.append(schema.Finding("no-snapshot", "warning", message))
        known = (
            schema.Finding(**row) for row in schema.records(self.tables["findings"].drop(columns="rank_id"))
        )
        found = schema.by_severity([*known, *memory.findings, *memory_findings(tables)])
        writer.meta["limits"] = memory.limits
        self._write({**tables, "findings": tabulate.findings_table(found)})
        if self._company.is_distributed:
            self._write({"ranks": rank_table(ledger, self.tables)})

    def _finish(self, **meta: object) -> None:
        if self._writer is not None:
            if self._ledger is not None:
                self._record_traces_and_memory(self._ledger, self._writer)
            if self.tables:  # A run that lost a rank before any capture has none.
                self._write({"sources": sources_table(self.tables, self._quoted)})
            self._writer.write_log(self._chatter.text())
            self._writer.update(duration_s=time.perf_counter() - self._start_s, **meta)
            self.run = self._writer.open()
            if meta.get("status") == "complete":
                self._company.join_parts(self._store, self._writer)
                self.run = self._writer.open()
            with contextlib.suppress(WorkbenchError):  # without room for them, the run is still whole
                if self._ledger is not None and self._backends:
                    self.run = self._writer.open(Keepsakes(self._ledger, self._backends))
            self._ledger = None


def _blueprint(subgraph: Subgraph) -> dict[str, object]:
    piece = subgraph.piece
    tensors = [v for v in map(example_value, piece.module.graph.nodes) if isinstance(v, torch.Tensor)]
    device = next((t.device for t in tensors if t.device.type != "cpu"), torch.device("cpu"))
    rtol = default_rtol({tensor.dtype for tensor in tensors}, subgraph.ambient, device)
    # Wider than ours, because a script can't tell rounding from error as the workbench does.
    tolerance = min(10 * rtol, 0.1)
    return {
        **blueprint(piece, subgraph.recipes, subgraph.ambient, subgraph.gradient_outputs),
        "tolerance": tolerance,
    }
