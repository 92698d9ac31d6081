"""Describes who changes a guarded value, and finds that line in Dynamo's list of a frame's side effects."""

from __future__ import annotations

import re
from dataclasses import dataclass

from workbench.diagnostics.source_lines import SourceLine, function_name, is_torch_file
from workbench.record import places

_MUTATION = re.compile(r"^Mutating object of type .* \(source(?: name)?: (.*)\)$", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d{1,9}), in (.*)\n(?:\s+(?!File ")(.*))?')
_LOCAL = re.compile(r"^L\['(\w+)'\]")
_MEMBER = re.compile(r"\.(\w+)|\['(\w+)'\]")


@dataclass(frozen=True)
class Writer:
    source: SourceLine | None = None
    scheduler: str | None = None
    """The class of the learning-rate scheduler that sets the value."""
    is_traced: bool = False
    """Whether the line is part of the compiled code."""
    uses_old_value: bool = False
    """Whether the line makes the new value from the old one."""

    def __str__(self) -> str:
        if self.source is None:
            return self.scheduler or ""
        place = places.written(self.source.file, self.source.line, parts=1).replace("`", "'")
        return place if self.source.function == "<module>" else f"{place} in {self.source.function}"


def in_traced_code(subject: str, side_effects: str) -> Writer | None:
    """`side_effects` is the text of the artifact ``dynamo_side_effects``.

    It names each object that is changed, but not its attribute, so the lines must show which they assign.
    """
    _, *parts = _MUTATION.split(side_effects)
    for name, stacks in zip(parts[::2], parts[1::2], strict=True):
        changed = _LOCAL.sub(r"\1", name)
        if not (subject == changed or subject.startswith((f"{changed}.", f"{changed}["))):
            continue
        rest = subject.removeprefix(changed)
        for stack in reversed(stacks.split("********")):
            own = [frame for frame in _FRAME.findall(stack) if not is_torch_file(frame[0])]
            if own and _sets(own[-1][3], rest):
                file, line, function, code = own[-1]
                target, _, value = code.partition("=")
                source = SourceLine(file, int(line), function_name(function))
                return Writer(source, is_traced=True, uses_old_value=target.strip() in value)
    return None


def _sets(code: str, rest: str) -> bool:
    """`rest` leads from the object that the line changes to the guarded value."""
    if not rest:
        return True
    if member := _MEMBER.fullmatch(rest):
        name = member[1] or member[2]
        return bool(re.search(rf"""[.'"]{name}\b[^=(]*(?<![=!<>])=(?!=)|\(.*['"]{name}['"],""", code))
    return bool(re.fullmatch(r"\[[^\]]*\]", rest) and re.search(r"\]\s*[-+*/|]?=(?!=)", code))
