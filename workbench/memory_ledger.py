"""A profiled run's memory timelines, its prediction, and the costs of its nodes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch

from workbench.analysis.history import BEFORE, TEMPORARIES, Block, History, in_turn
from workbench.backends.backend import Backend
from workbench.compat.compile_ids import compile_id_of
from workbench.errors import describe
from workbench.measure.comparison import Outcome
from workbench.measure.limits import machine_limits
from workbench.measure.optimizers import OptimizerStep, state_findings, state_sizes
from workbench.measure.replay import SubgraphWorkload
from workbench.measure.workload import Runner, Workload
from workbench.prediction.node_costs import CostInterpreter, NodeTracker
from workbench.prediction.tracker import Tracker
from workbench.record import schema
from workbench.split.partition import Partition


@dataclass
class Optimizers:
    """Of a `capture` block."""

    state: list[Block] = field(default_factory=list)
    steps: list[OptimizerStep] = field(default_factory=list)
    inputs: list[Block] = field(default_factory=list)


class MemoryLedger:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self.findings: list[schema.Finding] = []
        self.limits: dict[str, Any] = {}
        self.snapshots: dict[str, dict[str, Any]] = {}
        self._eager = next((label for label, backend in backends.items() if backend.compile is None), None)
        self.optimizers = Optimizers()
        self._state_sizes: list[dict[str, Any]] = []
        self._wholes: list[dict[tuple[str, str], History]] = []
        self._optimizers_wholes: set[int] = set()
        """The positions of the graphs that an optimizer's step compiled."""
        self._costs: dict[str, list[dict[str, Any]]] = {}
        self._flops_by_dtype: dict[torch.dtype, int] = {}

    def add_optimizers(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """They are weighed now, so they must have stepped, and not have been reset."""
        rows = state_sizes(optimizers)
        self._state_sizes += rows
        self.findings += state_findings(rows)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Those that are stored as they are."""
        return {"optimizers": schema.make_table("optimizers", self._state_sizes)}

    def add_whole(self, workload: Workload, outcomes: Mapping[str, Outcome]) -> None:
        """The step, or one of the unsplit graphs that stand for it."""
        found = {(label, "measured"): o.history for label, o in outcomes.items() if o.history is not None}
        self.snapshots.update({label: o.snapshot for label, o in outcomes.items() if o.snapshot})
        eager = outcomes[self._eager] if self._eager is not None else None
        # No shape shows what a collective, or FSDP around it, allocates.
        if self._eager and eager and eager.total_peak_bytes is not None and not eager.communicates:
            with self._contained(workload):
                tracker = Tracker()
                _run_tracked(Runner(workload, workload.compile(Backend(None))), tracker)
                found[self._eager, "predicted"] = tracker.history(workload.kinds(), workload.seeds.tensors())
        if isinstance(workload, SubgraphWorkload):
            compile_id = compile_id_of(workload.subgraph.piece.module)
            if any(compile_id in step.compile_ids for step in self.optimizers.steps):
                self._optimizers_wholes.add(len(self._wholes))
        self._wholes.append(found)

    def add_piece(self, workload: SubgraphWorkload) -> None:
        subgraph, device = workload.subgraph, workload.footprint.device()
        with self._contained(workload):
            interpreter = CostInterpreter(subgraph.piece.module, tracker := NodeTracker())
            _run_tracked(workload.running(interpreter.run), tracker)
            costs = [
                interpreter.costs[node.name].columns(workload.has_backward) for node in subgraph.piece.nodes
            ]
            self._costs[subgraph.fingerprint] = costs
            for dtype, flops in tracker.flops_by_dtype.items():
                self._flops_by_dtype[dtype] = self._flops_by_dtype.get(dtype, 0) + flops
            if device.type in ("cpu", "cuda"):
                dtype = max(self._flops_by_dtype, key=self._flops_by_dtype.__getitem__, default=torch.float32)
                with subgraph.ambient.applied():
                    limits = machine_limits(device, dtype, subgraph.ambient.settings)
                self.limits = {**limits, "dtype": str(dtype).removeprefix("torch.")}

    @contextlib.contextmanager
    def _contained(self, workload: Workload) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"The costs of {workload.title} couldn't be counted: {describe(error)}"
            self.findings.append(
                schema.Finding("costs-failed", "warning", message, "Its measurements stand.")
            )

    def histories(self) -> dict[tuple[str, str], History]:
        """By backend and source, for those that all of the wholes have."""
        keys = [key for key in next(iter(self._wholes), ()) if all(key in whole for whole in self._wholes)]
        return {key: self._joined([whole[key] for whole in self._wholes]) for key in keys}

    def with_peaks(self, totals: pd.DataFrame, histories: Mapping[tuple[str, str], History]) -> pd.DataFrame:
        rows = schema.records(totals)
        for row in rows:
            measured, predicted = (
                histories.get((row["backend"], source)) for source in ("measured", "predicted")
            )
            if row["peak_bytes"] is None:
                continue
            if measured is not None and self.optimizers.steps:
                row["peak_bytes"] = measured.peak_bytes()
            if predicted is not None and row["peak_bytes"]:
                row["predicted_peak_bytes"] = predicted.peak_bytes()
                row["prediction_error"] = row["predicted_peak_bytes"] / row["peak_bytes"] - 1
        return schema.make_table("totals", rows)

    def _joined(self, parts: Sequence[History]) -> History:
        optimizers = self.optimizers
        steps = [*(_added_by(parts[n]) for n in sorted(self._optimizers_wholes)), *optimizers.steps]
        parts = [part for n, part in enumerate(parts) if n not in self._optimizers_wholes]
        if len(parts) == 1:
            history = in_turn([*parts, *steps], frees=False)
        else:
            last = in_turn([History(optimizers.inputs, times_us=[0.0]), *steps], frees=False)
            history = in_turn([*parts, last] if steps else parts, frees=True)
        history.blocks[:0] = [dataclasses.replace(block, born=BEFORE) for block in optimizers.state]
        return history

    def with_costs(
        self, nodes: pd.DataFrame, partition: Partition, events: pd.DataFrame | None
    ) -> pd.DataFrame:
        """`events` are those of a backend that runs each node eagerly."""
        costs = [
            cost
            for subgraph in partition.subgraphs
            for cost in self._costs.get(subgraph.fingerprint) or [{}] * len(subgraph.piece.nodes)
        ]
        table = nodes.assign(**pd.DataFrame(costs, index=nodes.index))
        if events is not None:
            is_gpu = events["device"] != "cpu"
            work = events[is_gpu if is_gpu.any() else events["kind"].isin(["op", "kernel"])]
            for phase, column in (("forward", "fwd_us"), ("backward", "bwd_us")):
                times = (
                    work[work["phase"] == phase]
                    .groupby(["subgraph", "nodes"], observed=True)["self_us"]
                    .sum()
                )
                traced = set(events.loc[events["phase"] == phase, "subgraph"].dropna())
                keys = zip(table["subgraph"], table["node"], strict=True)
                known = times.to_dict()
                table[column] = [known.get(key, 0.0) if key[0] in traced else None for key in keys]
        return schema.conform("nodes", table)


def _added_by(graph: History) -> History:
    """An optimizer's graph reads a weight, its gradient and its state, which the timeline has already."""
    blocks = [
        dataclasses.replace(block, category=TEMPORARIES) for block in graph.blocks if block.born != BEFORE
    ]
    return in_turn([dataclasses.replace(graph, blocks=blocks)], frees=True)


def _run_tracked(run: Runner, tracker: Tracker) -> None:
    run(lambda phase: tracker.tracking())
