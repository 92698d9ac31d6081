"""``estimate``: a step on fake tensors, as a stored run."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from workbench import environment, tabulate, units
from workbench.analysis.memory import memory_findings
from workbench.dynamo.step import Step
from workbench.measure.optimizers import state_findings
from workbench.options import Options
from workbench.prediction.data_parallel import DDP, FSDP, FSDP_NO_RESHARD, World
from workbench.prediction.estimator import estimate_step
from workbench.prediction.optimizers import OptimizerChoice
from workbench.record import schema, store
from workbench.record.run import Run
from workbench.record.sources import sources_table
from workbench.record.writer import all_or_nothing
from workbench.state.vault import Vault

_PIECE = {"graph": "g0", "subgraph": "g0.s0"}


def estimate(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    optimizer: OptimizerChoice,
    world: World,
    options: Options,
) -> Run:
    root = store.locate(options.store)
    store.require_writable(root)
    with contextlib.closing(Vault()) as vault:
        step = Step(fn, args, kwargs, options, vault)
        found = estimate_step(step, optimizer, world)
    peaks = {label: history.peak_bytes() for label, history in found.histories.items()}
    piece = {**_PIECE, "label": step.name, "reason": "the whole step", "calls": 1, "nodes": len(found.nodes)}
    total = {"status": "ok", "basis": "estimate"}
    rows = {
        "subgraphs": [{**piece, "backward_calls": int(found.has_backward), "measured_as": piece["subgraph"]}],
        "nodes": [{**_PIECE, **node} for node in found.nodes],
        "totals": [
            {**total, "backend": label, "peak_bytes": peak, "predicted_peak_bytes": peak}
            for label, peak in peaks.items()
        ],
        "optimizers": found.optimizers,
    }
    tables = {name: schema.make_table(name, table) for name, table in rows.items()}
    histories = {(label, "predicted"): history for label, history in found.histories.items()}
    tables["memory"] = tabulate.memory_table(histories, found.device)
    tables["findings"] = tabulate.findings_table(
        schema.by_severity([*found.findings, *memory_findings(tables), *state_findings(found.optimizers)])
    )
    tables["sources"] = sources_table(tables)
    flops = tables["nodes"][["fwd_flops", "bwd_flops"]].sum().sum()
    meta = {
        "status": "complete",
        "estimated": True,
        "backends": list(peaks),
        "step": step.description + (f", then {found.optimizer}" if found.optimizer else ""),
        "headline": f"{_peaks_in_words(peaks, world)}, for {units.flops(flops)} a step.",
        "options": {"optimizer": found.optimizer, **({"world_size": world.size} if world.size > 1 else {})},
        **environment.describe_device(found.device),
        **environment.describe_software(),
    }
    with all_or_nothing(root, options.name or step.name, meta) as writer:
        for name, table in tables.items():
            writer.write_table(name, table)
        writer.update()
    return Run(root / writer.id)


def _peaks_in_words(peaks: Mapping[str, int], world: World) -> str:
    if world.size == 1:
        return f"Predicted peak in eager: {units.size(peaks['eager'])}"
    ddp, fsdp, kept = (units.size(peaks[label]) for label in (DDP, FSDP, FSDP_NO_RESHARD))
    return (
        f"Predicted peak on each of {world.size:,} ranks: {ddp} under DDP, {fsdp} under FSDP, "
        f"and {kept} under FSDP without resharding after forward"
    )
