"""Defines what `wb.variant` returns: a function, a backend, and the settings under which they run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.compat import compiler_config
from workbench.errors import OptionError

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}


@dataclass(frozen=True, eq=False)
class VariantSettings:
    autocast: torch.dtype | bool | None = None
    """True is the device's usual dtype, and False turns off an autocast that is in force."""
    config: compiler_config.Config = field(default_factory=dict)
    dynamic: bool | None = None
    prepare: Callable[[Any], Any] | None = None
    wrap: Callable[[Any], Any] | None = None
    """Maps the callable itself to the one to run, as a recipe of `tune` does."""

    @classmethod
    def checked(cls, autocast: Any, config: Any, dynamic: Any, prepare: Any) -> VariantSettings:
        if isinstance(autocast, str):
            autocast = _DTYPES.get(autocast.removeprefix("torch."), autocast)
        if not (isinstance(autocast, bool | None) or autocast in (torch.bfloat16, torch.float16)):
            raise OptionError(
                f"autocast must be torch.bfloat16, torch.float16, True or False, not {autocast!r}."
            )
        if not isinstance(config, Mapping | None):
            raise OptionError(f"config must be a dict such as {{'freezing': True}}, not {config!r}.")
        if not isinstance(dynamic, bool | None):
            raise OptionError(f"dynamic must be True, False or None, not {dynamic!r}.")
        if prepare is not None and not callable(prepare):
            raise OptionError(f"prepare must be a function that takes a copy of the module, not {prepare!r}.")
        named = {compiler_config.full_name(name): value for name, value in _flattened(config or {})}
        if named.get("inductor.freezing_discard_parameters") and prepare is None:
            raise OptionError(
                "freezing_discard_parameters destroys the module. Add prepare=lambda copy: copy, so that it "
                "gets a copy."
            )
        return cls(autocast, named, dynamic, prepare)

    def __bool__(self) -> bool:
        return bool(self.config) or self.needs_own_step

    @property
    def needs_own_step(self) -> bool:
        """Whether even an eager run differs, or Dynamo has to be given the function anew."""
        return any(value is not None for value in (self.autocast, self.dynamic, self.prepare, self.wrap))

    def why_not_on_subgraphs(self) -> str | None:
        """Subgraphs come from one trace of the plain model, and have their weights as inputs."""
        traced = [name for name in self.config if name.startswith(("dynamo.", "inductor.freezing"))]
        names = [name for name in ("prepare", "dynamic") if getattr(self, name) is not None]
        if not (first := next(iter([*names, *map(compiler_config.short_name, traced)]), None)):
            return None
        return f"{first} applies only to the whole step, which wb.profile and wb.benchmark measure"

    def autocast_dtype(self, device: torch.device) -> torch.dtype | None:
        if isinstance(self.autocast, torch.dtype):
            return self.autocast
        return torch.get_autocast_dtype(device.type) if self.autocast else None

    @contextlib.contextmanager
    def autocasting(self) -> Iterator[None]:
        """Where the work happens is known only after it has run, so this covers every device."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        kinds = ["cpu", *([accelerator.type] if accelerator else [])]
        with contextlib.ExitStack() as stack:
            for kind in kinds if self.autocast is not None else ():
                dtype = self.autocast_dtype(torch.device(kind))
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with compiler_config.patched(self.config), self.autocasting():
            yield

    def words(self) -> Iterator[str]:
        if self.autocast is not None:
            dtype = str(self.autocast).removeprefix("torch.")
            yield {"True": "autocast", "False": "no autocast"}.get(dtype, f"{dtype} autocast")
        yield from (f"{compiler_config.short_name(name)}={value!r}" for name, value in self.config.items())
        if self.dynamic is not None:
            yield f"dynamic={self.dynamic}"
        if self.prepare is not None:
            name = getattr(self.prepare, "__name__", "<lambda>")
            yield "a prepared copy" if name == "<lambda>" else f"a copy prepared by {name}"


NO_SETTINGS = VariantSettings()


@dataclass(frozen=True, eq=False)
class VariantSpec:
    fn: Callable[..., Any] | None = None
    backend: str | Callable[..., Any] | None = None
    settings: VariantSettings = NO_SETTINGS

    @property
    def needs_a_compiler(self) -> bool:
        """Whether it has settings that would do nothing in eager mode."""
        return bool(self.settings.config) or self.settings.dynamic is not None

    def describe(self) -> str:
        backend = getattr(self.backend, "__name__", self.backend)
        return ", ".join([*([] if backend is None else [str(backend)]), *self.settings.words()])

    def __repr__(self) -> str:
        return f"<variant: {self.describe() or 'as it is written'}>"


def _flattened(config: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Also takes the form ``{"inductor": {"freezing": True}}``."""
    for name, value in config.items():
        if name in ("inductor", "dynamo", "functorch") and isinstance(value, Mapping):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield str(name), value
