"""Plans checkpoints around whole submodules only, so that the plan can be written as source to paste."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workbench.compat.dynamo.traced_calls import module_calls
from workbench.options import Options
from workbench.planning.chain import Chain, Stage
from workbench.planning.cuts import node_keys, submodule_names
from workbench.planning.model_chain import MeasuredChain, ModelCall, measure_chain
from workbench.planning.module_calls import ObservedForward, SubmoduleCall, observe_forward
from workbench.planning.module_code import Needs, PlanCode, write_code
from workbench.planning.module_schedules import Span, best_choices, schedule_of

__all__ = ["ModulePlan", "ModulePlanner", "PlanCode", "modules_to_checkpoint"]


@dataclass(frozen=True)
class ModulePlan:
    names: tuple[str, ...]
    """The submodules to checkpoint, as in ``named_modules``."""
    peak_bytes: int
    """The predicted peak of an eager step."""
    fits: bool
    """If it is False, no choice of submodules meets the limit, and this plan has the lowest peak."""
    recomputed_us: float = 0
    needs: Needs = Needs()

    def code(self, variable: str) -> PlanCode:
        """Returns the code that applies the plan in place to the module in `variable`."""
        return write_code(variable, self.names, self.needs)


class ModulePlanner:
    """Chooses among the submodules that begin and end at cuts of the chain, and can run a second time."""

    def __init__(self, call: ModelCall, measured: MeasuredChain) -> None:
        observed, self._sets_attributes = observe_forward(call), measured.sets_attributes
        self._calls: dict[str, list[SubmoduleCall]] = collections.defaultdict(list)
        for each in observed.calls:
            self._calls[each.name].append(each)
        self.obstacles: dict[str, str] = {}
        """Why each submodule that would otherwise be a candidate can't be checkpointed."""
        self._spans: list[Span] = []
        ticks = {0: 0, measured.chain.end + 1: len(observed.lingering_bytes)}
        for name, bounds in _stages_of_submodules(call.model, measured).items():
            if len(calls := self._calls[name]) != len(bounds):
                continue
            for each, (first, last) in zip(calls, bounds, strict=True):
                ticks.setdefault(first, each.start)
                ticks.setdefault(last + 1, each.end)
            if obstacle := next((each.obstacle for each in calls if each.obstacle), None):
                self.obstacles[name] = obstacle
            else:
                may_be_nested = all(each.may_be_nested for each in calls)
                self._spans += [Span(name, first, last, may_be_nested) for first, last in bounds]
        self._chain = chain = _with_local_variables(measured.chain, observed, ticks)
        self._costs = {
            names: chain.cost(schedule_of(set(names), self._spans, 0, chain.end))
            for names in best_choices(chain, self._spans)
        }

    def plan(self, memory_limit: int) -> ModulePlan:
        costs = self._costs
        if fitting := [names for names, cost in costs.items() if cost.peak_bytes <= memory_limit]:
            names = min(fitting, key=costs.__getitem__)
        else:
            names = min(costs, key=lambda names: (costs[names].peak_bytes, costs[names].time_us))
        calls = [call for name in names for call in self._calls[name]]
        needs = Needs(
            tuple(sorted({buffer for call in calls for buffer in call.changed_buffers})),
            fills_cache=any(call.fills_cache for call in calls),
            has_odd_arguments=any(call.has_odd_arguments for call in calls),
            sets_attributes=self._sets_attributes,
        )
        cost = costs[names]
        return ModulePlan(names, int(cost.peak_bytes), bool(fitting), cost.recomputed_us, needs)


def modules_to_checkpoint(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    memory_limits: Sequence[int],
    options: Options,
) -> list[ModulePlan]:
    """Measures the model once, and returns the fastest plan for each limit. The model is left unchanged."""
    call = ModelCall(model, args, kwargs, dataclasses.replace(options, backward=True))
    return list(map(ModulePlanner(call, measure_chain(call)).plan, memory_limits))


def _stages_of_submodules(
    model: torch.nn.Module, measured: MeasuredChain
) -> dict[str, list[tuple[int, int]]]:
    """Returns the first and last stage of each call, for the submodules whose calls are all whole stages.

    Nodes that allocate nothing, such as views, may lie on either side of a cut.
    """
    names = submodule_names(model)
    keys = node_keys(measured.whole.nodes, names)
    work = [
        [node for node in subgraph.nodes if keys.get(node) in measured.cuts.allocating]
        for subgraph in measured.subgraphs
    ]
    stages: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for stage, nodes in enumerate(work):
        for call in (call for node in nodes for call in module_calls(node, names)):
            stages[call].append(stage)
    bounds: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
    partial = set()
    for (name, _), found in stages.items():
        bounds[name].append((found[0], found[-1]))
        if len(found) != sum(map(len, work[found[0] : found[-1] + 1])):
            partial.add(name)
    return {name: each for name, each in bounds.items() if name not in partial}


def _with_local_variables(chain: Chain, observed: ObservedForward, ticks: Mapping[int, int]) -> Chain:
    """Adds to each forward the tensors that Python code still refers to, but a graph has freed.

    `ticks` has the operator at which some of the stages begin.
    """
    stages: list[Stage] = []
    for first, following in itertools.pairwise(sorted(ticks)):
        during = slice(ticks[first], ticks[following])
        all_bytes = int(observed.lingering_bytes[during].max(initial=0))
        unsaved_bytes = int(observed.unsaved_lingering_bytes[during].max(initial=0))
        stages += [
            dataclasses.replace(
                stage,
                forward_peak_bytes=stage.forward_peak_bytes + unsaved_bytes,
                bare_peak_bytes=stage.bare_peak_bytes + all_bytes,
            )
            for stage in chain.stages[first:following]
        ]
    return Chain(stages, chain.resident_bytes)
