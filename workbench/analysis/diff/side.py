"""One side of a diff: the rows of a run that belong to one backend, and maybe to one rank."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.analysis.operators import summarize
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.steps import count_steps, whole_steps
from workbench.record import schema
from workbench.record.run import has_variants, is_compile_log, is_profiled

_OWN_RANGES = ("graph ", "subgraph ", "backend ", "phase ", "node ", "symbol ", "kernel ")
Phases = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Side:
    run: AnalyzedRun
    backend: str | None
    rank_id: int | None = None
    left_out: Phases = frozenset()
    """The pairs of subgraph and phase that the other side has no trace of."""

    @staticmethod
    def comparable(a: Side, b: Side) -> tuple[Side, Side]:
        """Leaves out subgraphs that only one side traced, so that a failure doesn't look like a saving."""
        if a.lacks_graphs or b.lacks_graphs or not (a.has_trace and b.has_trace):
            return a, b

        def trimmed(side: Side, other: Side) -> Side:
            labels = side.run.subgraphs.set_index("subgraph")["label"]
            lacking = {
                key
                for key in other.untraced()
                if key[0] in labels and labels[key[0]] == other.label_of(key[0])
            }
            return dataclasses.replace(side, left_out=frozenset(lacking - side.untraced()))

        return trimmed(a, b), trimmed(b, a)

    @staticmethod
    def labels(a: Side, b: Side) -> tuple[str, str]:
        def label(side: Side) -> str:
            if a.run.id == b.run.id and a.rank != b.rank and side.rank is not None:
                suffix = f" ({side.backend})" if a.backend != b.backend else ""
                return f"rank {side.rank}{suffix}"
            if a.run.id == b.run.id and a.backend != b.backend:
                return str(side.backend)
            name = side.run.id if a.run.name == b.run.name else side.run.name
            return name if side.is_imported or side.backend is None else f"{name} ({side.backend})"

        return label(a), label(b)

    @property
    def rank(self) -> int | None:
        """The rank that was chosen, or else the rank that `run` belongs to."""
        return self.run.meta.get("rank_id") if self.rank_id is None else self.rank_id

    @property
    def is_imported(self) -> bool:
        """Whether it wasn't timed in rounds: it was imported or estimated, or is the real job."""
        return not is_profiled(self.run) or (self.backend == schema.OBSERVED and "job" in self.run.meta)

    @property
    def lacks_graphs(self) -> bool:
        """Whether its trace holds whole steps, whose events belong to no Dynamo graph."""
        return self.is_imported or has_variants(self.run)

    @property
    def has_graph_tables(self) -> bool:
        """Whether the run says which graphs, breaks and recompiles there were."""
        return not self.lacks_graphs or is_compile_log(self.run)

    def shares_rounds_with(self, other: Side) -> bool:
        """Of a tuned run, only the traced candidates are sure to have times from the same rounds."""
        return "tune" not in self.run.meta or (self.has_trace and other.has_trace)

    @property
    def is_partial(self) -> bool:
        return bool(self.run.meta["status"] != "complete")

    @functools.cached_property
    def has_trace(self) -> bool:
        return not self.steps.empty

    @functools.cached_property
    def steps(self) -> pd.DataFrame:
        return whole_steps(self._own(self.run.steps))

    @functools.cached_property
    def step_count(self) -> int:
        """The number of steps over all its ranks, or 0 if the trace has no step markers."""
        return count_steps(self.steps)

    @property
    def has_gpu(self) -> bool:
        return bool((self.steps["device"] != "cpu").any())

    @functools.cached_property
    def total(self) -> dict[str, Any]:
        """The side's row of `totals`. If it has several ranks, this is the first rank's row."""
        return next(iter(schema.records(self._own(self.run.totals))), dict.fromkeys(schema.TABLES["totals"]))

    @property
    def times_graphs(self) -> bool:
        """Whether its `step_us` is that of the unsplit graphs, without the rest of the step."""
        return bool(self.total["basis"] == "graphs")

    @functools.cached_property
    def events(self) -> pd.DataFrame:
        return self._compared(self.run.events)

    @functools.cached_property
    def repeats(self) -> pd.DataFrame:
        return self._compared(self.run.repeats).assign(calls=1)

    def _compared(self, events: pd.DataFrame) -> pd.DataFrame:
        events = self._own(events)
        if self.left_out:
            events = events[~pd.MultiIndex.from_frame(events[["subgraph", "phase"]]).isin(self.left_out)]
        return events

    @functools.cached_property
    def timings(self) -> pd.DataFrame:
        return self._own(self.run.timings)

    @functools.cached_property
    def is_in_step(self) -> pd.Series:
        """Whether each event counts toward the per-step numbers. Without step markers, all events do."""
        if not (self.lacks_graphs and self.step_count):
            return pd.Series(True, self.events.index)
        found = pd.Series(False, self.events.index)
        for rank_id, numbers in self.steps.groupby("rank_id")["step"]:
            found |= ((self.events["rank_id"] == rank_id) & self.events["step"].isin(numbers)).astype(bool)
        return found

    @functools.cached_property
    def step_ops(self) -> pd.DataFrame:
        """The same table as `ops`, without the work outside the steps."""
        if self.is_in_step.all():
            return self.ops
        return pd.concat(summarize(rows) for _, rows in self.events[self.is_in_step].groupby("rank_id"))

    @functools.cached_property
    def ops(self) -> pd.DataFrame:
        ops = summarize(self.events) if self.left_out else self._own(self.run.ops)
        return ops[~self.is_own_range(ops)]

    def is_own_range(self, table: pd.DataFrame, prefixes: tuple[str, ...] = _OWN_RANGES) -> pd.Series:
        """Marks the rows that are the workbench's own annotations, and not work of the model."""
        if self.is_imported:
            return pd.Series(False, table.index)
        return (table["kind"] == "annotation") & table["name"].str.startswith(prefixes)

    def per_step(self, values: pd.Series) -> pd.Series:
        return values / (self.step_count or float("nan"))

    def label_of(self, subgraph: str) -> str:
        return str(self.run.subgraphs.set_index("subgraph")["label"][subgraph])

    def untraced(self) -> Phases:
        def phases(table: pd.DataFrame) -> Phases:
            return frozenset(
                self._own(table)[["subgraph", "phase"]].drop_duplicates().itertuples(False, None)
            )

        return phases(self.run.timings) - phases(self.run.events)

    def _own(self, table: pd.DataFrame) -> pd.DataFrame:
        chosen = table["backend"] == self.backend
        if self.rank_id is not None:
            chosen &= table["rank_id"] == self.rank_id
        return table if chosen.all() else table[chosen]
