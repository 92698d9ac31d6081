"""Measures each distinct stage on its real inputs, one at a time, so that the whole model need not fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.fx import Node

from workbench.compat.runtime import profiling
from workbench.compat.runtime.allocations import OWN, logging_allocations
from workbench.compat.runtime.dispatch import storages_in, tensors_in
from workbench.errors import WorkbenchError
from workbench.measure.allocation_history import history_of, levels_bytes
from workbench.measure.clock import HostStopwatch
from workbench.planning.chain import Stage
from workbench.planning.cuts import saving_nothing
from workbench.split import fingerprint
from workbench.split.fx_subgraph import FxSubgraph, run_subgraphs
from workbench.state.ambient import Ambient

_TIMED_RUNS = 3
_ENOUGH_US = 200_000


def storage_bytes(values: Any) -> int:
    return sum({id(storage): storage.nbytes() for storage in storages_in(values)}.values())


def dense_bytes(values: Any) -> int:
    return sum(t.numel() * t.element_size() for t in tensors_in(values) if t.requires_grad)


def detached(values: Sequence[Any]) -> list[Any]:
    return [v.detach().requires_grad_(v.requires_grad) if isinstance(v, Tensor) else v for v in values]


def shared_values(whole: FxSubgraph, subgraphs: Sequence[FxSubgraph]) -> set[Node]:
    """Returns the graph's outputs, and the values that a stage reads from anywhere but the previous stage."""
    shared = {node for node in whole.outputs if isinstance(node, Node)}
    for position, subgraph in enumerate(subgraphs):
        shared.update(set(subgraph.inputs) - set(subgraphs[position - 1].outputs if position else ()))
    return shared


def measure_stages(
    whole: FxSubgraph,
    subgraphs: Sequence[FxSubgraph],
    inputs: Sequence[Any],
    roots: Collection[Node],
    device: torch.device,
) -> list[Stage]:
    """`roots` are the graph's outputs that get a gradient from the loss."""
    shared = shared_values(whole, subgraphs)
    last_reader: dict[Node, FxSubgraph | None] = {
        node: subgraph for subgraph in subgraphs for node in subgraph.inputs
    }
    last_reader.update(dict.fromkeys(roots))  # The loss reads these last.
    known: dict[str, Stage] = {}
    stages: list[Stage] = []

    def run(subgraph: FxSubgraph, values: list[Any]) -> Sequence[Any]:
        wanted = [node in last_reader for node in subgraph.outputs]
        stays = [node in shared for node in subgraph.outputs]
        shape = (
            fingerprint.structure(subgraph.module),
            fingerprint.kinds_of(values),
            fingerprint.sizes_of(values),
        )
        if (key := fingerprint.digest(*shape, wanted, stays)) not in known:
            known[key] = measure_stage(subgraph.eager, values, wanted, stays, device)
        with Ambient.current().applied(), saving_nothing():
            outputs = subgraph(values)
        # The last stage that reads a shared value leaves a gradient for it. Each earlier reader allocates its
        # own gradient and the sum of the two. The gradient stays until the stage that made the value consumes
        # it, and that stage's peak already includes it.
        outside = [
            (node, value) for node, value in zip(subgraph.inputs, values, strict=True) if node in shared
        ]
        new_bytes = dense_bytes([value for node, value in outside if last_reader[node] is subgraph])
        sum_bytes = dense_bytes([value for node, value in outside if last_reader[node] is not subgraph])
        used_bytes = dense_bytes([o for o, *flags in zip(outputs, wanted, stays, strict=True) if all(flags)])
        peak_bytes = known[key].backward_peak_bytes + sum_bytes - used_bytes
        stages.append(
            dataclasses.replace(
                known[key], gradient_bytes=new_bytes - used_bytes, backward_peak_bytes=peak_bytes
            )
        )
        return detached(outputs)

    run_subgraphs(whole, subgraphs, inputs, run)
    return stages


def measure_stage(
    forward: Callable[..., Sequence[Any]],
    values: Sequence[Any],
    wanted: Sequence[bool],
    stays: Sequence[bool],
    device: torch.device,
) -> Stage:
    """For each output, `wanted` says whether a gradient comes to it, and `stays` whether it is shared."""
    if profiling.profiler_is_busy():
        raise WorkbenchError("The planner measures memory with torch's profiler, and another one is running.")
    ambient, sizes = Ambient.current(), dict[str, int]()

    def step(around: Callable[[str], Any]) -> None:
        edges = [get_gradient_edge(t) for t in dict.fromkeys(tensors_in(values)) if t.requires_grad]
        with ambient.applied(), around("forward"):
            outputs = list(forward(*values))
        ends = [
            o for o, w in zip(outputs, wanted, strict=True) if w and isinstance(o, Tensor) and o.requires_grad
        ]
        held = [output for output, stay in zip(outputs, stays, strict=True) if stay]
        handed = [output for output, stay in zip(outputs, stays, strict=True) if not stay]
        sizes.update(
            output_bytes=storage_bytes(handed),
            shared_bytes=storage_bytes([held, values]) - storage_bytes(values),
            incoming_bytes=dense_bytes(handed),
        )
        likes = [torch.empty_like(end, device="meta") for end in ends]
        starts = list(map(get_gradient_edge, ends))
        del outputs, ends, handed
        with around("seeds"):
            seeds = [torch.ones_like(like, device=device) for like in likes]
        with ambient.for_backward().applied(), around("backward"):
            if starts and edges:
                torch.autograd.grad(starts, edges, seeds, allow_unused=True)

    def marking(name: str) -> Any:
        return torch.profiler.record_function(OWN + name)

    with logging_allocations(device) as log, torch.autograd.set_multithreading_enabled(False):
        with marking("bare"), ambient.applied(), saving_nothing():
            forward(*values)
        step(marking)
    spans = {span.name.removeprefix(OWN): span for span in log.own}

    def levels(start: str, phase: str) -> list[int]:
        """Returns the bytes allocated since `start` began, as `phase` starts and after each event in it."""
        history = history_of(log, spans[start].start_ns, spans[phase].end_ns)
        return levels_bytes(history, spans[start].start_ns, spans[phase])

    return Stage(
        *_times_us(step, device),
        kept_bytes=levels("forward", "forward")[-1],
        forward_peak_bytes=max(levels("forward", "forward")),
        bare_peak_bytes=max(levels("bare", "bare")),
        backward_peak_bytes=max(levels("forward", "backward")),
        **sizes,
    )


def _times_us(step: Callable[[Any], None], device: torch.device) -> tuple[float, float]:
    runs: list[dict[str, float]] = []
    while len(runs) < _TIMED_RUNS and sum(sum(run.values()) for run in runs) < _ENOUGH_US:
        step(stopwatch := HostStopwatch([device]))
        runs.append(stopwatch.read_us())
    return min(run["forward"] for run in runs), min(run["backward"] for run in runs)
