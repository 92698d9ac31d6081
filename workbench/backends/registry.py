"""From the user's `backends` option to backends by label."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from workbench.backends import torch_backends
from workbench.backends.backend import Backend
from workbench.errors import OptionError, unknown_name
from workbench.options import BackendChoice

# A family is a module with `names()` and `create(name)`.
_FAMILIES = (torch_backends,)


def resolve(choice: BackendChoice) -> dict[str, Backend]:
    """The chosen backends in order, baseline first. Refuses a wrong choice without compiling anything."""
    if isinstance(choice, str):
        choice = [name.strip() for name in choice.split(",") if name.strip()]
    if not isinstance(choice, Iterable):
        raise OptionError(f"backends must be names, or a dict from label to backend, not {choice!r}.")
    pairs = list(choice.items()) if isinstance(choice, Mapping) else [(name, name) for name in choice]
    for label, _ in pairs:
        if not isinstance(label, str) or not label.strip():
            raise OptionError(
                f"A backend needs a name or label, and {label!r} is none. Use {{'mine': backend}}."
            )
    for label, count in Counter(label for label, _ in pairs).items():
        if count > 1:
            raise OptionError(
                f"The backend {label!r} is listed twice. "
                f"To compare it with itself, use labels: {{'a': {label!r}, 'b': {label!r}}}."
            )
    return {label: _backend(label, value) for label, value in pairs}


def _backend(label: str, value: object) -> Backend:
    if value is None:
        return Backend(None)
    if callable(value):
        return Backend(value if _takes_example_inputs(value) else lambda module, inputs: value(module))
    if not isinstance(value, str):
        raise OptionError(f"The backend {label!r} must be a name, None or a function, not {value!r}.")
    for family in _FAMILIES:
        if value in family.names():
            backend: Backend = family.create(value)
            return backend
    raise unknown_name("backend", value, (name for family in _FAMILIES for name in family.names()))


def _takes_example_inputs(compiler: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(compiler).parameters.values()
    except ValueError:
        return False
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return sum(parameter.default is parameter.empty for parameter in positional) == 2
