"""Carries what ``mark_dynamic``, ``mark_static`` and the like have noted on a tensor over to its copy."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

_PREFIXES = ("_dynamo_", "_has_dynamo_", "_specialize_on")


def of(tensor: Tensor) -> dict[str, Any]:
    marks = {name: mark for name, mark in vars(tensor).items() if name.startswith(_PREFIXES)}
    marks.pop("_dynamo_static_input_type", None)  # It promises an address, which a copy doesn't have.
    return {name: copy.copy(mark) for name, mark in marks.items()}


def put_on(tensor: Tensor, marks: dict[str, Any]) -> None:
    vars(tensor).update({name: copy.copy(mark) for name, mark in marks.items()})
