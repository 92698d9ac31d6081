"""The settings of Dynamo that may cure a graph break or a recompile. Only a trial shows whether one does."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench import units

if TYPE_CHECKING:
    from workbench.diagnostics.recompiles import Change

_ACCUMULATED_LIMIT = 256
_LOG_CALL = re.compile(r"(\w+)\.(debug|info|warning|warn|error|critical|exception|log|\w+_once)\(")


@dataclass(frozen=True)
class Setting:
    name: str
    """An attribute of ``torch._dynamo.config``, or ``dynamic`` for that argument of ``torch.compile``."""
    value: bool | int | str = True
    """A string names a function that is added to the set which the attribute holds."""
    remark: str = ""
    """What else the user should know of it, such as a side effect."""

    @property
    def code(self) -> str:
        if self.name == "dynamic":
            return "dynamic=True"
        change = f".add({self.value})" if isinstance(self.value, str) else f" = {self.value}"
        return f"torch._dynamo.config.{self.name}{change}"

    @property
    def instruction(self) -> str:
        verb = "compile with" if self.name == "dynamic" else "call" if isinstance(self.value, str) else "set"
        return f"{verb} {self.code}"

    def is_in(self, config: Mapping[str, Any]) -> bool:
        """In `config`, a set of functions holds their last names."""
        if isinstance(self.value, str):
            return self.value.rpartition(".")[2] in config.get(self.name, ())
        return bool(config.get(self.name) == self.value)


Settings = tuple[Setting, ...]
"""One cure, whose settings are applied together."""

DYNAMIC = Setting("dynamic")
_REORDERED = "Messages then appear when the graph has ended."
_SCALARS = Setting("capture_scalar_outputs")
_FOR_BREAKS = {
    "item": _SCALARS,
    "data-shape": Setting("capture_dynamic_output_shape_ops"),
    "print": Setting("reorderable_logging_functions", "print", _REORDERED),
    "rnn": Setting("allow_rnn"),
}


def instructions(settings: Settings) -> str:
    text = units.joined([setting.instruction for setting in settings])
    return f"{text[0].upper()}{text[1:]}"


def for_break(cause: str, code: str | None) -> Iterator[Settings]:
    """`code` is the line at which the graph breaks."""
    if cause in _FOR_BREAKS:
        yield (_FOR_BREAKS[cause],)
    elif cause == "logging" and (call := _LOG_CALL.search(code or "")):
        if call[1] == "warnings":
            yield (Setting("reorderable_logging_functions", "warnings.warn", _REORDERED),)
        else:
            function = f"logging.{call[2]}" if call[1] == "logging" else f"logging.Logger.{call[2]}"
            yield (Setting("ignore_logger_methods", function, "Compiled code then drops those messages."),)


def for_recompiles(changes: Sequence[Change]) -> Iterator[Settings]:
    """`changes` are of one function, and have one cause."""
    first = changes[0]
    dynamic = () if first.trace.is_dynamic else (DYNAMIC,)
    if first.row.cause == "shape":
        changed = [(name, new) for change in changes for name, _, new in change.tensors()]
        if any(new.kind == "Parameter" for _, new in changed):
            yield (*dynamic, Setting("force_parameter_static_shapes", False))
        elif dynamic:
            yield dynamic
        elif any(name.startswith("self.") for name, _ in changed):
            yield (Setting("force_nn_module_property_static_shapes", False),)
    elif first.row.cause == "python-value" and first.kind() == "int":
        if "." in (first.row.argument or ""):
            yield (*dynamic, Setting("allow_unspec_int_on_nn_module"))
        elif dynamic:
            yield dynamic


def for_limit(compiles: int, *, is_enough: bool) -> Settings:
    names = ["recompile_limit", *(["accumulated_recompile_limit"] if compiles > _ACCUMULATED_LIMIT else [])]
    remark = "It is enough for the calls in this run." if is_enough else "Later calls may need a higher one."
    return tuple(Setting(name, compiles, remark) for name in names)
