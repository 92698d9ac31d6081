"""Estimates a step on fake tensors, and stores the estimate as a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench import units
from workbench.analysis.memory import memory_findings
from workbench.analysis.missing_flops import missing_from, total_in_words
from workbench.api.arguments import checked_arguments
from workbench.api.run import Run
from workbench.dynamo.step import Step
from workbench.measure.optimizers import state_findings
from workbench.options import Options
from workbench.prediction import devices
from workbench.prediction.data_parallel import DDP, FSDP, FSDP_NO_RESHARD, EstimatedWorld
from workbench.prediction.estimator import Estimate, estimate_step
from workbench.prediction.fsdp_units import UnitChoice
from workbench.prediction.optimizers import OptimizerChoice
from workbench.record import schema, store
from workbench.record.memory_history import memory_table
from workbench.record.sources import sources_table
from workbench.record.store import StorePath
from workbench.record.writer import all_or_nothing
from workbench.session import environment
from workbench.state.exclusive import one_thread_at_a_time
from workbench.state.randomness import generators_kept
from workbench.state.tensor_store import TensorStore

_SUBGRAPH = {"graph": "g0", "subgraph": "g0.s0"}


def estimate(
    fn: Callable[..., Any],
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    optimizer: OptimizerChoice = None,
    *,
    device: devices.DeviceChoice = None,
    world_size: int = 1,
    fsdp_units: UnitChoice | Sequence[UnitChoice] | None = None,
    backward: bool | None = None,
    loss: Callable[[Any], Any] | None = None,
    name: str | None = None,
    store: StorePath = None,
) -> Run:
    """Predicts the memory and FLOPs of an eager step on fake tensors, so the model need not fit.

    It may be on the meta device. `optimizer` is an optimizer, its class or its name; its step follows.

    ``device="cuda"`` predicts the step on a GPU, with CUDA's kernels, autocast and optimizers, wherever the
    tensors are now. It needs no GPU and no CUDA build of torch. By default the step is predicted on the
    device of its tensors, and meta tensors alone count as being on the CPU.

    With a `world_size` above 1, it predicts one rank under DDP, and under FSDP with and without resharding
    after forward. The arguments are one rank's. FSDP shards each repeated block and the root, unless
    `fsdp_units` names the blocks: as modules, their classes, or paths such as ``"layers.*"``.

    >>> estimate(model, (tokens,), {"labels": tokens}, optimizer="adamw", device="cuda").totals
    """
    options = Options(name=name, backward=backward, loss=loss, store=store)
    world = EstimatedWorld.of(world_size, fsdp_units)
    target = devices.resolve(device)
    return _store_estimate(fn, *checked_arguments(fn, args, kwargs), optimizer, world, target, options)


@one_thread_at_a_time()
@generators_kept()
def _store_estimate(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    optimizer: OptimizerChoice,
    world: EstimatedWorld,
    device: torch.device | None,
    options: Options,
) -> Run:
    root = store.locate(options.store)
    store.require_writable(root)
    with contextlib.closing(TensorStore()) as tensor_store:
        step = Step(fn, args, kwargs, options, tensor_store)
        found = estimate_step(step, optimizer, world, device)
    peaks = {label: history.peak_bytes() for label, history in found.histories.items()}
    subgraph = {
        **_SUBGRAPH,
        "label": step.name,
        "reason": "the whole step",
        "calls": 1,
        "nodes": len(found.nodes),
    }
    total = {"status": "ok", "basis": "estimate"}
    rows = {
        "subgraphs": [
            {**subgraph, "backward_calls": int(found.has_backward), "measured_as": subgraph["subgraph"]}
        ],
        "nodes": [{**_SUBGRAPH, **node} for node in found.nodes],
        "edges": [
            {**_SUBGRAPH, **edge, "source_subgraph": subgraph["subgraph"] if is_computed else None}
            for edge in found.edges
            for is_computed in [edge["kind"] in ("node", "output")]
        ],
        "totals": [
            {**total, "backend": label, "peak_bytes": peak, "predicted_peak_bytes": peak}
            for label, peak in peaks.items()
        ],
        "optimizers": found.optimizers,
    }
    tables = {name: schema.make_table(name, table) for name, table in rows.items()}
    histories = {(label, "predicted"): history for label, history in found.histories.items()}
    tables["memory"] = memory_table(histories, found.device)
    tables["findings"] = schema.findings_table(
        schema.by_severity([*found.findings, *memory_findings(tables), *state_findings(found.optimizers)])
    )
    tables["sources"] = sources_table(tables)
    flops = tables["nodes"][["fwd_flops", "bwd_flops"]].sum().sum()
    work = total_in_words(flops, missing_from(tables["nodes"]["uncounted"]), "a step")
    meta = {
        "status": "complete",
        "estimated": True,
        "backends": list(peaks),
        "step": step.description + (f", then {found.optimizer}" if found.optimizer else ""),
        "headline": f"{_peaks_in_words(peaks, world)}, for {work}.",
        "options": {"optimizer": found.optimizer, **({"world_size": world.size} if world.size > 1 else {})},
        **_describe_device(found),
        **environment.describe_software(),
    }
    with all_or_nothing(root, options.name or step.name, meta) as writer:
        for name, table in tables.items():
            writer.write_table(name, table)
        writer.update()
    return Run(root / writer.id)


def _describe_device(found: Estimate) -> Mapping[str, Any]:
    if found.gpu is None:
        return environment.describe_device(found.device)
    return {"device": str(found.device), "device_name": found.gpu.name}


def _peaks_in_words(peaks: Mapping[str, int], world: EstimatedWorld) -> str:
    if world.size == 1:
        return f"Predicted peak in eager: {units.size(peaks['eager'])}"
    ddp, fsdp, kept = (units.size(peaks[label]) for label in (DDP, FSDP, FSDP_NO_RESHARD))
    return (
        f"Predicted peak on each of {world.size:,} ranks: {ddp} under DDP, {fsdp} under FSDP, "
        f"and {kept} under FSDP without resharding after forward"
    )
