"""Reads and overrides the settings of Dynamo that decide where graphs break, and when they recompile."""

from __future__ import annotations

import contextlib
import contextvars
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from workbench.compat.dynamo import tracing
from workbench.diagnostics.cures.settings import DYNAMIC, Settings
from workbench.diagnostics.frame_trace import FrameTrace

NAMES = (
    "capture_scalar_outputs",
    "capture_dynamic_output_shape_ops",
    "allow_rnn",
    "allow_unspec_int_on_nn_module",
    "force_parameter_static_shapes",
    "force_nn_module_property_static_shapes",
    "recompile_limit",
    "accumulated_recompile_limit",
    "reorderable_logging_functions",
    "ignore_logger_methods",
)
AS_DYNAMIC = {"assume_static_by_default": False, "automatic_dynamic_shapes": True}
"""What is in force inside a callable that was compiled with ``dynamic=True``."""
_on_trial: contextvars.ContextVar[Settings] = contextvars.ContextVar("on_trial", default=())


def current() -> dict[str, Any]:
    values = {name: getattr(torch._dynamo.config, name) for name in NAMES}
    return {name: set(value) if isinstance(value, set) else value for name, value in values.items()}


def described() -> dict[str, Any]:
    """Like `current`, but as plain data, which has each function's name in its place."""
    return {
        name: {getattr(each, "__name__", "") for each in value} if isinstance(value, set) else value
        for name, value in current().items()
    }


def applied(values: Mapping[str, Any]) -> contextlib.AbstractContextManager[object]:
    return torch._dynamo.config.patch(dict(values))  # type: ignore[no-any-return]


@contextlib.contextmanager
def on_trial(settings: Settings) -> Iterator[None]:
    """Makes every route trace with these settings.

    They can't simply be set, because a compiled callable sets some of them itself when it is called.
    """
    token = _on_trial.set(settings)
    try:
        yield
    finally:
        _on_trial.reset(token)


def overriding(trace: FrameTrace) -> contextlib.AbstractContextManager[object]:
    """Encloses Dynamo's work on a frame. A library's own ``torch.compile`` keeps its `dynamic`."""
    values: dict[str, Any] = {}
    for setting in _on_trial.get():
        if setting == DYNAMIC:
            is_librarys = trace.is_users and tracing.compiling_library(trace.code)
            values.update({} if is_librarys else AS_DYNAMIC)
        elif isinstance(setting.value, str):
            earlier = values.get(setting.name, getattr(torch._dynamo.config, setting.name))
            name = setting.value if "." in setting.value else f"builtins.{setting.value}"
            values[setting.name] = {*earlier, pkgutil.resolve_name(name)}
        else:
            values[setting.name] = setting.value
    return applied(values)
