"""Checks the callable and the arguments that a user passes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from workbench.errors import OptionError


def checked_arguments(fn: object, args: object, kwargs: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if not callable(fn):
        raise OptionError(
            f"Expected a module or function, not {type(fn).__name__}. Pass model, not model(x)."
        )
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise OptionError(f"args must be a tuple, not {type(args).__name__}. For one argument, write (x,).")
    if not isinstance(kwargs, Mapping | None):
        raise OptionError(
            f"kwargs must be a dict, not {type(kwargs).__name__}. Put all arguments in one tuple."
        )
    return args, kwargs or {}
