"""Registers one assumption for each entry of `patches.TARGETS`: the attribute exists and can be replaced."""

from __future__ import annotations

import functools
import importlib

import torch

from workbench.compat import patches
from workbench.compat.assumptions.registry import REGISTERED, Assumption, Skip, expect


def _check(target: patches.Target) -> None:
    if "distributed" in target.module and not torch.distributed.is_available():
        raise Skip("this torch was built without torch.distributed")
    # `target.owner` is cached, so it could hide a module or class that has gone since.
    owner = functools.reduce(getattr, target.path.split(".")[:-1], importlib.import_module(target.module))
    if target.is_optional and not hasattr(owner, target.name):
        raise Skip(f"this torch has no {target}, and needs no patch there")
    expect(hasattr(owner, target.name), f"{target} doesn't exist")
    is_own = target.name in vars(owner)
    expect(is_own or target.is_inherited, f"{target} is inherited or computed, so it can't be patched there")
    expect(not (is_own and target.is_inherited), f"{target} is no longer inherited")


REGISTERED.extend(
    Assumption(f"patches.{target}", target.feature, functools.partial(_check, target))
    for target in patches.TARGETS
)
