"""Runs one eager step on fake tensors, to get the costs of its nodes and the history of its memory."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from workbench.compat.distributed import collectives, parallel
from workbench.compat.dynamo import callbacks
from workbench.compat.fake_cuda import autocast_regions
from workbench.compat.fake_cuda.fakes import CudaFakes
from workbench.compat.fake_cuda.notices import Notice
from workbench.compat.runtime.dispatch import tensors_in, unobserved
from workbench.compat.runtime.fake_tensors import Fakes
from workbench.compat.runtime.frames import Place
from workbench.compat.runtime.modules import replace_weights
from workbench.compat.runtime.subclasses import is_distributed, is_wrapper, local_part
from workbench.dynamo.step import Step
from workbench.errors import OptionError, WorkbenchError, describe
from workbench.measure.optimizers import state_sizes
from workbench.prediction import devices, optimizers
from workbench.prediction.calls import Calls, cannot_estimate
from workbench.prediction.data_parallel import DDP, FSDP, EstimatedWorld, Rank
from workbench.prediction.hook_events import HookEventTracker
from workbench.prediction.node_costs import NodeTracker
from workbench.record.memory_history import History
from workbench.record.schema import Finding
from workbench.state.residents import kinds_of

_FUSED_ATTENTION = Finding(
    "workspace-unknown",
    "warning",
    "In inference, torch may run MultiheadAttention as a fused operator that holds all attention scores at "
    "once. The estimate assumes the unfused layer, and may be several times too low.",
    "Measure it with wb.profile, or turn the fused operator off with "
    "torch.backends.mha.set_fastpath_enabled(False).",
)
_CUDNN_RNN = Finding(
    "workspace-unknown",
    "warning",
    "On a GPU, cuDNN runs recurrent layers with buffers whose sizes can't be derived from shapes. The "
    "estimate counts the tensors of the CPU's implementation instead, and may be too low.",
    "Measure it with wb.profile.",
)
_WRAPPED = Finding(
    "wrapped-model",
    "warning",
    "The model is wrapped in DDP or FSDP, and this estimate doesn't count the wrapper's buffers accurately.",
    "Pass the unwrapped model with world_size=, or measure the wrapped one with wb.profile.",
)


@dataclass(frozen=True)
class Estimate:
    nodes: list[dict[str, Any]]
    edges: list[dict[str, Any]]
    histories: dict[str, History]
    """The memory histories, keyed by the label of their row in `totals`."""
    has_backward: bool
    device: torch.device
    gpu: devices.Gpu | None
    """The GPU that `device=` asked for, which this machine need not have."""
    findings: list[Finding]
    optimizer: str | None
    optimizers: list[dict[str, Any]]


def estimate_step(
    step: Step, optimizer: optimizers.OptimizerChoice, world: EstimatedWorld, device: torch.device | None
) -> Estimate:
    choice = optimizers.resolve(optimizer)
    gpu = devices.Gpu.at(device) if device is not None and device.type == "cuda" else None
    findings: list[Finding] = []
    unknown_reads: list[tuple[str, Place]] = []
    noticed: set[tuple[Notice, str]] = set()

    def guessed(is_drawn: bool) -> None:
        findings.append(_value_finding(place := calls.place(), is_drawn))
        if not is_drawn:
            unknown_reads.append((calls.running, place))

    def notify(notice: Notice, detail: str = "") -> None:
        if (notice, detail) not in noticed:
            noticed.add((notice, detail))
            findings.append(devices.finding_for(notice, detail, calls.place()))

    def entering(module: torch.nn.Module, _: Any) -> None:
        _require_plain(module, world)
        # `Calls` doesn't see the tensors that go to a custom autograd function or a recomputed checkpoint.
        replace_weights(module, fakes.substitute_for)
        calls.data_flow.note_buffers(module.buffers(recurse=False))
        if parallel.is_wrapper(module):
            findings.append(_WRAPPED)
        if _may_be_fused(module):
            findings.append(_FUSED_ATTENTION)
        if gpu and isinstance(module, torch.nn.RNNBase):
            findings.append(_CUDNN_RNN)

    if gpu:
        fakes: Fakes = CudaFakes(gpu.device, gpu.capability, guessed, notify)
    else:
        fakes = Fakes(device or _own_device(step), guessed, moves_all=device is not None)
    tracker = (HookEventTracker if world.size > 1 else NodeTracker)(fakes.device_of)
    calls = Calls(tracker, fakes)
    if gpu and (dtype := autocast_regions.dtype_around(notify)):
        autocast = tuple((name, dtype) for name in autocast_regions.DEVICES)
        step.ambient = dataclasses.replace(step.ambient, autocast=autocast)
    for module in step.fn.modules() if isinstance(step.fn, torch.nn.Module) else ():
        _require_plain(module, world)
    with (
        devices.explaining_missing_cuda() if gpu else contextlib.nullcontext(),
        callbacks.all_eager(),
        step.with_substitutes(fakes.substitute_for, fakes.originals),
    ):
        with register_module_forward_pre_hook(entering), fakes.active(), tracker.tracking():
            with fakes.users_code(), calls, _explaining_nan_failures(unknown_reads):
                output, loss = tracker.call(step.first_forward)
            calls.data_flow.add_outputs(output)
            if step.has_backward:
                step.first_backward(output, loss)
            if choice is not None:
                optimizers.take_step(choice, _trained(step, fakes), fakes)
            with unobserved():
                stepped = [optimizers.as_it_ran(o, fakes) for o in dict.fromkeys(tracker.optimizers)]
                history = tracker.history(kinds_of(tracker.locator.roots, stepped), step.seeds.tensors())
        histories, sizes = {"eager": history}, state_sizes(stepped)
        findings += _quantized_state(stepped)
        if isinstance(tracker, HookEventTracker):
            owner = getattr(step.fn, "__self__", None)
            modules = [m for m in (owner, *step.state.outermost_modules()) if isinstance(m, torch.nn.Module)]
            rank = Rank(world, modules, tracker, fakes, history)
            histories = rank.histories()
            findings += rank.findings()
            sharded = state_sizes(optimizer for optimizer, _ in rank.steps.values())
            sizes = [
                {**row, "optimizer": f"{row['optimizer']} ({label})"}
                for label, rows in ((DDP, sizes), (FSDP, sharded))
                for row in rows
            ]
    nodes = calls.rows(has_backward=bool(history.backward))
    for row in calls.rows_with_workspaces():
        if _CUDNN_RNN not in findings:
            message = (
                f"{row['node']} keeps a workspace whose size can't be derived from shapes, so the estimate "
                "is too low."
            )
            findings.append(Finding("workspace-unknown", "warning", message, None, row["file"], row["line"]))
    name = type(tracker.optimizers[-1]).__name__ if choice is not None else None
    if gpu:
        histories = {label: devices.in_whole_blocks(each) for label, each in histories.items()}
        findings.append(gpu.finding())
    elif device is None and tracker.device().type == "cpu" and any(t.is_meta for t in fakes.originals()):
        findings.append(devices.CPU_ASSUMED)
    device = device or tracker.device()
    edges = calls.data_flow.rows
    return Estimate(nodes, edges, histories, bool(history.backward), device, gpu, findings, name, sizes)


def _own_device(step: Step) -> torch.device:
    found = (tensor.device for tensor in step.tensors() if tensor.device.type not in ("cpu", "meta"))
    return next(found, torch.device("cpu"))


def _trained(step: Step, fakes: Fakes) -> list[Any]:
    weights = (w for w in map(fakes.substitute_for, fakes.originals()) if isinstance(w, torch.nn.Parameter))
    if not (trained := [weight for weight in weights if weight.grad is not None]):
        raise OptionError(f"optimizer= needs parameters with gradients, and the step is {step.description}.")
    return trained


def _quantized_state(stepped: list[torch.optim.Optimizer]) -> Iterator[Finding]:
    for optimizer in stepped:
        if any(is_wrapper(local_part(t)) for t in tensors_in(list(optimizer.state.values()))):
            message = (
                f"The temporary memory of {type(optimizer).__name__}'s step is estimated for an uncompiled "
                "step, and leaves out what the tensor subclass of its state allocates. The size of the "
                "state is exact."
            )
            yield Finding("workspace-unknown", "warning", message, "Measure the step with wb.capture.")


def _require_plain(module: torch.nn.Module, world: EstimatedWorld) -> None:
    """Refuses a distributed model that can't be estimated.

    FSDP would keep the fake tensors in its own state, and gather into them from then on.
    """
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    is_harmless = is_ddp or (not parallel.is_machinery(module) and collectives.world() is None)
    if parallel.is_wrapper(module) and (world.size > 1 or not is_harmless):
        plain = "Pass its .module" if is_ddp else "Build it again on the meta device"
        raise OptionError(
            f"An estimate takes a plain model, but {type(module).__name__} is already distributed. {plain}, "
            "with world_size=; or measure it with wb.profile."
        )
    if world.size > 1 and any(map(is_distributed, module.parameters(recurse=False))):
        raise OptionError(
            f"world_size= takes a plain model, but this {type(module).__name__} has DTensor parameters. "
            "Build it again on the meta device, or measure it with wb.profile."
        )


def _value_finding(place: Place, is_drawn: bool) -> Finding:
    if is_drawn:
        message = (
            "This line reads a random number. If the code branches on it, the estimate covers only one "
            "outcome."
        )
        return Finding("value-drawn", "info", message, None, place.file, place.line)
    message = "This line reads a tensor's value, which an estimate can't know, so NaN was used instead."
    fix = "If the code branches on that value, the estimate may follow the wrong branch."
    return Finding("value-unknown", "warning", message, fix, place.file, place.line)


@contextlib.contextmanager
def _explaining_nan_failures(unknown_reads: list[tuple[str, Place]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not unknown_reads or isinstance(error, WorkbenchError):
            raise
        why = (
            "it reads a tensor's value, and the code failed when NaN was used instead "
            f"({describe(error, limit=200)})"
        )
        raise cannot_estimate(*unknown_reads[-1], why) from error


def _may_be_fused(module: torch.nn.Module) -> bool:
    """Whether a real run may use the fused attention operator, which torch skips while calls are observed."""
    return (
        isinstance(module, torch.nn.MultiheadAttention)
        and module.batch_first
        and not module.training
        and not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
        and torch.backends.mha.get_fastpath_enabled()
    )
