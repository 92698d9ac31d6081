"""Turns the user's `variants` into a function and a backend for each label."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.backends import registry
from workbench.backends.backend import Backend
from workbench.backends.variant_settings import VariantSpec
from workbench.errors import OptionError
from workbench.measure.variant_steps import require_a_module


@dataclass(frozen=True)
class Entry:
    fn: Callable[..., Any]
    backend: Backend
    description: str


def entries_of(variants: object) -> dict[str, Entry]:
    """A variant without a function takes that of the first variant which has one."""
    if not isinstance(variants, Mapping) or not variants:
        raise OptionError(
            "variants must be a dict from labels to functions, such as {'before': f, 'after': g}, not "
            f"{'an empty one' if isinstance(variants, Mapping) else type(variants).__name__}."
        )
    specs = {label: _spec(label, value) for label, value in variants.items()}
    shared = next((spec.fn for spec in specs.values() if spec.fn is not None), None)
    if shared is None:
        raise OptionError("No variant has a function to run. Give the first one: wb.variant(model, ...).")
    entries = {}
    for label, spec in specs.items():
        fn = shared if spec.fn is None else spec.fn
        require_a_module(label, fn, spec.settings)
        entries[label] = Entry(fn, registry.of_variant(label, spec), spec.describe())
    return entries


def _spec(label: object, value: object) -> VariantSpec:
    if not isinstance(label, str) or not label.strip():
        raise OptionError(f"A variant's label must be a non-empty string, not {label!r}.")
    if isinstance(value, VariantSpec):
        return value
    if callable(value):
        return VariantSpec(value)
    hint = f"Write wb.variant(backend={value!r})." if isinstance(value, str) else "Pass model, not model(x)."
    raise OptionError(
        f"The variant {label!r} must be a module, a function or a wb.variant, not "
        f"{type(value).__name__}. {hint}"
    )
