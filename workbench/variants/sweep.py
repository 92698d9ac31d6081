"""The points at which a benchmark measures, and the arguments at each. Without a sweep there is one."""

from __future__ import annotations

import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from workbench.errors import OptionError
from workbench.options import is_number
from workbench.record import schema

Point = Mapping[str, Any]


@dataclass(frozen=True)
class Sweep:
    values: Mapping[str, list[Any]]
    args: Any
    kwargs: Any
    items_per_step: float | Callable[..., float] | None

    @classmethod
    def of(cls, sweep: object, args: Any, kwargs: Any, items_per_step: Any) -> Sweep:
        if sweep is None:
            if callable(args):
                raise OptionError(
                    "args may be a function only beside a sweep, as in sweep={'batch': [1, 8]}."
                )
            return cls({}, args, kwargs, items_per_step)
        if not isinstance(sweep, Mapping) or not sweep:
            raise OptionError(f"sweep must be a dict such as {{'batch': [1, 8, 64]}}, not {sweep!r}.")
        values = {name: _values(name, each) for name, each in sweep.items()}
        if not (callable(args) or callable(kwargs)):
            names = ", ".join(values)
            raise OptionError(f"With a sweep, args must be a function: lambda {names}: (the arguments).")
        for name, function in {"args": args, "kwargs": kwargs, "items_per_step": items_per_step}.items():
            try:
                if callable(function):
                    inspect.signature(function).bind(**values)
            except TypeError as error:
                raise OptionError(f"{name} must take the keywords {', '.join(values)}: {error}.") from None
        return cls(values, args, kwargs, items_per_step)

    def points(self) -> list[Point]:
        return [
            dict(zip(self.values, each, strict=True)) for each in itertools.product(*self.values.values())
        ]

    def arguments(self, point: Point) -> tuple[Any, Any]:
        args, kwargs = (each(**point) if callable(each) else each for each in (self.args, self.kwargs))
        return args, kwargs

    def shown(self, point: Point) -> dict[str, int | float | str]:
        """A column holds either numbers or text."""
        return {
            name: _number(value) if name in self._numeric else _text(value) for name, value in point.items()
        }

    def title(self, point: Point) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.shown(point).items())

    def items(self, point: Point) -> float | None:
        if callable(self.items_per_step):
            return float(self.items_per_step(**point))
        if self.items_per_step is not None or not self._sizes:
            return self.items_per_step
        return float(math.prod(point[name] for name in self._sizes))

    def what_items_are(self) -> str | None:
        if not self.values:
            return None
        return "items" if self.items_per_step is not None else " × ".join(self._sizes) or None

    @property
    def _numeric(self) -> list[str]:
        return [name for name, values in self.values.items() if all(map(is_number, values))]

    @property
    def _sizes(self) -> list[str]:
        return [name for name in self._numeric if all(v >= 1 and v % 1 == 0 for v in self.values[name])]


def _values(name: object, given: object) -> list[Any]:
    if not isinstance(name, str) or not name.isidentifier():
        raise OptionError(f"A swept name must be usable as a keyword, and {name!r} isn't.")
    if name in schema.TABLES["sweep"]:
        raise OptionError(
            f"The table sweep has a column {name!r} of its own. Give the swept value another name."
        )
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise OptionError(f"sweep[{name!r}] must be a list of values, not {given!r}.")
    values = given.tolist() if hasattr(given, "tolist") else list(given)
    if not values:
        raise OptionError(f"sweep[{name!r}] has no values.")
    if any(isinstance(value, Tensor) for value in values):
        raise OptionError(f"sweep[{name!r}] holds tensors. Sweep their sizes, and make them in args.")
    if len(set(map(_text, values))) < len(values):
        raise OptionError(f"sweep[{name!r}] has a value twice: {values!r}.")
    return values


def _number(value: Any) -> int | float:
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _text(value: object) -> str:
    return str(value).removeprefix("torch.")
