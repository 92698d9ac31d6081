"""Stores what a session's stages return, as they return it, so that a killed run keeps what it measured.

Each comparison appends only its own rows. The tables that are derived from all rows, such as `totals` and
`findings`, are rebuilt a bounded number of times: when a result can change what they say, and at the end.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pandas as pd
import torch

from workbench import units
from workbench.analysis import findings
from workbench.analysis.headline import headline
from workbench.analysis.memory import memory_findings
from workbench.backends.backend import Backend
from workbench.bisection.fault import Fault
from workbench.compat.runtime.profiling import why_not_profiled
from workbench.diagnostics.cures.table import cures_table
from workbench.distributed.coordinator import Coordinator
from workbench.errors import DeviceLostError, OtherRankError, RankLostError, WorkbenchError, describe
from workbench.measure.optimizers import OptimizerMemory, state_findings
from workbench.measure.outcome import Outcomes
from workbench.options import Options
from workbench.record import schema
from workbench.record.memory_history import memory_table
from workbench.record.schema import Finding
from workbench.record.sources import sources_table
from workbench.record.writer import RunWriter
from workbench.session import environment
from workbench.session.live_state import LiveState
from workbench.session.results import Compared, Contrast, Results
from workbench.session.session import Captured
from workbench.session.tables import code, compiles, faults, graphs, memory, timings
from workbench.session.tables.findings import result_findings
from workbench.session.tables.little_gain import gain_tables
from workbench.session.tables.ranks import rank_table
from workbench.session.tables.traces import store_idle, store_traces
from workbench.split.subgraphs import Subgraph
from workbench.state import interrupts
from workbench.state.output_capture import OutputCapture
from workbench.watch import profiled_steps
from workbench.watch.findings import job_findings, step_end
from workbench.watch.observation import Observation
from workbench.watch.step_profiler import ProfiledSteps


class Progress(Protocol):
    def show(self, activity: str, done: int, total: int) -> None:
        """`total` is 0 until the number of comparisons is known."""

    def show_verdicts(self, title: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """`rows` have the columns of `timings`, for one comparison."""

    def show_run(self, folder: Path) -> None:
        """Is called when the run's folder has something new to show. Nothing is being timed meanwhile."""

    def close(self, last_line: str | None, folder: Path | None) -> None:
        """`folder` is that of the run, if one was stored."""


@dataclass(frozen=True)
class RecordedRun:
    folder: Path
    rank_id: int | None
    """The rank of this process, if the run is distributed."""
    live_state: LiveState | None = None


