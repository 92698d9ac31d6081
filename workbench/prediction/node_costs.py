"""Counts each node's FLOPs and bytes, in forward and backward."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from workbench.compat.fx import checkpoints, graph_meta
from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import operator_name, tensors_in
from workbench.prediction.flops import flops_of, masked_share, touches_no_data, uncounted_name
from workbench.prediction.tracker import DeviceOf, Tracker, own_device
from workbench.record.memory_history import PARAMETERS, Block


@dataclass
class _Work:
    flops: int = 0
    masked_flops: int = 0
    moved_bytes: int = 0
    uncounted: dict[str, None] = field(default_factory=dict)
    operators: int = 0
    has_workspace: bool = False
    """Whether a fused recurrent layer ran, whose workspace doesn't follow from shapes."""
    blocks: list[Block] = field(default_factory=list)
    last_tick: float = math.inf
    """The tick at which the next node began."""

    def counted(self) -> int | None:
        return None if self.uncounted and not self.flops else self.flops


@dataclass
class NodeCost:
    forward: _Work = field(default_factory=_Work)
    backward: _Work = field(default_factory=_Work)
    in_bytes: int = 0
    tmp_bytes: int = 0
    out_bytes: int = 0

    def columns(self, has_backward: bool) -> dict[str, Any]:
        row = {
            "fwd_flops": self.forward.counted(),
            "fwd_masked_flops": self.forward.masked_flops,
            "fwd_moved_bytes": self.forward.moved_bytes,
            "fwd_in_bytes": self.in_bytes,
            "fwd_tmp_bytes": self.tmp_bytes,
            "fwd_out_bytes": self.out_bytes,
            "uncounted": ", ".join({**self.forward.uncounted, **self.backward.uncounted}) or None,
        }
        if has_backward:
            work = self.backward
            events = [(b.born, b.size_bytes) for b in work.blocks] + [
                (b.died, -b.size_bytes) for b in work.blocks
            ]
            peak_bytes = max(itertools.accumulate(size for _, size in sorted(events)), default=0)
            out_bytes = sum(block.size_bytes for block in work.blocks if block.died >= work.last_tick)
            row.update(
                bwd_flops=work.counted(), bwd_masked_flops=work.masked_flops, bwd_moved_bytes=work.moved_bytes
            )
            row.update(bwd_tmp_bytes=peak_bytes - out_bytes, bwd_out_bytes=out_bytes)
        return row


class NodeTracker(Tracker):
    """A tracker that also attributes each operator to the node whose forward or backward it is part of."""

    def __init__(self, device_of: DeviceOf = own_device) -> None:
        super().__init__(device_of)
        self.weights: list[Tensor] = []
        """The running node's weights.

        They are in memory anyway, so they don't count as saved for backward.
        """
        self.flops_by_dtype: Counter[torch.dtype] = Counter()
        self._running: NodeCost | None = None
        self._last: _Work | None = None
        self._by_position: dict[int, NodeCost] = {}
        self._unclaimed = autograd.next_position()
        self._saved: set[Block] = set()

    def claim(self, cost: NodeCost) -> bool:
        """Attributes the backward of the newest autograd nodes to `cost`. Returns False if there are none."""
        positions = range(self._unclaimed, autograd.next_position())
        self._by_position.update(dict.fromkeys(positions, cost))
        self._unclaimed = positions.stop
        return bool(positions)

    def run_node(self, call: Callable[[], Any], held: Sequence[Tensor] = ()) -> tuple[Any, NodeCost]:
        """`held` are inputs that the node keeps for backward in a way that autograd doesn't show."""
        start, first_tick, cost = autograd.next_position(), self.tick, NodeCost()
        outer, self._running = self._running, cost
        try:
            result = call()
        finally:
            self._running = outer
        self.claim(cost)
        outputs = tensors_in(result)
        returned, made = self.blocks_of(outputs), cost.forward.blocks
        cost.out_bytes = sum(block.size_bytes for block in made if block in returned)
        cost.tmp_bytes = sum(b.size_bytes for b in made if b not in returned and b.died == math.inf)
        saved = [t for step in autograd.nodes_since(outputs, start) for t in autograd.saved_tensors(step)]
        self._saved.update(self.blocks_of(self.weights))
        self.weights = []
        for block in self.blocks_of([*saved, *held]):
            if block.born < first_tick and block.category != PARAMETERS and block not in self._saved:
                self._saved.add(block)
                cost.in_bytes += block.size_bytes
        return result, cost

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        first, tick, position = len(self.blocks), self.tick, autograd.running_position()
        super().ran(func, args, kwargs, result, read, results)
        cost = self._running if position is None else self._by_position.get(position)
        if position is not None and cost is not None:
            self.claim(cost)  # A reentrant checkpoint builds its graph now, and runs a nested backward pass.
        work = None if cost is None else cost.forward if position is None else cost.backward
        if work is not self._last and self._last is not None:
            self._last.last_tick = tick
        self._last = work
        if work is None:
            return
        work.operators += 1
        # A sum of gradients replaces its terms, so it doesn't count as additional output.
        work.blocks += [b for b in self.blocks[first:] if b.born >= tick and self._sum is None]
        if (flops := flops_of(func, args, kwargs, result)) is None:
            work.uncounted[uncounted_name(func)] = None
        work.has_workspace |= "rnn" in operator_name(func)
        if flops and read[0].is_floating_point():
            self.flops_by_dtype[read[0].dtype] += flops
        work.flops += flops or 0
        work.masked_flops += round(flops * masked_share(func, args, kwargs)) if flops else 0
        if not touches_no_data(func):
            work.moved_bytes += _moved_bytes(func, read, results)


def _moved_bytes(func: Any, read: Sequence[Tensor], results: Sequence[Tensor]) -> int:
    """Returns the minimum memory traffic: each input is read once, and each result is written once."""

    def size(tensor: Tensor) -> int:
        if tensor.layout != torch.strided or tensor.is_nested:
            return 0
        distinct = (n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        return math.prod(distinct) * tensor.element_size()

    if operator_name(func) in ("embedding", "index", "index_select", "gather"):
        read = [*results, *read[1:]]  # Only the selected rows of the table are read.
    return sum(map(size, (*read, *results)))


class CostInterpreter(Interpreter):
    """Runs a graph under a tracker. `costs` is keyed by node name."""

    def __init__(self, module: GraphModule, tracker: NodeTracker) -> None:
        super().__init__(checkpoints.as_eager(module))
        self.costs: dict[str, NodeCost] = {}
        self._tracker = tracker
        self._weights = {node.name for node in module.graph.nodes if graph_meta.is_weight(node)}

    def run_node(self, n: Node) -> Any:
        run = super().run_node
        if not n.op.startswith("call"):
            return run(n)
        inputs = {source: tensors_in(self.env[source]) for source in n.all_input_nodes}
        self._tracker.weights = [
            t for source in inputs if source.name in self._weights for t in inputs[source]
        ]
        held = [t for tensors in inputs.values() for t in tensors if n.target is checkpoints.checkpointed]
        result, self.costs[n.name] = self._tracker.run_node(lambda: run(n), held)
        return result
