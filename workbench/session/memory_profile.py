"""Gathers the memory timelines of a step, predicts its peak, and counts the costs of nodes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from workbench.backends.backend import EAGER
from workbench.compat.dynamo.compile_ids import compile_id_of
from workbench.errors import describe
from workbench.measure.machine_limits import machine_limits
from workbench.measure.outcome import Outcomes
from workbench.measure.replay import SubgraphWorkload
from workbench.measure.whole_step import StepWorkload
from workbench.measure.workload import Runner, Workload
from workbench.prediction.node_costs import CostInterpreter, NodeTracker
from workbench.prediction.step_flops import FlopTracker
from workbench.prediction.tracker import Tracker
from workbench.record.memory_history import History
from workbench.record.schema import Finding


@dataclass(frozen=True)
class Timelines:
    """The memory of the whole step, or of one of the unsplit graphs that stand for it."""

    histories: dict[tuple[str, str], History]
    """By backend and source, which is `measured` or `predicted`."""
    snapshots: dict[str, dict[str, Any]]
    compile_id: str | None
    """Dynamo's id for the graph; None for the whole step."""
    flops: list[dict[str, Any]] | None = None
    """The FLOPs of the whole eager step, by module."""


@dataclass(frozen=True)
class NodeCosts:
    rows: list[dict[str, Any]]
    """The cost columns of `nodes`, one row for each node of a subgraph."""
    limits: dict[str, Any]
    """The machine's limits, for the dtype that has done most of the FLOPs so far."""


class MemoryProfiler:
    """`eager` is the label of the backend without a compiler, if the session has one."""

    def __init__(self, eager: str | None) -> None:
        self._eager = eager
        self._flops_by_dtype: Counter[torch.dtype] = Counter()

    def timelines(self, workload: Workload, outcomes: Outcomes, findings: list[Finding]) -> Timelines:
        """Adds to `findings` if the prediction fails."""
        found = {(label, "measured"): o.history for label, o in outcomes.items() if o.history is not None}
        eager = outcomes[self._eager] if self._eager is not None else None
        flops = None
        # Shapes don't show what a collective, or FSDP around it, allocates.
        if self._eager and eager and eager.total_peak_bytes is not None and not eager.communicates:
            with _failure_noted(workload, findings):
                _run_tracked(Runner(workload, workload.compile(EAGER)), tracker := FlopTracker())
                found[self._eager, "predicted"] = tracker.history(workload.kinds(), workload.seeds.tensors())
                if isinstance(
                    workload, StepWorkload
                ):  # Only in a module are paths the same as in its graphs.
                    flops = tracker.rows(by_module=isinstance(workload.step.fn, torch.nn.Module))
        return Timelines(
            found,
            {label: outcome.snapshot for label, outcome in outcomes.items() if outcome.snapshot},
            compile_id_of(workload.subgraph.fx.module) if isinstance(workload, SubgraphWorkload) else None,
            flops,
        )

    def node_costs(self, workload: SubgraphWorkload, findings: list[Finding]) -> NodeCosts | None:
        """Adds to `findings` if the counting fails."""
        subgraph, device, found = workload.subgraph, workload.mutations.device(), None
        with _failure_noted(workload, findings):
            interpreter = CostInterpreter(subgraph.fx.module, tracker := NodeTracker())
            _run_tracked(workload.running(interpreter.run), tracker)
            costs = (interpreter.costs[node.name] for node in subgraph.fx.nodes)
            found = NodeCosts([cost.columns(workload.has_backward) for cost in costs], {})
            self._flops_by_dtype.update(tracker.flops_by_dtype)
            if device.type in ("cpu", "cuda"):
                dtype = max(self._flops_by_dtype, key=self._flops_by_dtype.__getitem__, default=torch.float32)
                with subgraph.ambient.applied():
                    limits = machine_limits(device, dtype, subgraph.ambient.settings)
                found.limits.update(limits, dtype=str(dtype).removeprefix("torch."))
        return found


@contextlib.contextmanager
def _failure_noted(workload: Workload, findings: list[Finding]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"The costs of {workload.title} couldn't be counted: {describe(error)}"
        findings.append(Finding("costs-failed", "warning", message, "Its measurements are unaffected."))


def _run_tracked(run: Runner, tracker: Tracker) -> None:
    run(lambda phase: tracker.tracking())
