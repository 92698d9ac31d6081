"""Reads and patches the settings of Inductor, Dynamo and functorch as one set, under their full names."""

from __future__ import annotations

import contextlib
import importlib
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.errors import OptionError, unknown_name

Config = Mapping[str, Any]
"""Maps names such as ``inductor.freezing`` to values."""

_OWNERS = ("inductor", "dynamo", "functorch")
_PREFIX = re.compile(rf"(?:torch\.)?_?({'|'.join(_OWNERS)})(?:\.config)?\.(.+)")


def _module(owner: str) -> Any:
    return importlib.import_module(f"torch._{owner}.config")


def _names() -> list[str]:
    return [f"{owner}.{key}" for owner in _OWNERS for key in _module(owner)._config]


def full_name(name: str) -> str:
    """Turns ``freezing`` or ``torch._inductor.config.freezing`` into ``inductor.freezing``."""
    prefixed = _PREFIX.fullmatch(name)
    wanted = [f"{prefixed[1]}.{prefixed[2]}"] if prefixed else [f"{owner}.{name}" for owner in _OWNERS]
    known = _names()
    found = [each for each in wanted if each in known]
    if len(found) > 1:
        raise OptionError(
            f"Several compilers have a setting {name!r}. Write {' or '.join(map(repr, found))}."
        )
    if not found:
        raise unknown_name("compiler setting", name, known if prefixed else map(short_name, known))
    return found[0]


def short_name(name: str) -> str:
    return name.partition(".")[2]


def current() -> dict[str, Any]:
    """Containers are copied, since code may change them in place."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Reading a deprecated setting warns.
        values = {name: getattr(_module(name.partition(".")[0]), short_name(name)) for name in _names()}
    return {name: v.copy() if isinstance(v, dict | list | set) else v for name, v in values.items()}


def set_by_the_user() -> dict[str, Any]:
    """The settings that don't have their default value."""
    entries = {f"{owner}.{key}": entry for owner in _OWNERS for key, entry in _module(owner)._config.items()}
    own = {name: value for name, value in current().items() if entries[name].alias is None}
    return differences(own, {name: entry.default for name, entry in entries.items()})


@contextlib.contextmanager
def patched(config: Config) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner in _OWNERS:
            if own := {short_name(name): v for name, v in config.items() if name.startswith(f"{owner}.")}:
                stack.enter_context(_module(owner).patch(own))
        yield


def assign(config: Config) -> None:
    for name, value in config.items():
        setattr(_module(name.partition(".")[0]), short_name(name), value)


def differences(config: Config, other: Config) -> dict[str, Any]:
    """The entries of `config` that have another value in `other`."""
    return {
        name: value for name, value in config.items() if value is not other[name] and value != other[name]
    }


@contextlib.contextmanager
def changes_undone(changes: dict[str, Any]) -> Iterator[None]:
    """Puts back the settings that the code inside changes, and adds their new values to `changes`."""
    before = current()
    try:
        yield
    finally:
        changes.update(changed := differences(current(), before))
        assign({name: before[name] for name in changed})
