"""Finds the statement at a line of the user's source, and writes an edit of it as a diff."""

from __future__ import annotations

import ast
import difflib
import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from workbench.diagnostics import source_lines

_MOST_LINES = 8


@dataclass(frozen=True)
class Hunk:
    line: int
    old: tuple[str, ...]
    new: tuple[str, ...]


@dataclass(frozen=True)
class Edit:
    hunks: tuple[Hunk, ...]

    def diff(self) -> str:
        """Each line starts with a minus, a plus or a space. Hunks are parted by a line of dots."""
        parts = [
            list(difflib.unified_diff(hunk.old, hunk.new, n=_MOST_LINES, lineterm=""))[3:]
            for hunk in self.hunks
        ]
        texts = textwrap.dedent("\n".join(line[1:] for part in parts for line in part)).split("\n")
        remaining = iter(texts)
        return "\n  ...\n".join("\n".join(f"{line[0]} {next(remaining)}" for line in part) for part in parts)


@dataclass(frozen=True)
class Statement:
    """The innermost statement that has the line. For an `if` or a loop, the line is in its header."""

    module: ast.Module
    node: ast.stmt
    function: ast.FunctionDef | None
    lines: tuple[str, ...]
    """All the lines of the file."""

    @classmethod
    def at(cls, file: str | None, line: int | None) -> Statement | None:
        lines = _lines_of(file)
        if line is None or (module := _parsed(lines)) is None:
            return None
        around = [
            node
            for node in ast.walk(module)
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        starts = [node for node in around if node.lineno == around[-1].lineno]
        if not starts or isinstance(starts[0], ast.FunctionDef | ast.ClassDef):
            return None
        functions = [node for node in around if isinstance(node, ast.FunctionDef)]
        found = cls(module, starts[0], functions[-1] if functions else None, lines)
        # An `elif`, or a statement that shares its line with another, can't be replaced as whole lines.
        shares_line = any(other.lineno == found.node.lineno for other in _siblings(module, found.node))
        is_elif = lines[found.node.lineno - 1].lstrip().startswith("elif")
        return None if shares_line or is_elif else found

    def expressions(self) -> Iterator[ast.AST]:
        """Yields its own expressions and their parts, without those of the statements inside it."""
        for child in ast.iter_child_nodes(self.node):
            if not isinstance(child, ast.stmt):
                yield from ast.walk(child)

    def calls(self) -> list[ast.Call]:
        return [node for node in self.expressions() if isinstance(node, ast.Call)]

    def source_of(self, node: ast.expr | ast.stmt) -> str:
        return ast.get_source_segment("\n".join(self.lines), node) or ""

    def own_lines(self) -> list[str]:
        """Its lines, without their common indentation."""
        whole = self.lines[self.node.lineno - 1 : self.node.end_lineno]
        return [text.removeprefix(self._indentation) for text in whole]

    def replaced_by(self, *texts: str) -> Edit | None:
        old = self.lines[self.node.lineno - 1 : self.node.end_lineno]
        new = tuple(self._indentation + text for text in texts)
        return Edit((Hunk(self.node.lineno, old, new),)) if len(old) <= _MOST_LINES else None

    def with_expressions(self, texts: Mapping[ast.expr, str]) -> Edit | None:
        """Replaces expressions that don't overlap, and keeps the rest of their lines as it is written."""
        first = min(node.lineno for node in texts)
        old = self.lines[first - 1 : max(node.end_lineno or 0 for node in texts)]
        encoded = [f"{text}\n".encode() for text in old]  # The parser counts columns in bytes.
        source = b"".join(encoded)
        for node in sorted(texts, key=lambda node: (node.lineno, node.col_offset), reverse=True):
            start = sum(map(len, encoded[: node.lineno - first])) + node.col_offset
            end = sum(map(len, encoded[: (node.end_lineno or 0) - first])) + (node.end_col_offset or 0)
            source = source[:start] + texts[node].encode() + source[end:]
        new = tuple(source.decode().split("\n")[:-1])
        return Edit((Hunk(first, old, new),)) if len(old) <= _MOST_LINES else None

    def as_operand(self, node: ast.expr) -> str:
        """Its source, in parentheses if a method call after it would need them."""
        is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
        return self.source_of(node) if is_atom else f"({self.source_of(node)})"

    @property
    def _indentation(self) -> str:
        text = self.lines[self.node.lineno - 1]
        return text[: len(text) - len(text.lstrip())]


def statements_in(file: str, is_wanted: Callable[[ast.AST], bool]) -> list[Statement]:
    """The file's statements that are, or have, such a node."""
    module = _parsed(_lines_of(file))
    nodes = (node for node in ast.walk(module) if is_wanted(node)) if module else ()
    found = (Statement.at(file, getattr(node, "lineno", None)) for node in nodes)
    return list(dict.fromkeys(filter(None, found)))


def _lines_of(file: str | None) -> tuple[str, ...]:
    return tuple(text.rstrip("\r\n") for text in source_lines.lines_of(file or ""))


def name_called_by(call: ast.Call) -> str:
    """The last name of the function, as ``warn`` in ``warnings.warn()``."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _siblings(module: ast.Module, node: ast.stmt) -> Iterator[ast.stmt]:
    for parent in ast.walk(module):
        children = [child for child in ast.iter_child_nodes(parent) if isinstance(child, ast.stmt)]
        if node in children:
            yield from (child for child in children if child is not node)


@functools.lru_cache(maxsize=8)
def _parsed(lines: tuple[str, ...]) -> ast.Module | None:
    try:
        return ast.parse("\n".join(lines))
    except (SyntaxError, ValueError):  # The file may have changed since it was imported.
        return None
