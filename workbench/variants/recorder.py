"""Stores the results of `benchmark` or `tune` as they come, so that a killed run keeps what it measured."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis import findings
from workbench.analysis.variants.headline import headline
from workbench.errors import WorkbenchError, describe
from workbench.measure.outcome import Outcome, Outcomes
from workbench.options import Options
from workbench.record import schema, store
from workbench.record.memory_history import memory_table
from workbench.record.schema import Finding
from workbench.record.sources import sources_table
from workbench.record.statistics import ratio_columns
from workbench.record.writer import RunWriter
from workbench.session.run_recorder import Progress
from workbench.session.tables.compiles import compile_rows
from workbench.session.tables.findings import outcome_findings
from workbench.session.tables.traces import write_traces
from workbench.state import interrupts
from workbench.state.output_capture import OutputCapture

Row = dict[str, Any]
_FIXES = {
    "backend-mismatch": "It gets no verdict on speed. If this difference is acceptable, raise rtol and atol.",
    "backend-oom": "Try a smaller batch.",
}


def row_of(label: str, outcome: Outcome, *, is_baseline: bool, items: float | None) -> Row:
    """The columns of `totals`."""
    step = outcome.phases["step"]
    row = {"backend": label, "basis": "step", **vars(step), "ratio": None}
    row.update(ratio_columns(step.ratio, is_baseline=is_baseline and step.ratio is not None))
    row.update(step_us=row.pop("median_us"), peak_bytes=outcome.total_peak_bytes)
    if items is not None and step.status == "ok" and step.median_us:
        row["items_per_s"] = items / step.median_us * 1e6
    return {**row, "metric": outcome.metric, "precision": outcome.precision}


class VariantRecorder:
    """A store that can't be written to is refused here, before any work."""

    def __init__(self, options: Options, progress: Progress) -> None:
        self._options, self._progress, self._start_s = options, progress, time.perf_counter()
        self._store = store.locate(options.store)
        store.require_writable(self._store)
        self.output_capture = OutputCapture()
        self.position = (0, 0)
        """How many comparisons are done, of how many."""
        self._writer: RunWriter | None = None
        self._last: Outcomes = {}

    @property
    def folder(self) -> Path | None:
        return None if self._writer is None else self._writer.folder

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Marks the run `complete` if the work inside ends well, and otherwise says what stopped it."""
        last_line = None
        try:
            with interrupts.surfacing():
                yield
        except BaseException as error:
            is_interrupt = isinstance(error, KeyboardInterrupt)
            with contextlib.suppress(WorkbenchError):
                self._finish(
                    stopped_by="it was interrupted" if is_interrupt else f"it ended on {describe(error)}"
                )
            if self._writer is not None:
                last_line = f"What was measured is stored as the incomplete run {self._writer.id}."
            raise
        else:
            self._finish(status="complete", activity=None)
        finally:
            self._progress.close(last_line, self.folder)

    @interrupts.deferred()
    def open(self, default_name: str, meta: Mapping[str, Any]) -> None:
        if self._writer is None:
            meta = {"options": self._options.recorded(), "activity": "starting", **meta}
            self._writer = RunWriter(self._store, self._options.name or default_name, meta)
        else:
            self._writer.update(**meta)

    def announce(self, activity: str) -> None:
        """Is stored before the work starts, so that the run names a variant that kills the process."""
        interrupts.check()
        if self._writer is not None:
            with interrupts.deferred():
                self._writer.append_meta(activity=activity)
        self._progress.show(activity, *self.position)

    def show_verdicts(self, title: str, rows: Sequence[Row]) -> None:
        self._progress.show_verdicts(title, [{**r, "phase": "step", "median_us": r["step_us"]} for r in rows])

    def write(
        self,
        rows: Sequence[Row],
        outcomes: Outcomes,
        noted: Sequence[Finding],
        *,
        swept: Sequence[tuple[Mapping[str, Any], Row]] = (),
        **meta: Any,
    ) -> None:
        """Replaces all results. `outcomes` belong to `rows`, and `swept` pairs each point with a row."""
        writer = self._writer
        assert writer is not None
        with interrupts.deferred():
            self._last = outcomes
            sweep = schema.make_table("sweep", (row for _, row in swept))
            tables = {
                "totals": schema.make_table("totals", rows),
                "sweep": pd.concat([pd.DataFrame([point for point, _ in swept]), sweep], axis=1),
                "compiles": schema.make_table("compiles", compile_rows(outcomes, "step", None)),
                "findings": schema.findings_table(schema.by_severity(noted)),
            }
            for name, table in tables.items():
                if len(table) or name == "findings":
                    writer.write_table(name, table)
            writer.meta.update(meta)
            writer.update(headline=headline(tables["totals"], tables["sweep"], writer.meta))
        self._progress.show_run(writer.folder)

    @interrupts.deferred()
    def _finish(self, **meta: object) -> None:
        if (writer := self._writer) is None:
            return
        write_traces(((label, o.trace, None) for label, o in self._last.items() if o.trace), writer)
        histories = {(label, "measured"): o.history for label, o in self._last.items() if o.history}
        if histories:
            writer.write_table("memory", memory := memory_table(histories, writer.meta["device"]))
            writer.write_table("sources", sources_table({"memory": memory}))
        writer.write_log(self.output_capture.text())
        summary = next((o.output_summary for o in self._last.values()), None)
        writer.finish(duration_s=time.perf_counter() - self._start_s, output_summary=summary, **meta)


def findings_about(compared: Mapping[str, tuple[Sequence[Row], Outcomes]]) -> list[Finding]:
    """The keys say where each comparison was made, as "batch 8" does, or are empty."""
    every = [outcomes for _, outcomes in compared.values()]
    found: dict[object, Finding] = {each: each for each in outcome_findings(every)}
    for place, (rows, outcomes) in compared.items():
        # Such a row's check is partial too, but not for the reason that `derive` gives.
        rows = [{**r, "check": None} if outcomes[r["backend"]].lacks_counterparts else r for r in rows]
        tables = {name: schema.make_table(name) for name in ("timings", "graphs", "subgraphs", "contrasts")}
        for each in findings.derive({**tables, "totals": schema.make_table("totals", rows)}, ()):
            head, separator, error = each.message.partition(" the whole step: ")
            if separator:  # Of the points at which a variant fails in one way, the first is named.
                message = f"{head.removesuffix(' on').removesuffix(' for')}{place and ' at '}{place}: {error}"
                each = dataclasses.replace(each, message=message, fix=_FIXES.get(each.code, each.fix))
            if place and each.code == "backend-oom":  # A sweep is meant to find where that happens.
                each = dataclasses.replace(each, severity="info", fix=None)
            found.setdefault(head, each)
        for label, outcome in outcomes.items():
            if outcome.metric_error:
                message = f"The metric failed on the output of {label}: {outcome.metric_error}"
                found.setdefault(("metric", label), Finding("metric-failed", "warning", message))
    return list(found.values())
