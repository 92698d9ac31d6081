"""Finds out what the search needs to know about a step, to choose the candidates that apply to it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime import profiling
from workbench.dynamo.step import Step
from workbench.measure import precision
from workbench.measure.correctness.digests import strided_sample
from workbench.measure.correctness.results import Key, each_result
from workbench.measure.workload import Runner
from workbench.session import environment
from workbench.state.objects import leaves
from workbench.tuning.model_access import Blocks, find_blocks, find_model, unwrapped

_ATTENTION = {
    "cpu": ("FLASH_ATTENTION", "MATH"),
    "cuda": ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"),
}
_MOST_INPUTS = 6


@dataclass(frozen=True)
class StepFacts:
    name: str
    description: str
    inputs: str
    machine: dict[str, Any]
    device_type: str
    is_training: bool
    drops_autograd: bool
    """Whether it was called with autograd on, but has no backward pass. It is then measured without."""
    unwrapped: str | None
    """For a compiled callable, the expression that gets the plain one from ``fn``."""
    model: str | None
    """The expression that gets the model from ``fn``."""
    blocks: Blocks | None
    has_convolutions: bool
    other_attention: tuple[str, ...]
    """The attention kernels that it doesn't use now."""
    lower_precisions: tuple[str, ...]
    resident_bytes: int
    """What the weights, the optimizer's state and the inputs take."""
    fingerprint: dict[str, float]
    lost_changes: tuple[str, ...] = ()
    surroundings: str = ""
    """The grad mode and autocast around the call, as the end of a sentence."""


def facts_of(
    step: Step, eager: Runner, args: Sequence[Any], kwargs: Mapping[str, Any], *, drops_autograd: bool
) -> StepFacts:
    device, (unwrapping, plain) = step.state.mutations.device(), unwrapped(step.fn)
    access, model = find_model(plain) or (None, None)
    operators = " ".join(_operators(eager))
    kernels = _ATTENTION.get(device.type, ()) if "scaled_dot_product" in operators else ()
    is_training = step.has_backward or step.runs_own_backward
    return StepFacts(
        step.name,
        step.description,
        _inputs(args, kwargs),
        environment.describe_machine(device),
        device.type,
        is_training,
        drops_autograd,
        unwrapping,
        access,
        find_blocks(model) if model is not None else None,
        model is not None and any(p.ndim == 4 and p.is_contiguous() for p in model.parameters()),
        tuple(kernel for kernel in kernels if not _is_in_use(kernel, operators)),
        () if precision.lowest_chosen(step) not in (None, "TF32") else _lower_precisions(step, is_training),
        step.state.mutations.resident_bytes(),
        _fingerprint(eager),
        tuple(step.lost_changes()),
        "".join(f", under {each}" for each in step.ambient.as_code() if "enable_grad" not in each),
    )


def is_same_step(a: StepFacts, b: StepFacts) -> bool:
    """Whether a copy of a step in another process computes what the step does here."""
    return (a.description, a.fingerprint.keys()) == (b.description, b.fingerprint.keys()) and all(
        math.isclose(value, b.fingerprint[name], rel_tol=1e-3) for name, value in a.fingerprint.items()
    )


def _fingerprint(eager: Runner) -> dict[str, float]:
    """The norm of each output, of all gradients, and of all changed tensors."""
    squares: dict[str, float] = {}

    def add(key: Key, tensor: Tensor) -> None:
        name = key.name if key.is_output else f"is a gradient: {key.is_gradient}"
        sample = strided_sample(tensor.reshape(-1)).double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30)
        squares[name] = squares.get(name, 0) + float(sample.square().sum())

    each_result(eager, add, seed=0)
    return {name: math.sqrt(value) for name, value in squares.items()}


def _operators(eager: Runner) -> set[str]:
    """This records only the host, so it doesn't slow a GPU's later launches."""
    if profiling.profiler_is_busy():
        return set()
    with profiling.profiling() as profiler:
        eager()
    assert profiler.kineto_results is not None
    return {event.name() for event in profiler.kineto_results.events()}


def _is_in_use(kernel: str, operators: str) -> bool:
    word = kernel.partition("_")[0].lower()
    return f"scaled_dot_product_{word}" in operators or f"scaled_dot_product_attention_{word}" in operators


def _lower_precisions(step: Step, is_training: bool) -> tuple[str, ...]:
    """Training in float16 needs a gradient scaler, which a recipe can't add."""
    device = step.state.mutations.device()
    if torch.float32 not in step.state.mutations.dtypes:
        return ()
    if device.type != "cuda":
        return ("bfloat16",)
    is_recent = torch.cuda.get_device_capability(device) >= (8, 0)
    usable = {
        "bfloat16": is_recent,
        "float16": not is_training,
        "TF32": is_recent and not step.ambient.uses_tf32(with_cudnn=False),
    }
    return tuple(name for name, is_usable in usable.items() if is_usable)


def _inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    values = (value for _, value in leaves([args, kwargs], "", into_objects=False))
    tensors = [
        f"{str(v.dtype).removeprefix('torch.')}{list(v.shape)}" for v in values if isinstance(v, Tensor)
    ]
    more = f" and {len(tensors) - _MOST_INPUTS} more" if tensors[_MOST_INPUTS:] else ""
    return ", ".join(tensors[:_MOST_INPUTS]) + more or "no tensors"
