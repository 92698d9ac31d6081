"""Reads the nodes of an FX graph from the Python code that torch prints for it."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from workbench.diagnostics.source_lines import SourceLine, function_name

_STATEMENT = re.compile(
    r"^ +(?:# (?:[^\n]{0,300}? )?File: (?P<file>[^\n]{1,1000}?):(?P<line>\d{1,9}) in (?P<function>[^\s,]*)"
    r"(?:, code: (?P<code>.*))?|(?P<unknown># No stacktrace)"
    r"|(?P<node>\w+)(?:: \"[^\"\n]*\")? = (?P<value>[^;\n]{1,200}))",
    re.MULTILINE,
)
_CALL = re.compile(r"([\w.]+)\(")
_OPERATOR = re.compile(r"(?:\w+|-?[\d.e+-]+) (\S{1,3}) ")
_OPERATORS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"},
    **{"@": "matmul", "&": "and_", "|": "or_", "^": "xor", "<<": "lshift", ">>": "rshift"},
    **{"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"},
}
_UNARY = {"-": "neg", "~": "invert", "+": "pos"}
_IN_PLACE = re.compile(r"^ +\w+ (\S{1,2})= [^;\n]*; +(\w+)(?:: \"[^\"\n]*\")? = (\w+)", re.MULTILINE)
_COMMENT = re.compile(r"\n *#.*")
_DEVICE_INDEX = re.compile(r"cuda:\d+|cuda', index=\d+")


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    target: str
    source: SourceLine | None


@dataclass(frozen=True)
class FxGraph:
    nodes: list[Node]
    """The operations, without the inputs, the output and the bodies of nested graphs."""
    quoted: dict[SourceLine, str]
    fingerprint: str
    """Equal for graphs with the same code and shapes, in any file and on any GPU."""

    @property
    def program(self) -> str:
        """Equal for graphs with the same operations, whatever their shapes."""
        return _digest(" ".join(node.target for node in self.nodes))


def read(text: str) -> FxGraph:
    nodes: list[Node] = []
    quoted: dict[SourceLine, str] = {}
    source: SourceLine | None = None
    # An in-place operator is printed as `x += y;  x_1 = x`.
    code = _IN_PLACE.sub(_as_call, text)
    nested = code.find("\n    class ", max(code.find("def forward("), 0))
    end = nested if nested >= 0 else len(code)
    for found in _STATEMENT.finditer(code):
        file, line, function, quote, unknown, name, value = found.groups()
        if file:
            source = SourceLine(file, int(line), function_name(function))
            quoted[source] = quote or ""
        elif unknown:
            source = None
        elif found.start() < end and (target := _target(value)):
            nodes.append(Node(name, target, source))
    return FxGraph(nodes, quoted, _digest(_DEVICE_INDEX.sub("cuda", _COMMENT.sub("", text))))


def _as_call(found: re.Match[str]) -> str:
    return f"        {found[2]} = i{_OPERATORS.get(found[1], 'op').rstrip('_')}({found[3]})"


def _target(value: str) -> str | None:
    """It is None for an input or an attribute."""
    if call := _CALL.match(value):
        parts = call[1].split(".")
        return ".".join(parts[3:]) if parts[:2] == ["torch", "ops"] and parts[3:] else parts[-1]
    if operator := _OPERATOR.match(value):
        return _OPERATORS.get(operator[1])
    if value.startswith("self.") or value.isidentifier():
        return None
    return _UNARY.get(value[0]) or ("getitem" if "[" in value else "getattr")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