class RunRecorder:
    def __init__(
        self,
        options: Options,
        backends: Mapping[str, Backend],
        progress: Progress,
        output_capture: OutputCapture,
        coordinator: Coordinator,
        store: Path,
        start_s: float,
    ) -> None:
        self._store, self._start_s = store, start_s
        self.recorded: RecordedRun | None = None
        """Is set once the work has ended, in whatever way, if there was anything to store."""
        self._options, self._backends, self._progress = options, backends, progress
        self._output_capture, self._coordinator = output_capture, coordinator
        self._position = (0, 0)
        self._gpu: torch.device | None = None
        self._is_gpu_lost = False
        self._writer: RunWriter | None = None
        self._results: Results | None = None
        self._profiled_steps: ProfiledSteps | None = None
        self._real_memory: memory.Histories = {}
        self._optimizers = OptimizerMemory()
        self._tables: dict[str, pd.DataFrame] = {}
        self._stored: dict[str, pd.DataFrame] = {}
        self._findings: list[Finding] = []
        self._quoted: set[tuple[str, int]] = set()
        self._scopes: dict[str, tuple[str, Subgraph]] = {}
        self._unmeasured: list[set[str]] = []
        """The fingerprints that each of the two sums in `totals` is waiting for."""
        self._kinds_seen: set[object] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Marks the run `complete` if the work inside ends well, and otherwise says what stopped it."""
        last_line = None
        try:
            try:
                with self._coordinator.naming_lost_ranks():
                    yield
            except BaseException as error:
                with contextlib.suppress(WorkbenchError):
                    self.note_stop(error)
                    self._finish()
                if self.recorded is not None:
                    run_id = self.recorded.folder.name
                    last_line = f"What was measured is stored as the incomplete run {run_id}."
                raise
            self._finish(status="complete", activity=None)
        finally:
            self._results, self._profiled_steps, self._real_memory, self._scopes = None, None, {}, {}
            self._progress.close(last_line, self.recorded.folder if self.recorded else None)

    @property
    def has_begun(self) -> bool:
        return self._writer is not None

    def announce(self, activity: str) -> None:
        """Is stored before the work starts, so that the run names a backend that kills the process."""
        interrupts.check()
        if self._writer is not None:
            with interrupts.deferred():
                self._writer.append_meta(activity=activity)
        self._progress.show(activity, *self._position)

    def count(self, done: int, total: int) -> None:
        self._position = (done, total)

    def add_findings(self, found: Iterable[Finding]) -> None:
        self._findings += found

    def replace_finding(self, old: Finding, new: Finding) -> None:
        self._findings = [new if finding is old else finding for finding in self._findings]

    @interrupts.deferred()
    def add_observed(self, job: Observation, description: str) -> None:
        """Stores the real steps before anything is replayed, so that they survive whatever a replay does."""
        writer = self._open(job.name, description, job.device)
        writer.meta["job"] = {"steps": job.step_count, "step_end": step_end(job), "backend": None}
        self._findings += job_findings(job, self._options)
        self._profiled_steps = job.profiled
        if self._options.memory and job.profiled and (history := profiled_steps.memory_history(job.profiled)):
            self._real_memory = {(schema.OBSERVED, "measured"): history}
        tables = {
            "observed": schema.make_table("observed", job.rows),
            "memory": memory_table(self._real_memory, job.device),
            "optimizers": schema.make_table("optimizers", job.optimizers.sizes),
            "findings": schema.findings_table(schema.by_severity(self._findings)),
        }
        self._write(tables)

    @interrupts.deferred()
    def add_captured(self, captured: Captured) -> None:
        if self._writer is None:
            self._open(captured.name, captured.description, captured.device)
        else:
            self._writer.meta["job"]["backend"] = captured.jobs_backend
        self._optimizers = captured.optimizers
        self._findings += [*captured.capture.findings, *self._coordinator.findings()]
        if self._options.trace and self._backends and (cause := why_not_profiled(captured.device)):
            message = f"No trace is stored, because {cause}. It receives the ranges."
            self._findings.append(Finding("no-trace", "info", message))
        tables = {name: schema.make_table(name) for name in ("subgraphs", "timings", "totals", "contrasts")}
        tables.update(graphs.capture_tables(captured.capture))
        self._write({**tables, "findings": schema.findings_table(findings.derive(tables, self._findings))})

    @interrupts.deferred()
    def add_split(self, results: Results, startup_s: Mapping[str, float]) -> None:
        """`results` is still empty. The comparisons fill `startup_s` as they start each backend."""
        assert self._writer is not None
        partition, self._results, self._scopes = results.partition, results, compiles.scopes(results)
        self._writer.meta["backend_startup_s"] = startup_s
        self._unmeasured = [
            set(partition.replays),
            {replay.subgraph.fingerprint for replay in partition.unsplit},
        ]
        self._quoted = code.store_subgraphs(
            partition.subgraphs, self._writer, with_blueprints=bool(self._backends)
        )
        self._findings += partition.findings
        self._tables.update(tables := graphs.split_tables(partition))
        self._write(
            {**tables, "sources": sources_table(self._tables, self._quoted), **self._derived_tables(results)}
        )

    def add_rough_time(self, time_us: float | None) -> None:
        assert self._results is not None
        if time_us is not None:
            self._results.rough_step_us = time_us
            with interrupts.deferred():
                self._write(self._derived_tables(self._results))
            row = {
                "backend": self._results.backends[0],
                "phase": "step",
                "status": "ok",
                "median_us": time_us,
            }
            self._progress.show_verdicts("the whole step", [row])
            self.show_run()

    def add_verdicts(self, compared: Compared) -> None:
        """Stores and shows a comparison's verdicts. The rest of it may still be missing."""
        assert self._results is not None
        self.add_compared(Compared(compared.subgraph, compared.outcomes))
        title = compared.subgraph.title if compared.subgraph else "the whole step"
        self._progress.show_verdicts(title, timings.outcome_rows(self._results, compared.outcomes))
        self.show_run()

    def show_run(self) -> None:
        if self._writer is not None and not self._coordinator.is_distributed:
            self._progress.show_run(self._writer.folder)

    @interrupts.deferred()
    def add_compared(self, compared: Compared) -> None:
        writer, results, outcomes = self._writer, self._results, compared.outcomes
        assert writer is not None and results is not None
        results.add(compared)
        self._findings += compared.findings
        if self._gpu is not None:  # It is asked once more now, because an idle GPU has lower clocks.
            writer.meta["gpu"], self._gpu = environment.describe_gpu(self._gpu), None
        is_news = sum(map(self._has_new_kind, [outcomes, *compared.equals.values()]))
        if compared.subgraph is None:
            writer.meta["output_summary"] = next(
                (outcome.output_summary for outcome in outcomes.values()), None
            )
            self._write(self._derived_tables(results))
            return
        fingerprint = compared.subgraph.fingerprint
        for backend, outcome in outcomes.items():
            if outcome.code is not None and fingerprint in results.partition.replays:
                writer.write_code(compared.subgraph.id, backend, outcome.code)
        rows = {
            "timings": timings.timing_rows(results, results.partition.equals(fingerprint)),
            "compiles": list(compiles.compile_rows(outcomes, *self._scopes[fingerprint])),
        }
        writer.append_rows(fingerprint, rows)
        completes_a_sum = {fingerprint} in self._unmeasured or (
            bool(compared.equals) and not self._unmeasured[0]
        )
        for waiting in self._unmeasured:
            waiting.discard(fingerprint)
        if is_news or completes_a_sum:
            self._write(self._derived_tables(results))

    @interrupts.deferred()
    def add_profiled(self, compared: Compared) -> None:
        """Its outcomes are those of an earlier comparison, which now have their traces and kernel times."""
        assert self._results is not None
        self._findings += compared.findings
        if compared.timelines is not None:
            self._results.timelines.append(compared.timelines)

    @interrupts.deferred()
    def add_contrast(self, contrast: Contrast) -> None:
        assert self._writer is not None and self._results is not None
        self._results.contrasts.append(contrast)
        result = f"contrast {len(self._results.contrasts)}"
        self._writer.append_rows(result, {"contrasts": [timings.contrast_row(contrast)]})

    @interrupts.deferred()
    def add_fault(self, fault: Fault) -> None:
        assert self._writer is not None and self._results is not None
        self._results.faults.append(fault)
        faults.store_blueprint(fault, self._writer)
        self._write({"faults": faults.faults_table(self._results.faults)})
        self._write(self._derived_tables(self._results))

    def _has_new_kind(self, outcomes: Outcomes) -> bool:
        """Whether a backend has a status or a weaker check for the first time, which calls for a finding."""
        count = len(self._kinds_seen)
        self._kinds_seen.update(
            (label, phase.status, phase.check, outcome.without_cuda_graphs, outcome.trace_error is None)
            for label, outcome in outcomes.items()
            for phase in outcome.phases.values()
        )
        return len(self._kinds_seen) > count

    def _derived_tables(self, results: Results) -> dict[str, pd.DataFrame]:
        tables = {"timings": timings.timings_table(results)}
        tables["totals"] = timings.totals_table(results, tables["timings"], self._tables["subgraphs"])
        tables["contrasts"] = schema.make_table("contrasts", map(timings.contrast_row, results.contrasts))
        noted = [*self._findings, *result_findings(results, tables.values())]
        tables["findings"] = schema.findings_table(findings.derive(self._tables | tables, noted))
        captured = (row for row in schema.records(self._tables["compiles"]) if row["scope"] == "capture")
        tables["compiles"] = schema.make_table(
            "compiles", [*captured, *compiles.measured_compile_rows(results)]
        )
        return tables

    def _open(self, default_name: str, step: str, device: torch.device) -> RunWriter:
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
            **environment.describe_machine(device),
        }
        self._gpu = device if device.type == "cuda" else None
        self._writer = self._coordinator.new_writer(self._store, self._options.name or default_name, meta)
        return self._writer

    def _write(self, tables: Mapping[str, pd.DataFrame]) -> None:
        assert self._writer is not None
        self._tables.update(tables)
        for name, table in tables.items():
            stored = self._stored.get(name)
            if not (table.empty if stored is None else table.equals(stored)):
                self._writer.write_table(name, table)
                self._stored[name] = table
        totals, graph_rows, observed = (self._table(name) for name in ("totals", "graphs", "observed"))
        self._writer.update(headline=headline(totals, len(graph_rows), observed, self._writer.meta))

    def _table(self, name: str) -> pd.DataFrame:
        return self._tables[name] if name in self._tables else schema.make_table(name)

    @interrupts.deferred()
    def note_stop(self, error: BaseException) -> None:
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
        if isinstance(error, DeviceLostError):
            self._is_gpu_lost, meta = True, {"stopped_by": "the GPU failed"}
            fix = (
                "Run it again with CUDA_LAUNCH_BLOCKING=1, so that the error is raised by the kernel at "
                "fault."
            )
            self._findings.append(Finding("device-lost", "error", str(error), fix))
        if self._writer is None and (is_interrupt or "lost" in meta):  # Nothing has been captured yet.
            self._open(self._coordinator.purpose or "capture", "unknown", torch.device("cpu"))
        if self._writer is not None:
            self._writer.update(**meta)

    def _write_final_tables(
        self, results: Results, events: Mapping[str, pd.DataFrame], writer: RunWriter
    ) -> None:
        """Adds the memory and the costs of nodes, which are joined from all comparisons."""
        by_node = next(
            (label for label, b in self._backends.items() if b.name in ("eager", "dynamo-eager")), None
        )
        histories = memory.joined_histories(results.timelines, self._optimizers)
        tables = self._derived_tables(results)
        tables.update(
            nodes=memory.with_costs(self._tables["nodes"], results, by_node, events.get(by_node or "")),
            memory=memory_table(histories | self._real_memory, writer.meta["device"]),
            totals=memory.with_peaks(tables["totals"], histories, self._optimizers),
            optimizers=schema.make_table("optimizers", self._optimizers.sizes),
            cures=cures_table(self._findings),
        )
        found = [Finding(**row) for row in schema.records(tables["findings"].drop(columns="rank_id"))]
        found += state_findings(self._optimizers.sizes)
        snapshots = {label: each for part in results.timelines for label, each in part.snapshots.items()}
        for backend, snapshot in snapshots.items():
            writer.write_snapshot(backend, snapshot)
        if self._options.snapshot and not snapshots:
            message = "No snapshot is stored: it needs a whole step on CUDA, and memory=True."
            found.append(Finding("no-snapshot", "warning", message))
        tables["findings"] = schema.findings_table(schema.by_severity([*found, *memory_findings(tables)]))
        writer.meta.update(memory.eager_flops(results, self._tables["breaks"]))
        writer.meta["limits"] = next(
            (c.limits for c in reversed(results.node_costs.values()) if c.limits), {}
        )
        if self._coordinator.is_distributed:
            tables["ranks"] = rank_table(results, self._tables | tables)
        self._write(tables)

    def _finish(self, **meta: object) -> None:
        if (writer := self._writer) is None:
            return
        self._write_the_rest(writer, meta)
        if meta.get("status") == "complete":
            self._coordinator.join_parts(self._store, writer)
        if (
            self.recorded is not None
            and self._results is not None
            and self._backends
            and not self._is_gpu_lost
        ):
            # If the disk has no room for it, the run is still whole.
            with contextlib.suppress(WorkbenchError):
                live_state = LiveState(self._results, self._backends)
                self.recorded = dataclasses.replace(self.recorded, live_state=live_state)

    @interrupts.deferred()
    def _write_the_rest(self, writer: RunWriter, meta: Mapping[str, object]) -> None:
        real_trace = profiled_steps.chrome_trace(self._profiled_steps) if self._profiled_steps else None
        events = store_traces(self._results, real_trace, writer)
        self._findings += store_idle(events.get(schema.OBSERVED), writer)
        if self._results is not None:
            self._write_final_tables(self._results, events, writer)
            self._write(
                gain_tables(self._results, self._table, events, self._profiled_steps, real_trace, writer)
            )
        if self._tables:  # A run that lost a rank before any capture has none.
            self._write({"sources": sources_table(self._tables, self._quoted)})
        writer.write_log(self._output_capture.text())
        writer.finish(duration_s=time.perf_counter() - self._start_s, **meta)
        self.recorded = RecordedRun(self._store / writer.id, writer.meta.get("rank_id"))
