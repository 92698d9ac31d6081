"""The profiling options, defined once for the functions, the magics and the command line."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.errors import OptionError, unknown_name

BackendChoice = str | Sequence[str] | Mapping[str, "str | Callable[..., Any] | None"]
_AMOUNT = re.compile(r"((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e\d+)?)\s*(?:([kmgt])(i)?)?(?:b|bytes)?")
SPLITS = ("auto", "graph", "module", "checkpoint", "thunder")


@dataclass(frozen=True)
class Flag:
    """An option as a flag of the magics and the command line. A `bool` flag also has a ``--no-`` form."""

    name: str
    type: type
    help: str

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def negation(self) -> str:
        return "--no-" + self.spelling[2:]


@dataclass(frozen=True)
class Window:
    """The steps that are recorded. They count from 0, and `stop` is left out, as in a slice."""

    start: int = 0
    stop: int | None = None

    @classmethod
    def of(cls, steps: object) -> Window:
        if steps is None:
            return cls()
        if not (isinstance(steps, str) and (ends := re.fullmatch(r" *(\d{0,18}) *: *(\d{0,18}) *", steps))):
            raise OptionError(
                f"steps must be written as FIRST:END, not {steps!r}. For example, '10:13' records steps 10, "
                "11 and 12, counted from 0. Either number may be left out."
            )
        window = cls(int(ends[1] or 0), int(ends[2]) if ends[2] else None)
        if window.start not in window:
            raise OptionError(
                f"steps={steps!r} holds 0 steps, because the end is left out. For step {window.start} alone, "
                f"write '{window.start}:{window.start + 1}'."
            )
        return window

    def __contains__(self, step: int) -> bool:
        return self.start <= step and (self.stop is None or step < self.stop)


def _option(default: Any, kind: type, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"type": kind, "help": help})


@dataclass(frozen=True)
class Options:
    name: str | None = _option(None, str, "Name of the stored run.")
    backends: BackendChoice = _option(
        ("eager", "inductor"), str, "Comma-separated, baseline first. Default: eager,inductor."
    )
    split: str | Callable[[Any], object] = _option(
        "auto", str, "auto (the default), graph, module, checkpoint or thunder."
    )
    backward: bool | None = _option(None, bool, "Force the backward pass on or off.")
    loss: Callable[[Any], Any] | None = _option(None, str, "Function from the output to the loss.")
    dynamic: bool | None = _option(None, bool, "As in torch.compile.")
    end_to_end: bool = _option(True, bool, "Measure the whole step as well as its parts. Default: on.")
    post_graph: bool = _option(False, bool, "Also measure each backend's result as a CUDA graph.")
    mix: bool = _option(False, bool, "Also measure the best mix of backends against the best single one.")
    trace: bool = _option(True, bool, "Trace each subgraph, inside NVTX ranges. Default: on.")
    memory: bool = _option(True, bool, "Store memory timelines and the costs of nodes. Default: on.")
    snapshot: bool = _option(False, bool, "On CUDA, store the allocator's snapshot for each backend.")
    compile_ahead: bool = _option(True, bool, "Compile the whole step on spare cores meanwhile. Default: on.")
    try_cures: bool = _option(True, bool, "Try the settings that may cure breaks or recompiles. Default: on.")
    only: str | None = _option(None, str, "Measure only subgraphs whose label matches this pattern.")
    steps: str | None = _option(None, str, "Under capture, record only these steps, as in 10:13.")
    shapes: int | None = _option(None, int, "Under capture, measure only this many shapes of each graph.")
    budget_s: float | None = _option(None, float, "Start no new measurement after this many seconds.")
    search_s: float | None = _option(None, float, "Search this many seconds for the node of a mismatch.")
    rtol: float | None = _option(None, float, "Relative tolerance of the check against eager.")
    atol: float | None = _option(None, float, "Absolute tolerance of the check against eager.")
    items_per_step: float | None = _option(None, float, "Tokens or images in a step, for throughput.")
    all_ranks: bool = _option(True, bool, "Under torchrun, make one run with the other ranks. Default: on.")
    store: str | os.PathLike[str] | None = _option(
        None, str, "Folder of runs. Default: $WORKBENCH_STORE, else ./workbench-runs."
    )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        for keyword in keywords:
            if keyword not in FLAGS:
                raise unknown_name("option", keyword, FLAGS)
        return cls(**keywords)

    @classmethod
    def for_function(cls, function: str, keywords: Mapping[str, Any], accepted: Sequence[str]) -> Options:
        """For a function that takes only some of the options."""
        for keyword in keywords:
            if keyword in FLAGS and keyword not in accepted:
                raise OptionError(f"{function} takes no {keyword}. Its options are {', '.join(accepted)}.")
            if keyword not in FLAGS:
                raise unknown_name("option", keyword, accepted)
        return cls(**keywords)

    def __post_init__(self) -> None:
        if not callable(self.split) and self.split not in SPLITS:
            raise unknown_name("split", self.split, SPLITS)
        for name in ("name", "only"):
            self._require(name, "a non-empty string", lambda v: isinstance(v, str) and v.strip() != "")
        for name in (name for name, flag in FLAGS.items() if flag.type is bool):
            self._require(name, "True or False", lambda v: isinstance(v, bool))
        for name in ("budget_s", "search_s", "rtol", "atol"):
            self._require(name, "a number, zero or more", lambda v: is_number(v) and v >= 0)
        self._require("items_per_step", "a number above zero", lambda v: is_number(v) and v > 0)
        self._require("shapes", "a whole number above zero", lambda v: is_number(v) and v >= 1 and v % 1 == 0)
        Window.of(self.steps)
        self._require("loss", "a function from the output to the loss", callable)
        self._require("store", "the path of a folder", lambda v: isinstance(v, str | os.PathLike))

    def _require(self, name: str, expected: str, holds: Callable[[Any], bool]) -> None:
        value = getattr(self, name)
        if value is not None and not holds(value):
            raise OptionError(f"{name} must be {expected}, not {value!r}.")

    def recorded(self) -> dict[str, Any]:
        """Gives the options that affect a result, as JSON values. A function is recorded by its name."""
        shaping = (
            name
            for name in FLAGS
            if name not in ("name", "store", "backends", "all_ranks", "compile_ahead", "search_s")
        )
        return {name: _recordable(getattr(self, name)) for name in shaping}


FLAGS = {
    field.name: Flag(field.name, field.metadata["type"], field.metadata["help"])
    for field in dataclasses.fields(Options)
}


def bytes_in(name: str, amount: object) -> int:
    """Converts a number, or a string such as "1.5 GiB" or "800MB", to a number of bytes."""
    if isinstance(amount, str) and (parts := _AMOUNT.fullmatch(amount.strip().lower())):
        amount = float(parts[1].replace(",", "")) * (1024 if parts[3] else 1000) ** " kmgt".index(
            parts[2] or " "
        )
    if not is_number(amount) or not 0 < amount < 2**62:  # type: ignore[operator]
        raise OptionError(
            f"{name} must be a number of bytes above zero, or a string such as '2GiB', not {amount!r}."
        )
    return int(amount)  # type: ignore[call-overload,no-any-return]


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _recordable(value: Any) -> Any:
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return float(value) if is_number(value) else value
