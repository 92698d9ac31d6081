"""One eager step on fake tensors: its nodes with their costs, and the history of its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from workbench.analysis.history import History
from workbench.compat import routing
from workbench.compat.dispatch import unobserved
from workbench.compat.fakes import Fakes
from workbench.compat.frames import Place
from workbench.dynamo.step import Step
from workbench.errors import OptionError, WorkbenchError, describe
from workbench.prediction import optimizers
from workbench.prediction.calls import Calls, obstacle
from workbench.prediction.node_costs import NodeTracker
from workbench.record.schema import Finding
from workbench.state.residents import kinds_of

_FUSED_ATTENTION = Finding(
    "workspace-unknown",
    "warning",
    "In inference, torch may run MultiheadAttention as a fused operator that holds all attention scores at "
    "once. The estimate is of the unfused layer, and may be several times too low.",
    "Measure it with wb.profile, or switch it off: torch.backends.mha.set_fastpath_enabled(False).",
)


@dataclass(frozen=True)
class Estimate:
    nodes: list[dict[str, Any]]
    history: History
    device: torch.device
    findings: list[Finding]
    optimizer: str | None


def estimate_step(step: Step, optimizer: optimizers.OptimizerChoice) -> Estimate:
    choice, tracker = optimizers.resolve(optimizer), NodeTracker()
    findings: list[Finding] = []
    made_up: list[tuple[str, Place]] = []

    def guessed(is_drawn: bool) -> None:
        findings.append(_guess(place := calls.place(), is_drawn))
        if not is_drawn:
            made_up.append((calls.running, place))

    def entering(module: torch.nn.Module, _: Any) -> None:
        _swap_weights(module, fakes)
        if _may_be_fused(module):
            findings.append(_FUSED_ATTENTION)

    devices = (tensor.device for tensor in step.tensors() if tensor.device.type not in ("cpu", "meta"))
    fakes = Fakes(next(devices, torch.device("cpu")), guessed)
    calls = Calls(tracker, fakes)
    with (
        routing.all_eager(),
        step.on_stand_ins(fakes.twin, fakes.originals),
        register_module_forward_pre_hook(entering),
        fakes.active(),
        tracker.tracking(),
    ):
        with calls, _blaming(made_up):
            output, loss = step.first_forward()
        if step.has_backward:
            step.first_backward(output, loss)
        if choice is not None:
            weights = (w for w in map(fakes.twin, fakes.originals()) if isinstance(w, torch.nn.Parameter))
            if not (trained := [weight for weight in weights if weight.grad is not None]):
                raise OptionError(
                    f"optimizer= needs parameters with gradients, and the step is {step.description}."
                )
            optimizers.take_step(choice, trained, fakes)
        with unobserved():
            history = tracker.history(
                kinds_of(tracker.locator.roots, tracker.optimizers), step.seeds.tensors()
            )
    nodes = calls.rows(has_backward=bool(history.backward))
    for row in nodes:
        if "rnn" in (row["uncounted"] or ""):
            message = (
                f"{row['node']} keeps a workspace whose size no shape shows, so the estimate is too low."
            )
            findings.append(Finding("workspace-unknown", "warning", message, None, row["file"], row["line"]))
    name = type(tracker.optimizers[-1]).__name__ if choice is not None else None
    return Estimate(nodes, history, tracker.device(), findings, name)


def _swap_weights(module: torch.nn.Module, fakes: Fakes) -> None:
    """A custom autograd function, and a checkpoint that runs again, get their tensors past `Calls`."""
    for held in (vars(module)["_parameters"], vars(module)["_buffers"]):
        held.update({name: fakes.twin(tensor) for name, tensor in held.items()})


def _guess(place: Place, is_drawn: bool) -> Finding:
    if is_drawn:
        message = "This line reads a random number. If the code branches on it, the estimate is of one draw."
        return Finding("value-drawn", "info", message, None, place.file, place.line)
    message = "This line reads a number that an estimate can't know, and was given NaN."
    fix = "If the code branches on that number, the estimate may follow the wrong branch."
    return Finding("value-unknown", "warning", message, fix, place.file, place.line)


@contextlib.contextmanager
def _blaming(made_up: list[tuple[str, Place]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not made_up or isinstance(error, WorkbenchError):
            raise
        why = (
            f"it reads a tensor's value, and given NaN for it, the code failed ({describe(error, limit=200)})"
        )
        raise obstacle(*made_up[-1], why) from error


def _may_be_fused(module: torch.nn.Module) -> bool:
    """torch fuses such a layer only where nothing watches its calls."""
    return (
        isinstance(module, torch.nn.MultiheadAttention)
        and module.batch_first
        and not module.training
        and not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
        and torch.backends.mha.get_fastpath_enabled()
    )
