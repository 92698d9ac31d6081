"""Records each outermost torch call as a node, as it would be in Dynamo's graph."""

from __future__ import annotations

import collections
import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import map_leaves, tensors_in
from workbench.compat.runtime.fake_tensors import NEEDS_VALUES, NO_SHAPE_RULE, Fakes
from workbench.compat.runtime.frames import Place
from workbench.errors import WorkbenchError, describe
from workbench.prediction.data_flow import DataFlow
from workbench.prediction.node_costs import NodeCost, NodeTracker
from workbench.record import places

_BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def cannot_estimate(node: str, place: Place, why: str) -> WorkbenchError:
    where = f" in {place.module}" if place.module else ""
    if place.file:
        where += f", at {places.written(place.file, place.line, parts=None)}"
    return WorkbenchError(
        f"The estimate can't continue past the node {node}{where}: {why}. Measure it with wb.profile, or "
        "estimate the parts before and after it."
    )


class Calls(TorchFunctionMode):
    def __init__(self, tracker: NodeTracker, fakes: Fakes) -> None:
        super().__init__()
        self.running = "item"
        self.data_flow = DataFlow()
        self._nodes: list[tuple[dict[str, Any], NodeCost]] = []
        self._tracker, self._fakes = tracker, fakes
        self._counts: collections.Counter[str] = collections.Counter()

    def rows(self, has_backward: bool) -> list[dict[str, Any]]:
        return [
            {**row, **cost.columns(has_backward)}
            for row, cost in self._nodes
            if cost.forward.operators or cost.backward.operators
        ]

    def rows_with_workspaces(self) -> list[dict[str, Any]]:
        return [row for row, cost in self._nodes if cost.forward.has_workspace]

    def place(self) -> Place:
        return self._tracker.locator.place(inspect.currentframe())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # torch.cond and the like trace their branches.
            return func(*args, **(kwargs or {}))
        args, kwargs = map_leaves(self._fakes.substitute_for, (args, kwargs or {}))
        if func in _BACKWARD_CALLS:
            return func(*args, **kwargs)
        self._note_custom_function()
        owner = getattr(func, "__self__", func) if getattr(func, "__name__", "") == "__get__" else func
        target = getattr(owner, "__name__", type(owner).__name__).strip("_")
        self.running = self._name(target)
        with self._explaining_errors(self.running):
            result, cost = self._tracker.run_node(lambda: func(*args, **kwargs))
        if cost.forward.operators and (tensors_in(result) or target == "setitem"):
            changed = args[0] if target == "setitem" else result
            self.data_flow.add_node(self._name(target), (args, kwargs), changed)
            self._add(target, self.place(), cost)
        else:
            self.data_flow.pass_through((args, kwargs), result)
        return result

    def _note_custom_function(self) -> None:
        """Adds a node for a custom autograd function, whose backward belongs to no call in its forward."""
        if not self._tracker.claim(cost := NodeCost()):
            return
        if found := autograd.custom_function_around(inspect.currentframe()):
            name, caller = found
            self._add(name, self._tracker.locator.place(caller), cost)

    def _name(self, target: str) -> str:
        return target + (f"_{count}" if (count := self._counts[target]) else "")

    def _add(self, target: str, place: Place, cost: NodeCost) -> None:
        self._nodes.append(({"node": self._name(target), "target": target, **place._asdict()}, cost))
        self._counts[target] += 1

    @contextlib.contextmanager
    def _explaining_errors(self, node: str) -> Iterator[None]:
        try:
            yield
        except (*NEEDS_VALUES, *NO_SHAPE_RULE, RuntimeError) as error:
            if isinstance(error, NEEDS_VALUES):
                why = f"it depends on a tensor's values ({error})"
            elif isinstance(error, NO_SHAPE_RULE) or re.search(
                "fake impl|FakeTensor|tensor subclass", str(error)
            ):
                why = f"it can't run on fake tensors ({describe(error, limit=200)})"
            else:
                raise
            raise cannot_estimate(node, self.place(), why) from error
