"""Parses Dynamo's report of a graph break into its fields."""

from __future__ import annotations

import re
from dataclasses import dataclass

# The title is the line before the explanation, or before the name of the operator that encloses the break.
_REASON = re.compile(
    r"^(?:Graph Break Reason: )?(?P<title>.+)\n(?:\s+Higher Order Operator: .*\n)?"
    r"\s+Explanation: (?P<detail>.*)",
    re.MULTILINE,
)
_FIRST_LINE = re.compile(r"Graph Break Reason: (?P<title>.*)")
_CONTEXT = re.compile(r"Developer debug context: (.*)")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SECOND_BREAK = "While handling this graph break, another graph break occurred"
_SKIPS_THE_REST = "then skipping the rest of the function"
_IN_CHECKPOINT = "Higher Order Operator: torch.utils.checkpoint.checkpoint"
CHECKPOINT = "a checkpoint"
_ENCLOSURES = {
    "graph break in loop": "a loop",
    "Graph break under GenericContextWrappingVariable": "a with block",
}
_SUBJECTS = [
    re.compile(pattern)
    for pattern in (
        r"trace method `(?P<name>\w+)` of class `type`.*\n.*<class '(?P<owner>[\w.]+)'>",
        r"trace method `(?P<name>\w+)` of class `(?P<owner>\w+)`",
        r"trace (?:the )?(?:Python )?builtin (?:operator )?`(?P<name>[\w.]*\w)\.?`",
        r"(?:marked that the|trace the) function `(?P<name>[^`]+)`",
        r"Operator `(?P<name>aten\.[a-z]\w*)",
        r"unsupported operator: (?P<name>\w+\.\w+)",
        r"numpy function:? <\w+ (?P<name>\w+)",
        r"op: call_\w+; target: (?:<(?:built-in )?(?:function|method) )?(?P<name>[\w.]+)",
        r"how to enter a `(?P<name>[A-Za-z]\w*)` context manager",
        r"iterate over `\w+\((?P<name>\w+)\)`",
        r"^Encountered (?P<name>\w+\.is_inference\w*)",
    )
]


@dataclass(frozen=True)
class BreakText:
    title: str
    """Dynamo's name for the kind of break, its ``gb_type``."""
    detail: str
    context: str
    skips_rest: bool
    """Whether the frame keeps its graph up to the break, and runs eagerly from there to its end."""
    enclosure: str | None
    """The kind of block in which Dynamo says that it can't resume."""

    def __str__(self) -> str:
        return f"{self.title}\n{self.detail}\n{self.context}"

    def subject(self) -> str | None:
        """The function, operator or class that Dynamo stopped at, if it names one."""
        found = next(filter(None, (pattern.search(str(self)) for pattern in _SUBJECTS)), None)
        return ".".join(filter(None, (found.groupdict().get("owner"), found["name"]))) if found else None


def read(text: str) -> BreakText:
    # The traceback of Dynamo's own exception comes last, and repeats the reasons of other frames.
    first, _, second = text.partition("User code traceback:")[0].partition(_SECOND_BREAK)
    found = _REASON.search(first) or _REASON.search(text) or _FIRST_LINE.search(text)
    title = found["title"].strip() if found else text.strip().partition("\n")[0]
    detail = (found and found.groupdict().get("detail")) or title
    context = _CONTEXT.search(first)
    enclosure = next((block for reason, block in _ENCLOSURES.items() if reason in second), None)
    return BreakText(
        title,
        _ADDRESS.sub("", detail),
        _ADDRESS.sub("", context[1]) if context else "",
        _SKIPS_THE_REST in first,
        enclosure or (CHECKPOINT if _IN_CHECKPOINT in first else None),
    )
