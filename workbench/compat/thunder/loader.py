"""Imports lightning-thunder on a newer torch. The source of `load_thunder` is copied into repro scripts."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch


def load_thunder() -> ModuleType:
    """Imports Thunder. The attributes that it expects from an older torch exist only during the import."""

    def stub(name: str) -> Callable[..., None]:
        def removed(*args: object, **kwargs: object) -> None:
            raise NotImplementedError(f"This torch has no {name}.")

        removed.__name__ = name
        return removed

    names = ("align_as", "align_to", "has_names", "refine_names", "rename")
    stubs: list[tuple[type, str, object]] = [
        (torch.Tensor, name, stub(name)) for name in names if not hasattr(torch.Tensor, name)
    ]
    if not hasattr(torch.autograd.Function.apply, "__func__"):
        stubs.append((torch.autograd.Function, "apply", classmethod(stub("apply"))))
    originals = {(owner, name): vars(owner)[name] for owner, name, _ in stubs if name in vars(owner)}
    for owner, name, value in stubs:
        setattr(owner, name, value)
    try:
        import thunder
        import thunder.dynamo
    finally:
        for owner, name, _ in stubs:
            delattr(owner, name)
        for (owner, name), value in originals.items():
            setattr(owner, name, value)
    module: ModuleType = thunder
    return module
