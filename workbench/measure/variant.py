"""A variant is one way to run some work. A comparison times several variants against the first."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from workbench.backends.backend import Backend
from workbench.measure.workload import Context, Workload


@dataclass(frozen=True)
class CheckRule:
    """How close to eager's a variant's results must be. A tolerance of None is chosen by dtype."""

    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Variant:
    """For example, a step under Inductor and bfloat16 autocast, checked with a wider tolerance:

    >>> Variant("bf16", step, inductor, lambda: torch.autocast("cpu"), CheckRule(rtol=0.05))
    """

    label: str
    workload: Workload
    """The callable with its inputs. Variants that share one must hold the same object."""
    backend: Backend
    context: Context | None = None
    """Is in force while the variant compiles and runs. Its autocast doesn't reach the backward pass."""
    check: CheckRule | None = CheckRule()
    """With None, the results aren't checked."""


def backend_variants(workload: Workload, backends: Mapping[str, Backend], check: CheckRule) -> list[Variant]:
    """The simplest variants: each backend on one shared workload."""
    return [Variant(label, workload, backend, check=check) for label, backend in backends.items()]
