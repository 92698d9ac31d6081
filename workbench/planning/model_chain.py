"""Turns one call of a model into a chain: traces it, cuts it into stages, and measures them.

The measurements include the loss, and the memory that stays allocated throughout the step.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.compat.dynamo import side_effects
from workbench.compat.fx import graph_meta
from workbench.compat.runtime.dispatch import tensors_in
from workbench.dynamo.step import Step
from workbench.errors import OptionError, WorkbenchError
from workbench.options import Options
from workbench.planning.chain import Chain, Stage
from workbench.planning.cuts import Cuts, find_cuts, submodule_names
from workbench.planning.planned import RoutedForward, sharing_copy
from workbench.planning.stage_costs import dense_bytes, detached, measure_stage, measure_stages, storage_bytes
from workbench.split.fx_subgraph import FxSubgraph, uncut
from workbench.state.mutations import MutationTracker
from workbench.state.tensor_store import TensorStore

_BOOKKEEPING_BYTES = 2**13
"""The overhead for each stage: a checkpoint keeps the state of the random number generator."""


@dataclass(frozen=True)
class ModelCall:
    model: torch.nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Options

    def step(self, model: torch.nn.Module, tensor_store: TensorStore) -> Step:
        return Step(model, self.args, self.kwargs, self.options, tensor_store)


@dataclass(frozen=True)
class MeasuredChain:
    chain: Chain
    cuts: Cuts
    whole: FxSubgraph
    subgraphs: list[FxSubgraph]
    sets_attributes: bool
    """Whether the call sets an attribute of any existing object, even if only for a while."""


class _Traced(NamedTuple):
    whole: FxSubgraph
    cuts: Cuts
    inputs: Sequence[Any]
    outputs: list[Any]
    sets_attributes: bool


def measure_chain(call: ModelCall) -> MeasuredChain:
    """Traces the model, and runs its graph once with nothing saved, then stage by stage.

    The model is left unchanged.
    """
    traced: list[_Traced] = []
    names = submodule_names(call.model)

    def handler(graph: GraphModule) -> Callable[..., Any]:
        sets_attributes = side_effects.sets_attributes()

        def run(*inputs: Any) -> Sequence[Any]:
            cuts, outputs = find_cuts(graph, inputs, names)
            traced[:] = [_Traced(uncut(graph, "", ""), cuts, inputs, detached(outputs), sets_attributes)]
            return list(traced[0].outputs)

        return run

    copy = sharing_copy(call.model)
    copy.forward = RoutedForward(copy.forward, handler)
    with contextlib.ExitStack() as stack:
        stack.callback(traced.clear)
        step = call.step(copy, stack.enter_context(contextlib.closing(TensorStore())))
        stack.callback(step.close)
        if any(tensor.is_meta for tensor in step.tensors()):
            raise OptionError("The planner runs each stage, so nothing may be on the meta device.")
        with step.state.dry_running():
            output, loss = step.first_forward()
        if not traced:
            raise WorkbenchError("There is nothing to plan: Dynamo gave no graph for this call.")
        whole, cuts, inputs, graph_outputs, sets_attributes = traced.pop()
        device = step.state.mutations.device()
        roots = _roots(
            dict(zip(whole.outputs, graph_outputs, strict=True)), *step.backward_arguments(output, loss)
        )
        with step.ambient.applied():
            for_loss = _read_by_loss(output, call.options.loss, graph_outputs)
            last = _loss_stage(output, call.options.loss, [*roots.values(), *for_loss], device)
            root_nodes = list(roots)
            del output, loss, roots, graph_outputs
            step.state.restore()
            subgraphs = cuts.subgraphs(whole.module, names)
            assert subgraphs is not None
            stages = measure_stages(whole, subgraphs, inputs, root_nodes, device)
        named = zip(whole.inputs, inputs, strict=True)
        changed = [value for node, value in named if graph_meta.input_name(node) in cuts.written]
        everything = tensors_in([inputs, for_loss, step.tensors(), list(call.model.buffers())])
        resident_bytes = storage_bytes([tensor for tensor in everything if tensor.device == device])
        # A checkpoint copies what its stages change, and a recomputation copies it again.
        resident_bytes += 3 * storage_bytes(changed) + _BOOKKEEPING_BYTES * len(stages)
    return MeasuredChain(Chain([*stages, last], resident_bytes), cuts, whole, subgraphs, sets_attributes)


def _roots(outputs: Mapping[Any, Any], starts: list[Tensor], seeds: list[Tensor] | None) -> dict[Any, Tensor]:
    """Returns the graph's outputs that receive a gradient."""
    leaves = {node: o for node, o in outputs.items() if isinstance(o, Tensor) and o.requires_grad}
    found = torch.autograd.grad(starts, list(leaves.values()), seeds, allow_unused=True)
    return {node: leaves[node] for node, gradient in zip(leaves, found, strict=True) if gradient is not None}


def _read_by_loss(output: Any, loss: Callable[[Any], Tensor] | None, outputs: Sequence[Any]) -> list[Tensor]:
    """Returns what the loss reads besides the graph's `outputs`, such as its targets and its own weights."""
    if loss is None:
        return []
    with contextlib.closing(TensorStore()) as tensor_store:
        mutations = MutationTracker(tensor_store)
        with mutations.dry_running():
            loss(output)
        mutations.restore()
    known_bytes = storage_bytes(outputs)
    return [t for t in mutations.existing_tensors() if storage_bytes([outputs, t]) > known_bytes]


def _loss_stage(
    output: Any, loss: Callable[[Any], Tensor] | None, roots: Sequence[Tensor], device: torch.device
) -> Stage:
    """Measures the loss as a stage that leaves the gradients of `roots`.

    Without a loss function, only the size of those gradients is known.
    """
    gradient_bytes = dense_bytes(roots)
    if loss is None:
        return Stage(0, 0, 0, 0, 0, 0, gradient_bytes, gradient_bytes)
    stage = measure_stage(lambda *_: [loss(output)], roots, [True], [True], device)
    return dataclasses.replace(stage, gradient_bytes=gradient_bytes)
