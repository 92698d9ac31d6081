"""Stand-ins for hidden text, such as ``[hidden 3]``, and the rules that choose between a text and its alias.

Equal texts get equal aliases and others don't, so rows group, join and diff as they do with their text.
An alias is a count, from which nothing can be worked back.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from workbench.analysis.diff.names import canonical

_EXCEPTION = re.compile(r"\w*(?:Error|Exception|Failed|Interrupt): ")
_OWN_RANGE = re.compile(r"(graph|subgraph|backend|phase|node|symbol|kernel) (.*)", re.DOTALL)
_IN_OWN_RANGE = re.compile(r"\w+|g\d+\.s\d+ \(.*\)")
_COMPILED_REGION = re.compile(r"Torch-Compiled Region: [\d/_]+")
_TORCH_RANGE = re.compile(
    r"ProfilerStep#\d+|(Optimizer\.\w+|enumerate\(Data(Loader|Pipe)\))#[\w.]+|(nccl|gloo|c10d|aten):[\w:]+"
    r"|(Distributed|FullySharded)DataParallel\.\w+|FSDP::\w+( \([\w.]+\))?|## Call CompiledFxGraph \w+ ##"
    r"|(cpp|triton|graph_\d+_cpp)_\w+|" + _COMPILED_REGION.pattern
)


def may_be_a_path(text: str) -> bool:
    return "/" in text or "\\" in text


class Aliases:
    """One report's aliases. Each public method is a rule for one kind of text, and returns what to show."""

    def __init__(self) -> None:
        self._hidden: dict[str, int] = {}
        self._files: dict[str, int] = {}
        self._variants: dict[str, dict[str, int]] = {}

    def public(self, text: str) -> str:
        """For text that only the workbench can have worded, such as an id or a status."""
        return text

    def private(self, text: str) -> str:
        return text and f"[hidden {self._number(text)}]"

    def file(self, text: str) -> str:
        return f"[file {self._files.setdefault(text, len(self._files) + 1)}]"

    def name(self, text: str) -> str:
        """For the name of a function, operator, backend or the like. One with a slash is hidden whole."""
        return self.private(text) if may_be_a_path(text) else text

    def module(self, text: str) -> str:
        """Keeps the nesting of modules. The key of a ``ModuleDict`` can be any text without a dot."""
        return ".".join(map(self.name, text.split(".")))

    def error(self, text: str) -> str:
        """An exception's message can hold anything, so only its type stays."""
        kind = _EXCEPTION.match(text)
        return (kind[0] if kind else "") + self.private(text)

    def event(self, text: str) -> str:
        """Hides a name as ``[hidden 3.1]``. A diff matches names that share the first number."""
        variants = self._variants.setdefault(general := canonical(text), {})
        return f"[hidden {self._number(general)}.{variants.setdefault(text, len(variants) + 1)}]"

    def operator(self, text: str) -> str:
        """A diff tells operators from other calls by their namespace, so a hidden one keeps having one."""
        if not may_be_a_path(text) or _COMPILED_REGION.fullmatch(text):
            return text
        return f"op::{self.event(text)}" if "::" in text else self.event(text)

    def annotation(self, text: str) -> str:
        """The user's code can give a profiler's range any text, so only torch's and the workbench's stay."""
        if own := _OWN_RANGE.fullmatch(text):
            return (
                f"{own[1]} {self.name(own[2]) if _IN_OWN_RANGE.fullmatch(own[2]) else self.private(own[2])}"
            )
        return text if _TORCH_RANGE.fullmatch(text) else self.event(text)

    def _number(self, text: str) -> int:
        return self._hidden.setdefault(text, len(self._hidden) + 1)


Rule = Callable[[Aliases, str], str]


def unless(wording: str, otherwise: Rule = Aliases.private) -> Rule:
    """A rule for text that is either all in the workbench's own `wording`, or else may quote anything."""
    own = re.compile(wording)
    return lambda aliases, text: text if own.fullmatch(text) else otherwise(aliases, text)
