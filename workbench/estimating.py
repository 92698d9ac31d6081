"""``estimate``: a step on fake tensors, as a stored run."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from workbench import environment, tabulate, units
from workbench.analysis.memory import memory_findings
from workbench.dynamo.step import Step
from workbench.options import Options
from workbench.prediction.estimator import estimate_step
from workbench.prediction.optimizers import OptimizerChoice
from workbench.record import schema, store
from workbench.record.run import Run
from workbench.record.writer import all_or_nothing
from workbench.state.vault import Vault

_PIECE = {"graph": "g0", "subgraph": "g0.s0"}


def estimate(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], optimizer: OptimizerChoice, options: Options
) -> Run:
    root = store.locate(options.store)
    store.require_writable(root)
    with contextlib.closing(Vault()) as vault:
        step = Step(fn, args, kwargs, options, vault)
        found = estimate_step(step, optimizer)
    peak_bytes, has_backward = found.history.peak_bytes(), bool(found.history.backward)
    piece = {**_PIECE, "label": step.name, "reason": "the whole step", "calls": 1, "nodes": len(found.nodes)}
    total = {"backend": "eager", "status": "ok", "basis": "estimate"}
    rows = {
        "subgraphs": [{**piece, "backward_calls": int(has_backward), "measured_as": piece["subgraph"]}],
        "nodes": [{**_PIECE, **node} for node in found.nodes],
        "totals": [{**total, "peak_bytes": peak_bytes, "predicted_peak_bytes": peak_bytes}],
    }
    tables = {name: schema.make_table(name, table) for name, table in rows.items()}
    tables["memory"] = tabulate.memory_table({("eager", "predicted"): found.history}, found.device)
    tables["findings"] = tabulate.findings_table(
        schema.by_severity([*found.findings, *memory_findings(tables)])
    )
    flops = tables["nodes"][["fwd_flops", "bwd_flops"]].sum().sum()
    meta = {
        "status": "complete",
        "estimated": True,
        "backends": ["eager"],
        "step": step.description + (f", then {found.optimizer}" if found.optimizer else ""),
        "headline": f"Predicted peak in eager: {units.size(peak_bytes)}, for {units.flops(flops)} a step.",
        "options": {"optimizer": found.optimizer},
        **environment.describe_device(found.device),
        **environment.describe_software(),
    }
    with all_or_nothing(root, options.name or step.name, meta) as writer:
        for name, table in tables.items():
            writer.write_table(name, table)
        writer.update()
    return Run(root / writer.id)
