"""Reads source text to find where a value is assigned, and what a line does with it."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Use = Literal["arithmetic", "index", "condition"]
Key = tuple[Literal["name", "attribute", "item"], object]
"""The last part of an expression: ``("attribute", "step")`` for ``self.step``."""
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Assignment:
    key: Key
    owner: str | None
    """The expression for the object whose attribute or item is assigned. It is None for a global."""
    line: int
    function: str
    function_lines: range
    is_in_loop: bool


def key_of(node: ast.AST) -> Key | None:
    if isinstance(node, ast.Name):
        return "name", node.id
    if isinstance(node, ast.Attribute):
        return "attribute", node.attr
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return "item", node.slice.value
    return None


def assignments(file: str, key: Key) -> list[Assignment]:
    """The file's assignments to globals, attributes or items of that name, in the order of their lines."""
    source = "".join(linecache.getlines(file))
    return [each for each in _assignments(source) if each.key == key] if str(key[1]) in source else []


@functools.lru_cache(maxsize=16)
def _assignments(source: str) -> list[Assignment]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        module = ast.parse(source)
        return sorted(_walk(module, module, frozenset(), is_in_loop=False), key=lambda each: each.line)
    return []


def _walk(
    node: ast.AST, scope: ast.AST, declared: frozenset[str], *, is_in_loop: bool
) -> Iterator[Assignment]:
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.comprehension)):
        statements = (each for each in ast.walk(node) if isinstance(each, ast.Global))
        declared, is_in_loop = frozenset(name for each in statements for name in each.names), False
        scope = node
    is_in_loop |= isinstance(node, ast.For | ast.While)
    is_target = isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    if is_target and isinstance(node, ast.expr) and (key := key_of(node)):
        owner = ast.unparse(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else None
        if isinstance(scope, _FUNCTIONS) and (owner or key[1] in declared):
            lines = range(scope.lineno, (scope.end_lineno or 0) + 1)
            yield Assignment(key, owner, node.lineno, scope.name, lines, is_in_loop)
        elif isinstance(scope, ast.Module):
            yield Assignment(key, owner, node.lineno, "<module>", range(2**31), is_in_loop)
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, scope, declared, is_in_loop=is_in_loop)


def parsed(line: str) -> ast.AST | None:
    """Parses one line of a function, which may open a block."""
    for completed in (line, f"{line} pass", f"{line.removeprefix('el')} pass"):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.parse(completed.strip())
    return None


def use_of(expression: str, line: str) -> Use | None:
    """Says what the line does with the value of `expression`, whose owner may go by another name there."""
    tree, value = parsed(line), parsed(expression)
    if tree is None or not (isinstance(value, ast.Module) and isinstance(value.body[0], ast.Expr)):
        return None
    key = key_of(value.body[0].value)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    uses = {_use(node, parents) for node in parents if key and key_of(node) == key}
    # Any other use keeps a tensor from being the cure.
    return next((use for use in ("condition", "index", None, "arithmetic") if use in uses), None)


def _use(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Use | None:
    is_computed = False
    while isinstance(parent := parents[node], ast.BinOp | ast.UnaryOp | ast.Compare | ast.BoolOp):
        node, is_computed = parent, True
    if isinstance(parent, ast.If | ast.IfExp | ast.While) and parent.test is node:
        return "condition"
    if isinstance(parent, ast.Subscript) and parent.slice is node:
        return "index"
    is_result = isinstance(parent, ast.Return | ast.Assign | ast.Lambda)
    return "arithmetic" if isinstance(parent, ast.AugAssign) or (is_computed and is_result) else None
