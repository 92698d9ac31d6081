"""A variant is one way to run some work. A comparison times several variants against the first."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from workbench.backends.backend import Backend
from workbench.measure import precision
from workbench.measure.workload import Context, Workload

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class CheckRule:
    """How close to eager's a variant's results must be. A tolerance of None is chosen by dtype."""

    rtol: float | None = None
    atol: float | None = None
    against: str = "eager"
    """What messages call the reference."""
    precision: str | None = None
    """The lower precision that the variant has chosen, if any. It is then checked at that precision."""
    allows_casts: bool = False
    """Whether a result may have another floating-point dtype than the reference's."""


@dataclass(frozen=True)
class Variant:
    """For example, a step under Inductor and bfloat16 autocast, checked at that precision:

    >>> Variant("bf16", step, inductor, lambda: torch.autocast("cpu"), CheckRule(precision="bfloat16"))
    """

    label: str
    workload: Workload
    """The callable with its inputs. Variants that share one must hold the same object."""
    backend: Backend
    context: Context | None = None
    """Is in force while the variant compiles and runs. Its autocast doesn't reach the backward pass."""
    check: CheckRule | None = CheckRule()
    """With None, the results aren't checked."""
    hopeless_us: float = math.inf
    """If its first warm call takes longer, it is dropped at once."""


def backend_variants(workload: Workload, backends: Mapping[str, Backend], check: CheckRule) -> list[Variant]:
    """The simplest variants: each backend on one shared workload."""
    return [_on_shared(workload, label, backend, check) for label, backend in backends.items()]


def _on_shared(workload: Workload, label: str, backend: Backend, check: CheckRule) -> Variant:
    if not (settings := backend.settings):
        return Variant(label, workload, backend, check=check)
    if settings.autocast is not None:
        lower = precision.name_of(
            settings.autocast_dtype(torch.accelerator.current_accelerator(True) or _CPU)
        )
        check = dataclasses.replace(check, precision=lower, allows_casts=True)
    return Variant(label, workload, backend, settings.applied, check)
