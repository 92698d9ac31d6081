"""Writes a graph as plain Python functions, which a person can read and Dynamo can trace again."""

from __future__ import annotations

import builtins
import keyword
import re
import sys
import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from workbench.compat.fx import checkpoints, graph_meta, regions

_LARGEST_CONSTANT = 256
_ALWAYS_THERE = {"torch", "inf", "nan", "NoneType", "device", "fx_pytree", "pytree"}
_RESERVED = {*_ALWAYS_THERE, *dir(builtins), "self", "checkpoint", "math", "operator"}
_FREED = re.compile(r";  (?:\w+ = )+None$")


class NotPortableError(Exception):
    """The graph holds something that exists only in this process, so a script can't reproduce it."""


@dataclass
class Source:
    imports: dict[str, None] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)


def python_source(module: GraphModule, name: str) -> Source:
    """Writes the graph as the function `name`, preceded by a function for each nested graph."""
    source = Source()
    source.parameters = _add_function(graph_meta.copy_graph(module), name, source)
    return source


def _add_function(module: GraphModule, name: str, source: Source) -> list[str]:
    nodes = list(module.graph.nodes)
    placeholders = [node for node in nodes if node.op == "placeholder"]
    taken = {node.name for node in nodes}
    for node in placeholders:
        # Use the user's name, such as fc_weight, rather than l_self_modules_fc_parameters_weight_.
        short = re.sub(r"\W+", "_", graph_meta.input_name(node)).strip("_")
        if short.isidentifier() and not keyword.iskeyword(short) and short not in taken | _RESERVED:
            taken.add(short)
            node.name = short
        node.target, node.type = node.name, None
    code = module.graph.python_code("self")
    # FX writes one line for each node that isn't an input, in order.
    lines = [_FREED.sub("", line.strip()) for line in code.src.partition("def forward(")[2].splitlines()[1:]]
    lines = [line for line in lines if line and not line.startswith("#")]
    others = [node for node in nodes if node.op != "placeholder"]
    if len(lines) != len(others):
        raise NotPortableError("its generated code doesn't have one line for each node")
    statements = {
        node: _statement(node, line, name, source) for node, line in zip(others, lines, strict=True)
    }

    body, depth, last_place = [], 1, None
    for node, statement in statements.items():
        depth -= regions.is_exit(node)
        place = next(iter(graph_meta.source_stack(node)[-1:]), last_place)
        if statement and place != last_place and place is not None:
            body.append("    " * depth + f"# {place.function}, line {place.line}")
            last_place = place
        if regions.is_exit(node) and body[-1].endswith(":"):
            body.append("    " * (depth + 1) + "pass")
        if statement:
            body.append("    " * depth + statement)
        depth += regions.is_reopenable(node)

    parameters = [node.name for node in placeholders]
    text = "\n".join([f"def {name}({', '.join(parameters)}):", *body])
    for global_name, value in code.globals.items():
        if re.search(rf"(?<![\w.]){re.escape(global_name)}\b", text):
            source.imports.update(dict.fromkeys(_import_of(global_name, value)))
    source.functions.append(text)
    return parameters


def _statement(node: Node, line: str, function: str, source: Source) -> str | None:
    if node.op == "call_module":
        raise NotPortableError(f"it calls the module {node.target}")
    if node.op == "get_attr":
        value = graph_meta.attribute_of(node)
        if isinstance(value, GraphModule):
            if checkpoints.policy_of(value) is not None:
                raise NotPortableError("its selective checkpointing needs the user's own policy")
            _add_function(value, f"{function}_{node.name}", source)
            return f"{node.name} = {function}_{node.name}"
        return f"{node.name} = {_constant(value)}"
    if checkpoints.is_region(node):
        source.imports["from torch.utils.checkpoint import checkpoint"] = None
        return f"{node.name} = checkpoint({', '.join(map(repr, node.args))}, use_reentrant=False)"
    if regions.is_exit(node):
        return None
    return regions.as_statement(node) or line


def _constant(value: Any) -> str:
    if not isinstance(value, torch.Tensor) or value.numel() > _LARGEST_CONSTANT:
        raise NotPortableError("it holds a constant that can't be written out")
    return f"torch.tensor({value.tolist()!r}, dtype={value.dtype}, device={str(value.device)!r})"


def _import_of(name: str, value: Any) -> list[str]:
    if name in ("inf", "nan"):
        return [f"from math import {name}"]
    if name == "device":
        return ["from torch import device"]
    if name in _ALWAYS_THERE:
        return []
    if isinstance(value, types.ModuleType):
        return [f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")]
    home, own_name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    if home in (None, "__main__") or getattr(sys.modules.get(str(home)), own_name, None) is not value:
        raise NotPortableError(f"it calls {own_name or name}, which a script can't import")
    return [f"from {home} import {own_name}" + (f" as {name}" if name != own_name else "")]
