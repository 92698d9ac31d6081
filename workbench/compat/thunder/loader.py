"""Importing lightning-thunder on a torch newer than it. Repro scripts carry `load_thunder` as text."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch


def load_thunder() -> ModuleType:
    """Imports Thunder. What it expects of an older torch is there during the import, and no longer."""

    def stand_in(name: str) -> Callable[..., None]:
        def removed(*args: object, **kwargs: object) -> None:
            raise NotImplementedError(f"This torch has no {name}.")

        removed.__name__ = name
        return removed

    names = ("align_as", "align_to", "has_names", "refine_names", "rename")
    stand_ins: list[tuple[type, str, object]] = [
        (torch.Tensor, name, stand_in(name)) for name in names if not hasattr(torch.Tensor, name)
    ]
    if not hasattr(torch.autograd.Function.apply, "__func__"):
        stand_ins.append((torch.autograd.Function, "apply", classmethod(stand_in("apply"))))
    originals = {(owner, name): vars(owner)[name] for owner, name, _ in stand_ins if name in vars(owner)}
    for owner, name, value in stand_ins:
        setattr(owner, name, value)
    try:
        import thunder
        import thunder.dynamo
    finally:
        for owner, name, _ in stand_ins:
            delattr(owner, name)
        for (owner, name), value in originals.items():
            setattr(owner, name, value)
    module: ModuleType = thunder
    return module
