"""Checks each assumption that `compat` makes about private API, so that a new torch fails here, by name.

`workbench doctor` and ``tests/compat`` run the same checks. To add one, write a function in the module for
that part of torch:

>>> @assumption("memory timelines")
... def sequence_numbers_grow() -> None:
...     next_number = find("torch._C._autograd._get_sequence_nr")
...     before = next_number()
...     torch.ones(1, requires_grad=True).sin()
...     expect(next_number() > before, "a new autograd node didn't raise the sequence number")

A check calls torch directly, not through the rest of `compat`. It looks up private names with `find` when it
runs, so a missing name fails only the checks that use it. It needs no GPU, C++ compiler or real process
group, and it restores whatever it changes.
"""

from __future__ import annotations

import importlib

from workbench.compat.assumptions.registry import REGISTERED, Assumption, Outcome

__all__ = ["Assumption", "Outcome", "load"]

_MODULES = (
    "patch_targets",
    "dynamo",
    "fx",
    "traced_calls",
    "inductor",
    "bisector",
    "runtime",
    "cuda_graphs",
    "breakdown",
    "fake_cuda",
    "watching",
    "variants",
    "cures",
    "distributed",
    "thunder",
    "pytest_benchmark",
)


def load() -> list[Assumption]:
    """Returns every assumption. This imports torch, but none of its private modules."""
    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}")
    return list(REGISTERED)
