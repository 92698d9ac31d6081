"""Notices the first loss of a job that is NaN or infinite."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import has_strided_data
from workbench.diagnostics import source_lines
from workbench.state.finite import are_finite
from workbench.watch.models import weights_of


class BadLoss(NamedTuple):
    step: int
    value: float
    line: source_lines.SourceLine | None
    """The line that started its backward pass."""
    has_bad_weights: bool
    """Whether a parameter wasn't finite by then."""


def bad_value(roots: Iterable[Any]) -> float | None:
    """Reading a loss on an accelerator would make the job wait for it, so only those on the CPU count."""
    for root in roots:
        if type(root) is Tensor and root.is_cpu and has_strided_data(root) and root.numel() == 1:
            value: Any = root.tolist()  # Unlike `item`, this is no operator that a dispatch mode sees.
            while isinstance(value, list):
                (value,) = value
            if isinstance(value, float) and not math.isfinite(value):
                return value
    return None


def bad_loss(value: float, step: int, modules: Iterable[torch.nn.Module]) -> BadLoss:
    line = source_lines.innermost_own(source_lines.current_stack())
    weights = (weight for weight in weights_of(list(modules)) if weight.requires_grad)
    return BadLoss(step, value, line, not are_finite(weights))
