"""One eager step on fake tensors: its nodes with their costs, and the history of its memory."""

from __future__ import annotations

import collections
import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from workbench.analysis.history import History
from workbench.compat import routing
from workbench.compat.dispatch import map_leaves, tensors_in, unobserved
from workbench.compat.fakes import NEEDS_VALUES, NO_SHAPE_RULE, Fakes
from workbench.compat.frames import Place
from workbench.dynamo.step import Step
from workbench.errors import OptionError, WorkbenchError, describe, unknown_name
from workbench.prediction.node_costs import NodeCost, NodeTracker
from workbench.record.schema import Finding
from workbench.state.residents import kinds_of

OptimizerChoice = str | torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None
_BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@dataclass(frozen=True)
class Estimate:
    nodes: list[dict[str, Any]]
    history: History
    device: torch.device
    findings: list[Finding]
    optimizer: str | None


def estimate_step(step: Step, optimizer: OptimizerChoice) -> Estimate:
    make_optimizer = _optimizer_maker(optimizer)
    tracker = NodeTracker()
    findings: list[Finding] = []

    def guessed() -> None:
        place = calls.place()
        message = "This line reads a number that an estimate can't know, and was given NaN."
        fix = "If the code branches on that number, the estimate may follow the wrong branch."
        findings.append(Finding("value-unknown", "warning", message, fix, place.file, place.line))

    devices = (tensor.device for tensor in step.tensors() if tensor.device.type not in ("cpu", "meta"))
    fakes = Fakes(next(devices, torch.device("cpu")), guessed)
    calls = _Calls(tracker, fakes)
    with (
        routing.all_eager(),
        step.on_stand_ins(fakes.twin, fakes.originals),
        register_module_forward_pre_hook(lambda module, _: _swap_weights(module, fakes)),
        fakes.active(),
        tracker.tracking(),
    ):
        with calls:
            output, loss = step.first_forward()
        if step.has_backward:
            step.first_backward(output, loss)
        if make_optimizer is not None:
            weights = [
                twin for twin in map(fakes.twin, fakes.originals()) if isinstance(twin, torch.nn.Parameter)
            ]
            trained = [weight for weight in weights if weight.grad is not None]
            if not trained:
                raise OptionError(
                    f"optimizer= needs parameters with gradients, and the step is {step.description}."
                )
            make_optimizer(trained, fakes).step()
        with unobserved():
            history = tracker.history(
                kinds_of(tracker.locator.roots, tracker.optimizers), step.seeds.tensors()
            )
    has_backward = bool(history.backward)
    nodes = [{**row, **cost.columns(has_backward)} for row, cost in calls.nodes]
    for row in nodes:
        if "rnn" in (row["uncounted"] or ""):
            message = (
                f"{row['node']} keeps a workspace whose size no shape shows, so the estimate is too low."
            )
            findings.append(Finding("workspace-unknown", "warning", message, None, row["file"], row["line"]))
    name = type(tracker.optimizers[-1]).__name__ if make_optimizer else None
    return Estimate(nodes, history, tracker.device(), findings, name)


def _swap_weights(module: torch.nn.Module, fakes: Fakes) -> None:
    """A custom autograd function, and a checkpoint that runs again, get their tensors past `_Calls`."""
    for held in (vars(module)["_parameters"], vars(module)["_buffers"]):
        held.update({name: fakes.twin(tensor) for name, tensor in held.items()})


class _Calls(TorchFunctionMode):
    """Each outermost call of torch's is a node, as it would be in Dynamo's graph."""

    def __init__(self, tracker: NodeTracker, fakes: Fakes) -> None:
        super().__init__()
        self.nodes: list[tuple[dict[str, Any], NodeCost]] = []
        self._tracker, self._fakes = tracker, fakes
        self._counts: collections.Counter[str] = collections.Counter()

    def place(self) -> Place:
        return self._tracker.locator.place(sys._getframe(1))  # noqa: SLF001

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # torch.cond and the like trace their branches.
            return func(*args, **(kwargs or {}))
        args, kwargs = map_leaves(self._fakes.twin, (args, kwargs or {}))
        if func in _BACKWARD_CALLS:
            return func(*args, **kwargs)
        owner = getattr(func, "__self__", func) if getattr(func, "__name__", "") == "__get__" else func
        target = getattr(owner, "__name__", type(owner).__name__).strip("_")
        name = target + (f"_{count}" if (count := self._counts[target]) else "")
        with self._naming_obstacles(name):
            result, cost = self._tracker.run_node(lambda: func(*args, **kwargs))
        if cost.forward.operators and (tensors_in(result) or target == "setitem"):
            self._counts[target] += 1
            self.nodes.append(({"node": name, "target": target, **self.place()._asdict()}, cost))
        return result

    @contextlib.contextmanager
    def _naming_obstacles(self, node: str) -> Iterator[None]:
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
            module, file, line = self.place()
            where = f" in {module}" * bool(module) + f", at {file}:{line}" * bool(file)
            raise WorkbenchError(
                f"The estimate can't see past the node {node}{where}: {why}. "
                "Measure it with wb.profile, or estimate the parts before and after it."
            ) from error


def _optimizer_maker(choice: OptimizerChoice) -> Callable[[list[Any], Fakes], torch.optim.Optimizer] | None:
    if choice is None:
        return None
    if isinstance(choice, str):
        known = {
            n.lower(): kind
            for n, kind in vars(torch.optim).items()
            if isinstance(kind, type) and n != "Optimizer"
        }
        if choice.lower() not in known:
            raise unknown_name("optimizer", choice, known)
        choice = known[choice.lower()]
    if not isinstance(choice, torch.optim.Optimizer) and not callable(choice):
        raise OptionError(f"optimizer must be an optimizer, its class or its name, not {choice!r}.")

    def make(weights: list[Any], fakes: Fakes) -> torch.optim.Optimizer:
        made = _like(choice, fakes) if isinstance(choice, torch.optim.Optimizer) else choice(weights)
        for group in made.param_groups:
            # The default on a GPU, which torch doesn't choose for fake tensors.
            if weights[0].is_cuda and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
        return made

    return make


def _like(optimizer: torch.optim.Optimizer, fakes: Fakes) -> torch.optim.Optimizer:
    """A new optimizer with the same settings, on the stand-ins."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), state=collections.defaultdict(dict))
    vars(copy).pop("step", None)  # A scheduler's wrapper, which would step the original.
    copy.param_groups = [{**g, "params": list(map(fakes.twin, g["params"]))} for g in optimizer.param_groups]
    return copy
