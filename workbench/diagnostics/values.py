"""Describes the values that a frame held when Dynamo compiled it, and gives them readable names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

GRAD_MODE, AUTOCAST = "<grad mode>", "<autocast>"
_SIMPLIFICATIONS = (
    (r"\._local_tensor\b|\.__code__$", ""),
    (r"\._modules\['(\d+)'\]", r"[\1]"),
    (r"\.(?:_modules|_parameters|_buffers|__dict__)\['(\w+)'\]", r".\1"),
    (r"\[list\(dict\.keys\([\w.]+\)\)\[(\d+)\]\]", r"[<key \1>]"),
)
_GLOBALS = ((r"^G\['(?:__import_)?(\w+)'\]", r"\1"), (r"_dot_", "."))


def plain_name(name: str) -> str:
    """Writes a guard's path to a value as the user would, without the dictionaries that modules keep."""
    for pattern, replacement in _SIMPLIFICATIONS:
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class TensorValue:
    """Describes a tensor. For a DTensor, `shape` is the global shape and `local_shape` is this rank's."""

    kind: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    device: str
    requires_grad: bool
    local_shape: tuple[int, ...] | None = None
    placements: str | None = None

    def sizes(self) -> str:
        local = "" if self.local_shape is None else f" {self.placements}, local {list(self.local_shape)}"
        return f"{list(self.shape)}{local}"

    def __str__(self) -> str:
        return f"{self.kind} {self.sizes()}"


@dataclass(frozen=True)
class PythonValue:
    kind: str
    text: str
    is_constant: bool = False
    """Whether it is compared by value, like a number, rather than by identity."""

    def __str__(self) -> str:
        return self.text


Value = TensorValue | PythonValue


@dataclass(frozen=True)
class Naming:
    """Maps Dynamo's names for a frame and its values to the names in the user's code.

    For example, Dynamo sees a decorated ``double(x)`` as ``wrapper``, and `x` as ``args[0]``.
    """

    function: str
    aliases: Mapping[str, str]
    is_wrapper: bool = False

    def __call__(self, name: str) -> str:
        for alias, meant in self.aliases.items():
            if name == alias or name.startswith((f"{alias}.", f"{alias}[")):
                name = meant + name.removeprefix(alias)
                break
        for pattern, replacement in _GLOBALS:
            name = re.sub(pattern, replacement, name)
        return plain_name(name)
