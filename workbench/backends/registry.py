"""Resolves the user's `backends` option to a `Backend` for each label."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from workbench.backends import cuda_graphs, thunder_backends, torch_backends
from workbench.backends.backend import Backend, Script
from workbench.backends.variant_settings import VariantSettings, VariantSpec
from workbench.compat.dynamo import cache_entries, tracing
from workbench.compat.inductor import bisector, compilers
from workbench.errors import OptionError, unknown_name
from workbench.options import BackendChoice

# A family is a module with `names()` and `create(name)`.
_FAMILIES = (torch_backends, thunder_backends)


def names() -> list[str]:
    return [name for family in _FAMILIES for name in family.names()]


def resolve(choice: BackendChoice, *, post_graph: bool = False) -> dict[str, Backend]:
    """Gives the chosen backends in order, baseline first. A bad choice raises before any compile."""
    if isinstance(choice, str):
        choice = [name.strip() for name in choice.split(",") if name.strip()]
    if not isinstance(choice, Iterable):
        raise OptionError(f"backends must be names, or a dict from label to backend, not {choice!r}.")
    pairs = list(choice.items()) if isinstance(choice, Mapping) else [(name, name) for name in choice]
    for label, _ in pairs:
        if not isinstance(label, str) or not label.strip():
            raise OptionError(f"A backend needs a name or label, not {label!r}. Use {{'mine': backend}}.")
    for label, count in Counter(label for label, _ in pairs).items():
        if count > 1:
            raise OptionError(
                f"The backend {label!r} is listed twice. "
                f"To compare it with itself, use labels: {{'a': {label!r}, 'b': {label!r}}}."
            )
    backends = {label: _backend(label, value) for label, value in pairs}
    for label, backend in list(backends.items()) if post_graph else ():
        backends.setdefault(label + cuda_graphs.SUFFIX, cuda_graphs.graphed(backend))
    return backends


def of_variant(label: str, variant: VariantSpec) -> Backend:
    """Without a backend of its own, the variant runs as it is written."""
    if variant.backend is None and variant.settings.dynamic is None:
        return Backend(tracing.as_written, settings=variant.settings)
    return _with_settings(_backend(label, variant.backend or "inductor"), variant.settings)


def of_users_compile(compiler: tracing.Compiler) -> Backend:
    """Takes the backend that the user's own ``torch.compile`` has made of its arguments."""
    if (name := cache_entries.registered_name_of(compiler)) and compilers.is_torchs_own(name):
        return Backend(compiler, script=Script(repr(name)))
    if bisector.is_inductor(compiler):
        return Backend(
            compiler, script=Script(f"'inductor', options={bisector.inductor_options(compiler)!r}")
        )
    function: Any = cache_entries.function_of(compiler)
    return Backend(compiler, script=_from_function(function).script)


def as_written(users: Sequence[tracing.Compiler], settings: VariantSettings) -> Backend:
    """The backend for a function that calls callables which are compiled with the backends `users`."""
    if not users:
        return _with_settings(_backend("", "inductor" if settings.config else "eager"), settings)
    has_inductor = "inductor" in map(cache_entries.name_of_backend, users)
    return Backend(
        tracing.as_written,
        _backend("", "inductor").start if has_inductor else None,
        cuda_graphs=any(map(compilers.uses_cuda_graphs, users)) or _asks_for_cuda_graphs(settings),
        settings=settings,
    )


def _with_settings(backend: Backend, settings: VariantSettings) -> Backend:
    """It loses its name and its script, which stand for the backend without settings."""
    if not settings:
        return backend
    has_graphs = backend.cuda_graphs or (backend.name == "inductor" and _asks_for_cuda_graphs(settings))
    return dataclasses.replace(backend, name=None, script=None, settings=settings, cuda_graphs=has_graphs)


def _asks_for_cuda_graphs(settings: VariantSettings) -> bool:
    return bool(settings.config.get("inductor.triton.cudagraphs"))


def _backend(label: str, value: object) -> Backend:
    if isinstance(value, VariantSpec):
        if value.fn is not None:
            raise OptionError(
                f"The variant {label!r} has a function of its own, so it can't be a backend. To compare "
                "functions, use wb.benchmark."
            )
        chosen = value.backend or ("inductor" if value.needs_a_compiler else "eager")
        return _with_settings(_backend(label, chosen), value.settings)
    if callable(value):
        return thunder_backends.from_users_jit(value) or _from_function(value)
    name = "eager" if value is None else value
    if not isinstance(name, str):
        raise OptionError(f"The backend {label!r} must be a name, None or a function, not {value!r}.")
    if name.endswith(cuda_graphs.SUFFIX):
        return cuda_graphs.graphed(_backend(label, name.removesuffix(cuda_graphs.SUFFIX)))
    for family in _FAMILIES:
        # Listing Dynamo's backends imports them all, which would add to the memory of a watched job.
        if name in ("eager", "inductor") or name in family.names():
            backend: Backend = family.create(name)
            return dataclasses.replace(backend, name=name)
    raise unknown_name("backend", name, names())


def _from_function(function: Callable[..., Any]) -> Backend:
    takes_inputs = takes_example_inputs(function)
    home, name = getattr(function, "__module__", "__main__"), getattr(function, "__name__", "")
    script = None
    if home != "__main__" and getattr(sys.modules.get(home), name, None) is function:
        script = Script(
            name if takes_inputs else f"lambda gm, inputs: {name}(gm)", f"from {home} import {name}\n"
        )
    if takes_inputs:
        return Backend(function, script=script)
    return Backend(lambda module, inputs: compilers.call_outside_dynamo(function, module), script=script)


def takes_example_inputs(compiler: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(compiler).parameters.values()
    except ValueError:
        return False
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return sum(parameter.default is parameter.empty for parameter in positional) == 2
