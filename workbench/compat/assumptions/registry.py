"""Defines an assumption and its outcome, and the few functions that checks are written with."""

from __future__ import annotations

import inspect
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from workbench.errors import describe

Check = Callable[[], None]


class Skip(Exception):
    """A check raises this if what it is about is absent here. The message says what is absent."""


class NotAsExpected(Exception):
    """A check raises this if the private API exists, but doesn't behave as the workbench expects."""


@dataclass(frozen=True)
class Assumption:
    name: str
    feature: str
    """What users lose if the assumption is false."""
    check: Check

    def run(self) -> Outcome:
        import torch

        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.enable_grad():
                warnings.simplefilter("ignore")
                self.check()
        except Skip as skip:
            return Outcome(self, "skipped", str(skip))
        except Exception as error:
            reason = str(error) if isinstance(error, NotAsExpected) else describe(error)
            return Outcome(self, "failed", reason)
        return Outcome(self, "passed")


@dataclass(frozen=True)
class Outcome:
    assumption: Assumption
    status: Literal["passed", "failed", "skipped"]
    reason: str | None = None


REGISTERED: list[Assumption] = []


def assumption(feature: str) -> Callable[[Check], Check]:
    """Registers a check under the name of its module and function, as in ``dynamo.guard_texts_parse``."""

    def register(check: Check) -> Check:
        REGISTERED.append(
            Assumption(f"{check.__module__.rpartition('.')[2]}.{check.__name__}", feature, check)
        )
        return check

    return register


def find(path: str) -> Any:
    """Imports and returns the object at a dotted path, such as ``torch._dynamo.eval_frame.skip_code``."""
    return pkgutil.resolve_name(path)


def expect(condition: object, otherwise: str) -> None:
    """Works like ``assert``, which ``python -O`` would remove."""
    if not condition:
        raise NotAsExpected(otherwise)


def expect_equal(what: str, actual: object, expected: object) -> None:
    expect(actual == expected, f"{what}: expected {expected!r}, got {actual!r}")


def expect_attributes(owner: object, *names: str) -> None:
    missing = [name for name in names if not hasattr(owner, name)]
    owner_name = getattr(owner, "__name__", type(owner).__name__)
    expect(not missing, f"{owner_name} has no {', '.join(missing)}")


def expect_parameters(function: Callable[..., Any], *names: str) -> None:
    """Expects the function's parameters to start with these names, in this order."""
    actual = tuple(inspect.signature(function).parameters)[: len(names)]
    expect_equal(f"the first parameters of {function.__name__}", actual, names)


def expect_accepts(function: Callable[..., Any], *args: object, **kwargs: object) -> None:
    """Expects the arguments to fit the function's signature. The function isn't called."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise NotAsExpected(f"the signature of {function.__name__} has changed: {error}") from None
