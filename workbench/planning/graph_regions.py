"""Puts a plan's checkpoints into the graph that ``torch.compile`` traces from a planned module."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence

from torch.fx import GraphModule, Node

from workbench import units
from workbench.compat.dynamo.traced_calls import Rewrite
from workbench.compat.fx import graph_meta, regions
from workbench.compat.fx.new_checkpoints import add_region
from workbench.planning import rotor
from workbench.planning.chain import Chain, Checkpoint, Schedule, is_nested, stages_in
from workbench.planning.cuts import Cuts, other_operations


class GraphRegions:
    """The regions for one schedule.

    AOTAutograd recomputes an operator at most once, so compiled checkpoints don't nest. For a schedule whose
    checkpoints do, this takes the best one whose checkpoints don't.
    """

    def __init__(self, cuts: Cuts, chain: Chain, schedule: Schedule, memory_limit: int, slots: int) -> None:
        self._cuts, self._chain, self._planned = cuts, chain, schedule
        self._memory_limit, self._slots = memory_limit, slots

    @functools.cached_property
    def _schedule(self) -> Schedule:
        chain, limit = self._chain, self._memory_limit
        if not is_nested(self._planned):
            return self._planned
        solution = rotor.Solution(chain, limit - chain.resident_bytes, self._slots, nests=False)
        return solution.schedule(self._slots) or rotor.smallest(chain, nests=False)

    def prepare(self, names: Mapping[int, str], nodes: list[Node]) -> Rewrite:
        """`nodes` are those of one call of the module, whose submodules have `names`."""
        if (firsts := self._cuts.first_nodes(nodes, names)) is None:
            raise other_operations()
        if (peak_bytes := self._chain.cost(self._schedule).peak_bytes) > self._memory_limit:
            warnings.warn(
                f"The plan meets its limit of {units.size(self._memory_limit)} with nested checkpoints, but "
                "torch.compile recomputes each operator at most once. The compiled module uses the smallest "
                f"plan without nesting, whose predicted peak in eager is {units.size(peak_bytes)}.",
                stacklevel=1,
            )
        starts = [0, *map(nodes.index, firsts[1:]), len(nodes)]
        for stage in range(1, len(firsts)):
            while regions.is_reopenable(nodes[starts[stage] - 1]):
                starts[stage] -= 1
        # The state after the last node is the state before one more, which changes nothing.
        states = regions.regions_before_each([*nodes, firsts[0]], grad_enabled=True)
        runs = [
            nodes[run]
            for stages in (stages_in(entry) for entry in self._schedule if isinstance(entry, Checkpoint))
            for run in _in_one_state(states, starts[stages[0]], starts[stages[-1] + 1])
        ]
        return functools.partial(self._rewrite, runs)

    def _rewrite(self, runs: Sequence[Sequence[Node]], graph: GraphModule) -> None:
        # A call inside the user's own checkpoint, or a similar operator, is in a nested graph.
        for module in [module for module in graph.modules() if isinstance(module, GraphModule)]:
            for run in runs:
                present, own = list(module.graph.nodes), set(run)
                if found := [position for position, node in enumerate(present) if node in own]:
                    between = present[found[0] : found[-1] + 1]
                    add_region(module, [n for n in between if n.op.startswith("call")], self._is_written)

    def _is_written(self, node: Node) -> bool:
        # The input's name starts with the variables of whoever calls the module, so only its end is known.
        ends = tuple(name.rpartition(".")[2].lower() for name in self._cuts.written)
        return graph_meta.is_written(node) or node.name.lower().rstrip("_").endswith(ends)


def _in_one_state(states: Sequence[regions.OpenRegions], start: int, stop: int) -> Iterator[slice]:
    """Splits a range of nodes where it enters or leaves a context, such as autocast, that it doesn't hold."""
    while start < stop:
        end = max(position for position in range(start, stop + 1) if states[position] == states[start])
        if end > start and states[start].grad_enabled:
            yield slice(start, end)
        start = end + 1
