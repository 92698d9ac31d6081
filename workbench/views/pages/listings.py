"""Highlights the syntax of code, and maps each line to the FX nodes that it computes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Token

_CLASSES = {
    Token.Comment: "comment",
    Token.Comment.Preproc: "keyword",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.String: "string",
    Token.Number: "number",
    Token.Name.Function: "name",
    Token.Name.Class: "name",
    Token.Name.Decorator: "name",
}
_MOST_HIGHLIGHTED = 400_000
# Inductor embeds its kernels as strings in the Python code that it generates.
_KERNEL = re.compile(r"(async_compile\.(cpp|triton)\w*\([^\n]*'''\n)(.*?)(?=^''')", re.DOTALL | re.MULTILINE)
_FX_NODE = re.compile(r"\s+(\w+)(?::| =)")
_INDUCTOR_NODES = re.compile(r"\s*# FX nodes: (.*)")
_THUNDER_NODE = re.compile(r"\s*# <eval_with_key>[^:]*:\d+:\s+(\w+) = ")


def listing(text: str) -> dict[str, Any]:
    """Splits `text` into `lines`. Each line's `spans` give the start, end and class of its coloured parts."""
    lines = text.split("\n")
    spans: list[list[Any]] = [[] for _ in lines]
    line = column = 0
    for kind, token in _tokens(text) if len(text) <= _MOST_HIGHLIGHTED else ():
        for position, part in enumerate(token.split("\n")):
            if position:
                line, column = line + 1, 0
            # JavaScript counts offsets in UTF-16 code units.
            end = column + len(part.encode("utf-16-le", "surrogatepass")) // 2
            if kind and part.strip():
                joins = spans[line][-2:] == [column, kind]
                spans[line][-2 if joins else len(spans[line]) :] = (
                    [end, kind] if joins else [column, end, kind]
                )
            column = end
    return {"lines": lines, "spans": spans}


def _tokens(text: str) -> Iterator[tuple[str | None, str]]:
    def lexed(part: str, name: str) -> Iterator[tuple[str | None, str]]:
        tokens = get_lexer_by_name(name).get_tokens_unprocessed(part)
        return ((_class_of(kind), token) for _, kind, token in tokens)

    done = 0
    for kernel in _KERNEL.finditer(text):
        yield from lexed(text[done : kernel.start(3)], "python")
        yield from lexed(kernel[3], "cpp" if kernel[2] == "cpp" else "python")
        yield "string", "'''"
        done = kernel.end() + 3
    yield from lexed(text[done:], "python")


@functools.cache
def _class_of(kind: Any) -> str | None:
    return _CLASSES.get(kind) or (_class_of(kind.parent) if kind.parent else None)


def node_marks(lines: Sequence[str], nodes: Sequence[str], *, is_fx: bool) -> dict[int, list[int]]:
    """Maps each line number to the positions of that line's nodes in `nodes`.

    It uses positions because identical subgraphs name their nodes differently, but keep them in the same
    order.
    """
    positions = {name: position for position, name in enumerate(nodes)}
    marks = {}
    for number, line in enumerate(lines):
        if is_fx:
            found, covered = _FX_NODE.match(line), 1
        else:  # In generated code, a comment names the nodes of the call on the next line.
            found, covered = _INDUCTOR_NODES.match(line) or _THUNDER_NODE.match(line), 2
        if found and (own := [positions[name] for name in re.findall(r"\w+", found[1]) if name in positions]):
            marks.update(dict.fromkeys(range(number, number + covered), own))
    return marks
